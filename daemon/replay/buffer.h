// A replay buffer in the daemon. Only the loop thread changes it, so its rows cannot tear.
#pragma once

#include "daemon/replay/rules.h"
#include "daemon/replay/table.h"
#include "daemon/request.h"

struct replay {
    struct service service;
    struct server *server;
    struct waitlist waiting; // its owner is the buffer's record
    tensord_replay_settings settings;
    struct rules rules;
    bool on_gpu;
    struct gpu_uuid gpu;
    const struct connection *creator; // only to compare with; NULL once it has asked for it again

    struct table *table; // NULL until the first row or `like` has sized it
    bool is_sizing;
    struct link writers;
    bool has_episodes; // a writer has ended one

    uint64_t key, drawn; // of its random numbers
    tensord_replay_limits limits;
    double credit;       // rows that may be sampled under samples_per_insert
    int64_t last_sample; // its rows
    int64_t sampled, stale_updates;
    uint64_t updates; // calls that have changed priorities
};

// Reads a hold on a buffer, and takes in every row that has been committed to it.
tensord_status read_replay(struct request *request, struct replay **replay);
struct replay *replay_new(struct server *server);
tensord_status replay_check_options(const struct replay *replay);
// Sets all that table_allocate needs. table_free must follow anyway.
tensord_status replay_lay_out(const struct replay *replay, struct node *model, struct table *table);
void replay_stir(struct replay *replay);
int64_t replay_waiting(const struct replay *replay, const struct waiter_kind *kind);

// adding.c

extern const struct waiter_kind admission_kind;

// writers.c

void writers_drain(struct replay *replay);
// Asks to be told of the next row, and says whether one has come meanwhile.
bool writers_listen(struct replay *replay);
// Whether the last drain has left any that were added by then.
bool writers_have_rows_before(const struct replay *replay, int64_t time);
void writers_set_limited(struct replay *replay);
void writers_free(struct replay *replay);

// image.c

tensord_status replay_freeze(struct service *service, struct image *image, void **held);
void replay_unfreeze(struct service *service, void *held, struct storage *token);

// sample.c

extern const struct waiter_kind sample_kind;
