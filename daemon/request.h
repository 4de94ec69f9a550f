// A request being answered. A reply is `[id, status, value, holds]`, and lists the holds that it
// grants so that a client can give them all back without understanding the value.
#pragma once

#include "daemon/connection.h"
#include "proto/codec.h"

struct request {
    struct block_names blocks;
    struct connection *connection;
    struct server *server;
    uint64_t id;
    struct timing timing;
    struct reader arguments;
    struct writer writer;
    uint64_t mark;
    size_t grant_count, grant_capacity;
    uint64_t *grants;
    uint64_t first_grants[8];
};

// A call's handler writes one value, or returns STATUS_DEFER or STATUS_HANDED and answers later. A
// notice's writes nothing, and its failure dismisses the client.
#define OP_HANDLER(NAME, name, kind) tensord_status serve_##name(struct request *request);
OPS(OP_HANDLER)

// Fails only if the client is to be dismissed.
tensord_status request_serve(struct connection *connection, struct slice body);
// Serves the frame, and says so, if it only gives memory back. Safe within another request.
bool request_serve_if_release(struct connection *connection, struct slice body);

// These bracket a reply. Any status but success takes back the value and its holds.
void reply_begin(struct request *request, struct connection *connection, uint64_t id,
                 struct timing timing);
void reply_end(struct request *request, tensord_status status);
// A whole reply that has no value and no holds.
tensord_status write_outcome(struct buffer *buffer, uint64_t id, tensord_status status,
                             const char *message);

// Makes a hold and writes its id. Returns false if the heap is exhausted, which fails the reply.
bool reply_hold(struct request *request, enum hold_kind kind, void *object);
// Writes two values: a hold on `tree`, and the tree itself with holds on its blocks.
void reply_tree(struct request *request, struct node *tree);
tensord_status reply_fd(struct request *request, int fd);

// Reads a source: a hold on a tree, or a tree spelled out.
tensord_status read_source(struct request *request, struct reader *reader,
                           const struct node *similar, struct node **tree);
// A source that is to be kept, so that all of its leaves must be in the store.
tensord_status read_stored_source(struct request *request, struct node **tree);
tensord_status check_stored(struct node *tree);
// Reads the id of a hold of this kind.
tensord_status read_held(struct request *request, enum hold_kind kind, void **object);
tensord_status read_service(struct request *request, const struct service_kind *kind,
                            struct record **record);
// A lease's kind shows in how it ends.
tensord_status read_lease(struct request *request, void (*end)(struct lease *lease),
                          struct lease **lease);
tensord_status arguments_end(const struct request *request);
