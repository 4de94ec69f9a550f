// Shape and stride arithmetic. Strides and offsets count elements.
#pragma once

#include "tensor/error.h"

// Bounds every element count and stride, so that multiplying by an item size cannot overflow.
#define MAX_ELEMENTS (INT64_C(1) << 56)

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

struct shape {
    int ndim;
    int64_t sizes[TENSORD_MAX_DIMS];
};

// A strided window on a leaf, cheap to rework on the stack.
struct layout {
    struct node *leaf;
    int64_t offset; // from the leaf's first element
    int ndim;
    int64_t shape[TENSORD_MAX_DIMS];
    int64_t strides[TENSORD_MAX_DIMS];
};

// Every view is a sequence of these four. Dimensions that one does not mention stay as they are.
struct view {
    enum {
        VIEW_SELECT,  // drops `dim`, keeping position `start`
        VIEW_SLICE,   // `length` positions of `dim` from `start`; a `step` of 0 expands
        VIEW_PERMUTE, // reorders the first `count` dimensions as `values` says
        VIEW_RESHAPE, // replaces `span` dimensions from `dim` by `count` of sizes `values`
    } kind;
    int dim, span, count;
    int64_t start, length, step;
    const int64_t *values;
};

static inline struct shape shape_from(int ndim, const int64_t *sizes) {
    struct shape shape = {.ndim = ndim};
    for (int dim = 0; dim < ndim; dim++) shape.sizes[dim] = sizes[dim];
    return shape;
}

static inline int64_t shape_numel(int ndim, const int64_t *sizes) {
    int64_t numel = 1;
    for (int dim = 0; dim < ndim; dim++) numel *= sizes[dim];
    return numel;
}

static inline bool shape_equal(int ndim, const int64_t *a, const int64_t *b) {
    for (int dim = 0; dim < ndim; dim++)
        if (a[dim] != b[dim]) return false;
    return true;
}

// A slice's start or stop, which may count from the end, as one of 0 to `size`.
static inline int64_t clamp_bound(int64_t bound, int64_t size) {
    if (bound < 0) return bound < -size ? 0 : bound + size;
    return bound > size ? size : bound;
}

tensord_status check_ndim(int64_t ndim);
// Refuses negative sizes, and shapes whose element count could overflow.
tensord_status shape_check(int64_t ndim, const int64_t *sizes);
// The end of a message about too few batch dimensions, which is empty unless there are none.
const char *batch_size_advice(int ndim);
// Makes a possibly negative `dim` one of 0 to ndim - 1.
tensord_status dim_resolve(int64_t dim, int ndim, int *resolved);
// Widens `shape` to what it and `sizes` broadcast to, if they do.
bool shape_broadcast(struct shape *shape, int ndim, const int64_t *sizes);
// Sets `spliced` to `sizes` with the `span` dimensions from `dim` replaced by `inserted`.
tensord_status shape_splice(int ndim, const int64_t *sizes, int dim, int span,
                            const struct shape *inserted, struct shape *spliced);

void strides_contiguous(int ndim, const int64_t *sizes, int64_t *strides);
bool strides_are_contiguous(int ndim, const int64_t *sizes, const int64_t *strides);
// The elements from the first to the last, or -1 if a stride is negative or that overflows.
int64_t strides_span(int ndim, const int64_t *sizes, const int64_t *strides);

// Returns STATUS_DEFER, changing nothing, for a reshape that strides cannot express.
tensord_status layout_view(struct layout *layout, const struct view *view);
// Broadcasts the dimensions from `first` on, aligned to the right, so that the shape is `sizes`.
bool layout_broadcast(struct layout *layout, int first, int ndim, const int64_t *sizes);
