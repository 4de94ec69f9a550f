// Turns records into images and back. The daemon writes the files that clients hand it.
#pragma once

#include "daemon/tasks.h"
#include "snapshot/image.h"

// A record at one moment. Until frozen_release, writes do not reach what the image refers to,
// provided that its trees are a task's sources.
struct frozen {
    struct image image;
    struct record *record; // NULL for a tree of no record's
    uint64_t changes;      // the record's, as of the image
    void *held;            // the service's own
};

// frozen_release must follow, even after a failure.
tensord_status record_freeze(struct record *record, struct frozen *frozen);
// With a token, what is on a GPU stays as it is until nobody else has that block.
void frozen_release(struct frozen *frozen, struct storage *token);
// Has a task read the image's trees.
tensord_status task_read_image(struct task *task, const struct image *image);

// On any thread: makes what an image stands for, which is a tree or else a service.
struct thawed {
    struct node *tree;
    struct service *service;
};
tensord_status image_thaw(struct server *server, const struct image *image, struct thawed *thawed);
void thawed_free(struct thawed *thawed);
// Takes over what was thawed. The record counts as saved.
tensord_status record_from(struct server *server, const char *name, const char *tag,
                           struct thawed *thawed, struct record **record);

// Of each kind of service.
tensord_status queue_thaw(struct server *server, const struct image *image, struct reader state,
                          struct service **service);
tensord_status replay_thaw(struct server *server, const struct image *image, struct reader state,
                           struct service **service);
// Adds what a client needs to write a frozen buffer's cells, which are on a GPU.
tensord_status replay_describe_cells(struct server *server, const struct frozen *frozen,
                                     struct node **extras);
