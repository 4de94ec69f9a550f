// A replay buffer as this process knows it.
#pragma once

#include "client/c/service.h"
#include "proto/replay.h"

struct tensord_replay {
    atomic_int refs;
    tensord_value *value;
    tensord_store *store;
    // These are set once, under the values' lock, and `is_described` after them.
    tensord_replay_settings settings;
    int device;
    atomic_bool is_described;
    _Atomic(struct packing *) packing; // NULL until the buffer is known to have been sized
    struct call *_Atomic kept; // samples that have used something up, and were not delivered
};

static inline tensord_replay *replay_ref(tensord_replay *replay) {
    replay->refs++;
    return replay;
}

// Gives the packing, or NULL if there is none yet. With `rows`, whose first `ndim` dimensions are
// not a row's, there is one afterwards.
tensord_status replay_packing(tensord_replay *replay, struct node *rows, int ndim,
                              const struct packing **packing);

// Waits until every row whose add has returned is in the buffer.
tensord_status replay_settle(tensord_value *buffer);

// Turns the daemon's addresses into this process's, by the blocks in a reply's extras.
tensord_status replay_translate(struct node *extras, int64_t count, int64_t *addresses,
                                struct cell_memory *memory);
