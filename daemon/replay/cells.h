// Counted cells of one size, in as many blocks as they have come to need.
//
// Cell 0 is never handed out. It stands for "none", and holds zeros to pad with.
#pragma once

#include "shm/pool.h"

typedef uint32_t cell_id;

struct cells {
    int64_t width;
    cell_id count, first_count, more_count; // in all, in the first block, and in each other
    cell_id usual_count;                    // in a first block that is not given
    int block_count;
    struct storage **blocks;
    uint32_t *refs;
    cell_id *freed; // a stack, so that a cell is used again while it is in the cache
    cell_id freed_count;
    int64_t claimed; // the most that writers keep, as their environments' latest frames
    cell_id fresh;   // none from here on has been used

    uint64_t refused_in_drain; // the latest in which they could not grow
};

// Has no cells until it grows. A zeroed one may be freed.
void cells_init(struct cells *cells, int64_t width, int64_t wanted);
void cells_free(struct cells *cells);
// How many there will be after cells_grow.
static inline int64_t cells_grown(const struct cells *cells) {
    return cells->count ? (int64_t)cells->count + cells->more_count : cells->first_count;
}
// By a block that is `given`, or else by a new one.
tensord_status cells_grow(struct cells *cells, struct storage *given, struct pool *pool,
                          struct runner *runner);
// Before the first block, if that is to be this one. Another release may have sized it.
tensord_status cells_fit_block(struct cells *cells, const struct storage *block);
// After the references to the cells of a given block have been counted.
void cells_list_free(struct cells *cells);

static inline int64_t cells_spare(const struct cells *cells) {
    return (int64_t)cells->freed_count + cells->count - cells->fresh;
}

// One must be spare.
static inline cell_id cells_take(struct cells *cells) {
    cell_id cell = cells->freed_count ? cells->freed[--cells->freed_count] : cells->fresh++;
    cells->refs[cell] = 1;
    return cell;
}

// That many must be spare. They come in the order in which they were freed, which tends to be that
// of their addresses.
void cells_take_many(struct cells *cells, int64_t count, cell_id *taken);

// Returns whether that has freed it.
static inline bool cells_unref(struct cells *cells, cell_id cell) {
    if (!cell || --cells->refs[cell]) return false;
    cells->freed[cells->freed_count++] = cell;
    return true;
}

static inline char *cells_data(const struct cells *cells, cell_id cell) {
    if (cell < cells->first_count) return cells->blocks[0]->data + cell * cells->width;
    cell -= cells->first_count;
    return cells->blocks[1 + cell / cells->more_count]->data +
           cell % cells->more_count * cells->width;
}
