// Requests and their replies. Any number of threads may have one under way on a connection.
#pragma once

#include "client/c/store.h"
#include "proto/codec.h"

// A hold that a reply has brought. call_free releases those that nobody has taken.
struct grant {
    uint64_t id;
    bool taken;
    uint64_t segment; // 0 unless it is a block
    int64_t segment_size, offset, size;
    bool on_gpu;
    struct gpu_uuid gpu;
    struct storage *block;
};

struct call {
    struct block_names blocks;
    tensord_store *store;
    enum op op;
    struct buffer frame; // the request, until it is sent
    struct writer writer;
    int sent_fd; // borrowed, for an operation that follows one

    struct call *next;
    uint64_t id;
    enum { CALL_WRITING, CALL_SENT, CALL_ABANDONED, CALL_ANSWERED } state;
    bool is_ahead; // sent by call_start; it reads no private block

    struct reply *reply;
    struct reader value; // holds the one value of the reply
    int fd;
    uint64_t epoch;
    size_t grant_count;
    struct grant *grants; // sorted by id
};

#define AUTO_CALL CLEANUP(call_drop)
void call_drop(struct call **call);

// Write `arguments` values to `(*call)->writer`, then run it.
tensord_status call_new(tensord_store *store, enum op op, size_t arguments, struct call **call);
// Sends the request, waits for the reply and maps its blocks. If the wait is cut short, the call
// is left to the connection and `*call` becomes NULL.
tensord_status call_run(struct call **call);

// The two halves of call_run, to work ahead. Dropping the call in between abandons it.
tensord_status call_start(struct call *call);
tensord_status call_finish(struct call **call);

struct grant *call_grant(const struct call *call, uint64_t id);
// Reads the id of a granted hold and takes it over.
tensord_status call_take_hold(struct call *call, struct reader *reader, struct hold **hold);

// With the store's lock held: hands each reply that has come to its call.
void calls_receive(tensord_store *store);
// Likewise: drops all calls, once the threads that made them are gone.
void calls_forget(tensord_store *store);
