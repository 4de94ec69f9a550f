// What one connection keeps alive. A hold's id is its position in the table plus one.
#pragma once

#include "tensor/node.h"

enum hold_kind {
    HOLD_FREE,
    HOLD_BLOCK,  // struct storage
    HOLD_TREE,   // struct node
    HOLD_RECORD, // struct record
    HOLD_LEASE,  // struct lease; NULL in a forked child, and once the client has left
};

struct hold {
    enum hold_kind kind;
    uint32_t next_free;
    void *object;
};

struct holds {
    struct hold *table;
    uint32_t length, capacity, count, first_free;
};

// Takes a reference of its own. Returns 0 if the heap is exhausted.
uint64_t holds_add(struct holds *holds, enum hold_kind kind, void *object);
// Borrowed; NULL unless `id` is a hold of that kind.
void *holds_find(const struct holds *holds, uint64_t id, enum hold_kind kind);
bool holds_release(struct holds *holds, uint64_t id);
// `copy` must be empty, and gets the same ids.
tensord_status holds_copy(const struct holds *holds, struct holds *copy);
// Keeps the blocks that are held now until the daemon exits.
void holds_freeze(const struct holds *holds);
// Ends the leases. Their ids stay holds, to be released.
void holds_end_leases(struct holds *holds);
void holds_free(struct holds *holds);
