// The store's memory: blocks carved from segments, under a budget. Safe to use from any thread.
//
// A segment is a sparse memfd. Its huge pages get memory when a block first lands on them, keep it
// for reuse when their blocks are gone, and lose it in pool_trim. All bookkeeping is private.
// Where scattered blocks keep too much of it, the gaps between them lose theirs too.
// On a GPU a segment is one allocation of the driver's, which comes and goes whole.
#pragma once

#include "shm/parallel.h"
#include "tensor/node.h"

struct pool;

struct segment {
    struct pool *pool;
    struct segment *next;
    uint64_t id; // never reused
    int fd;
    char *base;
    int64_t size;
    struct block *first;
    struct page *pages;
};

// A range of a segment. Free ranges are blocks too.
struct block {
    struct storage storage;
    struct segment *segment;             // NULL in a charge
    struct block *before, *after;        // its neighbours in the segment
    struct block *prev_free, *next_free; // in its size class
    bool is_free;
    bool is_hollow;      // free, and without memory of its own
    uint64_t written;    // for the pool's owner: when it last wrote to the block
    uint64_t mark, note; // scratch for the pool's owner, to visit each block of a tree once
};

struct pool_usage {
    int64_t limit, used, resident, blocks, segments;
};

tensord_status pool_new(int64_t limit, struct pool **pool);
tensord_status pool_new_on_gpu(int64_t limit, int device, int64_t granularity, struct pool **pool);
// Memory that other processes have mapped keeps its contents.
void pool_free(struct pool *pool);
void pool_raise_limit(struct pool *pool, int64_t limit);
struct pool_usage pool_usage(struct pool *pool);

// All of the blocks or none, each with one reference and stale contents. One of a page or more has
// whole pages, so that it can be pinned. Without a runner, a GPU's pool gives STATUS_DEFER rather
// than wait for the driver.
tensord_status pool_allocate(struct pool *pool, int count, const int64_t *sizes,
                             struct runner *runner, struct storage **blocks);

// Counts private memory against the host's budget, before the caller takes it. `*charge` is NULL
// at first, and then a block of `bytes` without data, which gives them back when it goes.
tensord_status pool_charge(struct pool *pool, int64_t bytes, struct storage **charge);

// NULL if the storage is not a pool's.
struct block *block_of(struct storage *storage);
static inline int64_t block_offset(const struct block *block) {
    return block->storage.data - block->segment->base;
}

bool pool_has_idle_memory(struct pool *pool);
// Starts a new period. Memory that was idle for all of the last one is due to be trimmed.
void pool_age(struct pool *pool);
// Gives some of what is due back to the system. Returns whether more is due.
bool pool_trim(struct pool *pool);
// Gives all idle memory back at once.
void pool_shed(struct pool *pool);
