// A writer's end of its ring.
#pragma once

#include "client/c/replay/entries.h"

struct tensord_writer {
    tensord_replay *replay;
    int64_t environments;
    bool is_vector; // its steps have a dimension for the environments
    atomic_int generation;
    pthread_mutex_t lock; // guards the rest, which is made at the first row and again after a fork

    struct hold *lease;
    struct storage *block;
    struct step_ring *ring;
    struct packer packer;
    uint64_t written, read, nudged; // `read` as last seen, and `written` as of the last nudge
    int64_t slot;                   // of the entry at `written`
    int64_t filled_at, checked_at;
    bool has_zeroed; // on a GPU: the cells that pad
};

static inline struct entry *writer_entry(const tensord_writer *writer, int64_t ahead) {
    return (struct entry *)(writer->ring->entries +
                            (writer->slot + ahead) * writer->packer.geometry.entry_bytes);
}

// On a GPU: has cells reserved for the next `count` entries, which are for the rows from `first`
// on, and fills them. The first `ndim` dimensions of the leaves count rows.
tensord_status writer_upload(tensord_writer *writer, const tensord_array *leaves, int ndim,
                             int64_t first, int64_t count);
