// A loader: a source, the rules for its epochs, and how far they have got.
#pragma once

#include "client/c/stream.h"
#include "tensor/epoch.h"
#include "tensor/pyramid.h"

struct tensord_loader {
    atomic_int refs;
    tensord_store *store;
    char *name; // or else
    tensord_value *value;
    size_t key_count;
    tensord_key *keys; // NULL for all
    struct sharing sharing;
    int64_t rank;
    bool shuffles;
    struct pyramid weights; // with no memory, unless it draws by weight
    struct destination destination;

    // Guarded by the values' lock.
    tensord_position position;
    bool has_begun; // a pass has started at `position` or got there, so the next starts anew
    // The last pass was only a look, so the next starts where that one did.
    bool was_peek, follows_peek;
    tensord_position start;
    uint64_t current; // which pass may move `position`
};

// The source as it is now, with only the keys that are wanted.
tensord_status loader_source(tensord_loader *loader, tensord_value **source);
// Checks that a pass over `length` rows can start at `position`, and gives its steps.
tensord_status loader_steps(const tensord_loader *loader, const tensord_position *position,
                            int64_t length, int64_t *steps);
// Where the epoch after that of `position` starts.
tensord_position loader_next_epoch(const tensord_loader *loader, const tensord_position *position);
// The source rows from `first` on in an epoch's order.
void loader_rows(const tensord_loader *loader, const tensord_position *epoch, int64_t first,
                 int64_t count, int64_t *rows);
