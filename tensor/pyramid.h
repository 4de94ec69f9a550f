// Numbers that are not negative, under levels of their sums or maxima, eight to a cache line.
//
// A parent is always worked out afresh from its children, so no error builds up.
#pragma once

#include "tensor/error.h"

enum { PYRAMID_FAN = 8, PYRAMID_LEVELS = 22 };

struct pyramid {
    bool sums; // or else takes maxima
    int top;
    int64_t count;
    void *memory;
    double *levels[PYRAMID_LEVELS]; // the numbers themselves are level 0
};

// All zeros. A zeroed pyramid may be freed.
tensord_status pyramid_init(struct pyramid *pyramid, int64_t count, bool sums);
// Adds zeros up to `count`. It may have been zeroed, and stays as it was on failure.
tensord_status pyramid_grow(struct pyramid *pyramid, int64_t count, bool sums);
void pyramid_free(struct pyramid *pyramid);

static inline double pyramid_top(const struct pyramid *pyramid) {
    return pyramid->levels[pyramid->top][0];
}
void pyramid_set(struct pyramid *pyramid, int64_t position, double value);
// After level 0 has been written directly: anywhere, or at these positions.
void pyramid_rebuild(struct pyramid *pyramid);
void pyramid_refold(struct pyramid *pyramid, int64_t count, const uint32_t *positions);

// Draws in proportion to the numbers, whose sum must be above 0, with random numbers from `first`.
void pyramid_draw(const struct pyramid *sums, uint64_t key, uint64_t first, int64_t count,
                  int64_t *drawn);
