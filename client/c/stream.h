// Streams: requests for batches that are sent ahead, and whose replies wait in the lane.
//
// Working ahead must not show. So what was ordered before a write to the source, or in the parent
// of a fork, or has failed, is dropped and ordered again when it is needed.
#pragma once

#include "client/c/extras.h"

enum { MAX_AHEAD = 128 };

// One batch that has been asked for.
struct order {
    int64_t serial;
    uint64_t stamp;
    struct call *call;
    bool is_own; // this process makes the batch, when it collects it
    struct node *extras;
    tensord_value *batch; // once it has been collected and is on its way to its device
    // Pinned memory on the host: what was offered for this batch, and then what it is uploaded
    // from.
    struct node *staging;
};

struct stream_kind {
    // Asks for the batch that comes after `ahead` others.
    tensord_status (*order)(tensord_stream *stream, int ahead, struct order *order);
    // Without `waits`, gives NULL unless the batch is there.
    tensord_status (*collect)(tensord_stream *stream, struct order *order, bool waits,
                              tensord_value **batch);
    // Changes whenever what has been ordered goes out of date.
    uint64_t (*stamp)(tensord_stream *stream);
    // These two may be NULL in a stream without end.
    void (*taken)(tensord_stream *stream);
    void (*ended)(tensord_stream *stream);
    void (*destroy)(tensord_stream *stream);
    // May take over the call of an order that is dropped, where that would lose rows. May be NULL.
    void (*salvage)(tensord_stream *stream, struct call **call);
};

struct destination {
    bool moves, pins;
    int device;
};

// The start of its kind's own record.
struct tensord_stream {
    const struct stream_kind *kind;
    tensord_store *store; // a use of it
    struct destination destination;
    int64_t left; // batches
    int most_ahead;
    bool reuses_staging; // its kind offers an order's staging to the daemon
    bool helps; // its kind takes own orders, which fill the time while the daemon is behind

    atomic_bool is_busy;
    int generation;
    int64_t last_serial;
    int ahead, first, count, own_count;
    struct node *spent; // the staging of a finished upload, for the next order
    struct order orders[MAX_AHEAD + 1];
};

tensord_status destination_check(const struct destination *destination);
// Sends a batch on its way, with its extras. It is there after destination_await.
tensord_status destination_send(const struct destination *to, tensord_value *made,
                                tensord_value **batch);
tensord_status destination_await(const struct destination *to);
// How many batches of this size the daemon should make ahead.
int stream_depth(int64_t batch_bytes);
// For the kinds whose orders are calls: waits for the reply, or without `waits` only looks.
tensord_status order_finish(struct order *order, bool waits, bool *is_there);
