// A writer's end of its ring.
#pragma once

#include "client/c/replay/entries.h"

// Cells that the daemon has reserved for a writer, and that nobody reads.
struct stock {
    struct node *extras; // has the addresses, and keeps the blocks
    struct cell_memory memory;
    int64_t *addresses;
    int64_t count;
};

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
    int64_t filled_at;
    int64_t unheard;    // rows since the last nudge
    bool has_zeroed;    // on a GPU: the cells that pad
    struct stock stock; // on the host: those that are yet to be used
    int shy_calls;      // before it asks again, having been given none
};

static inline struct entry *writer_entry(const tensord_writer *writer, int64_t ahead) {
    return (struct entry *)(writer->ring->entries +
                            (writer->slot + ahead) * writer->packer.geometry.entry_bytes);
}

// After a request that has the daemon drain the ring.
static inline void writer_note_heard(tensord_writer *writer) {
    writer->nudged = writer->written;
    writer->unheard = 0;
}

// stock.c

// Asks for that many cells of each group. On the host it may get fewer, or none.
tensord_status stock_ask(const tensord_writer *writer, const int64_t *counts, struct stock *stock);
void stock_free(struct stock *stock);
// Whether a call with that many rows should put them in the writer's stock, and not in its ring.
bool stock_pays(tensord_writer *writer, int64_t rows);
// Refills an empty stock for a call that has `rows` to go. It stays empty if no cells can be had.
tensord_status stock_refill(tensord_writer *writer, int64_t rows);

// upload.c

// On a GPU: has cells reserved for the next `count` entries, which are for the rows from `first`
// on, and fills them. The first `ndim` dimensions of the leaves count rows.
tensord_status writer_upload(tensord_writer *writer, const tensord_array *leaves, int ndim,
                             int64_t first, int64_t count);
