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

    // What a small reply needs is there before the daemon acts, so that its success is never lost.
    struct reply *room;
    struct hold *spare_holds[2];

    bool is_resumable;
    int generation;
    size_t asking; // where in `frame` the arguments start
    struct call *_Atomic next_kept;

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

// For a call whose reply takes something out of the store, and that reads no private block. If the
// reply cannot be used, call_keep adds the call to a list. Before it is run, call_resume replaces a
// call by one from that list that asks the same.
void call_resume(struct call *_Atomic *kept, struct call **call);
void call_keep(struct call *_Atomic *kept, struct call **call);
void calls_drop_kept(struct call *kept);

// The list that the reply is, however much of it has been read. Empty until a reply has come.
struct reader call_reply_fields(struct call *call);

// A call that undoes another must be ready beforehand, since there may be no memory afterwards. Its
// last argument is a number. call_undo runs it, and gives the failure that made it necessary.
tensord_status call_expect_number(struct call *call);
tensord_status call_undo(struct call **call, uint64_t number, tensord_status failure);

// So that call_take_hold cannot run out of memory for this many holds, at most two.
tensord_status call_expect_holds(struct call *call, int count);
struct grant *call_grant(const struct call *call, uint64_t id);
// Reads the id of a granted hold and takes it over.
tensord_status call_take_hold(struct call *call, struct reader *reader, struct hold **hold);

// With the store's lock held: hands each reply that has come to its call. One for which there is no
// memory stays in the channel, and the store is starved until a later attempt gets it.
void calls_receive(tensord_store *store);
// Likewise: drops all calls, once the threads that made them are gone.
void calls_forget(tensord_store *store);
