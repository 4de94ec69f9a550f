// A pool's segments, and which of their pages have memory. The pool's lock guards all of it.
//
// A segment is a sparse memfd, whose huge pages get memory when a block first lands on them. On a
// GPU it is one allocation of the driver's, which comes and goes whole.
#pragma once

#include "tensor/node.h"

// The bytes in the pages of all of a pool's segments.
struct residency {
    int64_t resident;
    int64_t idle;     // resident, and under no block
    int64_t promised; // under a block, and about to become resident
    uint64_t period;  // in which a page that falls idle now does so
};

struct segment {
    struct pool *pool; // these two are the pool's to set
    struct segment *next;
    struct residency *residency;
    uint64_t id; // never reused
    int fd, device;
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

static inline int64_t block_offset(const struct block *block) {
    return block->storage.data - block->segment->base;
}

// Its one block covers all of it. `size` is a multiple of HUGE_PAGE.
tensord_status segment_new(struct residency *residency, int device, int64_t size,
                           struct segment **segment);
void segment_free(struct segment *segment);
// Discards up to `*quota` pages that have been idle since before a period, and counts them off.
// Returns whether the segment is left with nothing.
bool segment_trim(struct segment *segment, uint64_t before, int64_t *quota);

// What new blocks lack: whole pages, and bytes in the holes of others.
struct lack {
    int64_t pages, holes;
};

// A block comes into use, and adds to `lack`; or goes out of it.
void block_occupy_pages(const struct block *block, struct lack *lack);
void block_vacate_pages(const struct block *block);
// Gives back the whole small pages of a free block, which leaves holes in its huge ones.
void block_hollow_out(const struct block *block);
tensord_status block_fill_holes(const struct block *block);

struct page_run {
    struct segment *segment;
    int64_t first, count;
};

// Lists the pages of the blocks that lack memory, and returns in how many runs.
int64_t page_runs_list(struct storage *const *blocks, int count, struct page_run *runs);
// The slow part, which needs no lock. page_run_settle must follow, even after a failure, so that
// what did arrive gets trimmed.
tensord_status page_run_populate(struct page_run run);
void page_run_settle(struct page_run run);

static inline int64_t round_up_to(int64_t size, int64_t unit) {
    return (size + unit - 1) / unit * unit;
}
