#include "tensor/layout.h"

#include <inttypes.h>
#include <string.h>

tensord_status check_ndim(int64_t ndim) {
    if (ndim >= 0 && ndim <= TENSORD_MAX_DIMS) return TENSORD_OK;
    return FAIL(TENSORD_E_LIMIT, "%" PRId64 " dimensions; the limit is %d", ndim, TENSORD_MAX_DIMS);
}

tensord_status shape_check(int64_t ndim, const int64_t *sizes) {
    TRY(check_ndim(ndim));
    int64_t numel = 1;
    for (int dim = 0; dim < ndim; dim++) {
        if (sizes[dim] < 0)
            return FAIL(TENSORD_E_MISMATCH, "shape %s has a negative size",
                        SHAPE((int)ndim, sizes));
        if (__builtin_mul_overflow(numel, sizes[dim] ? sizes[dim] : 1, &numel) ||
            numel > MAX_ELEMENTS)
            return FAIL(TENSORD_E_LIMIT, "shape %s is past the limit of 2^56 elements",
                        SHAPE((int)ndim, sizes));
    }
    return TENSORD_OK;
}

const char *batch_size_advice(int ndim) {
    return ndim ? "" : "; store the data with batch_size=[rows], or call auto_batch_size_()";
}

tensord_status dim_resolve(int64_t dim, int ndim, int *resolved) {
    if (dim < -ndim || dim >= ndim)
        return FAIL(TENSORD_E_INDEX,
                    "dimension %" PRId64 " is out of range for %d batch dimensions%s", dim, ndim,
                    batch_size_advice(ndim));
    *resolved = (int)(dim < 0 ? dim + ndim : dim);
    return TENSORD_OK;
}

bool shape_broadcast(struct shape *shape, int ndim, const int64_t *sizes) {
    struct shape wide = {.ndim = ndim > shape->ndim ? ndim : shape->ndim};
    for (int back = 1; back <= wide.ndim; back++) {
        int64_t a = back <= shape->ndim ? shape->sizes[shape->ndim - back] : 1;
        int64_t b = back <= ndim ? sizes[ndim - back] : 1;
        if (a != b && a != 1 && b != 1) return false;
        wide.sizes[wide.ndim - back] = a == 1 ? b : a;
    }
    *shape = wide;
    return true;
}

tensord_status shape_splice(int ndim, const int64_t *sizes, int dim, int span,
                            const struct shape *inserted, struct shape *spliced) {
    TRY(check_ndim(ndim - span + inserted->ndim));
    int count = 0;
    for (int at = 0; at < dim; at++) spliced->sizes[count++] = sizes[at];
    for (int at = 0; at < inserted->ndim; at++) spliced->sizes[count++] = inserted->sizes[at];
    for (int at = dim + span; at < ndim; at++) spliced->sizes[count++] = sizes[at];
    spliced->ndim = count;
    return shape_check(count, spliced->sizes);
}

void strides_contiguous(int ndim, const int64_t *sizes, int64_t *strides) {
    int64_t stride = 1;
    for (int dim = ndim - 1; dim >= 0; dim--) {
        strides[dim] = stride;
        stride *= sizes[dim] ? sizes[dim] : 1;
    }
}

bool strides_are_contiguous(int ndim, const int64_t *sizes, const int64_t *strides) {
    int64_t expected = 1;
    for (int dim = ndim - 1; dim >= 0; dim--) {
        if (sizes[dim] > 1 && strides[dim] != expected) return false;
        expected *= sizes[dim] ? sizes[dim] : 1;
    }
    return true;
}

int64_t strides_span(int ndim, const int64_t *sizes, const int64_t *strides) {
    if (!shape_numel(ndim, sizes)) return 0;
    int64_t span = 1;
    for (int dim = 0; dim < ndim; dim++) {
        int64_t reach = 0;
        if (strides[dim] < 0 || strides[dim] > MAX_ELEMENTS ||
            __builtin_mul_overflow(sizes[dim] - 1, strides[dim], &reach) ||
            __builtin_add_overflow(span, reach, &span) || span > MAX_ELEMENTS)
            return -1;
    }
    return span;
}

// Leaves `count` unset dimensions where `span` were.
static void make_room(struct layout *layout, int dim, int span, int count) {
    size_t tail = (size_t)(layout->ndim - dim - span) * sizeof(int64_t);
    memmove(layout->shape + dim + count, layout->shape + dim + span, tail);
    memmove(layout->strides + dim + count, layout->strides + dim + span, tail);
    layout->ndim += count - span;
}

// Works from the innermost dimension outwards. A new dimension must lie within one run of old
// dimensions that step evenly through memory.
static bool reshaped_strides(const struct layout *layout, const struct view *view,
                             int64_t *strides) {
    int old = view->dim + view->span - 1;
    int64_t left = 1;
    int64_t stride = old + 1 < layout->ndim ? layout->strides[old + 1] * layout->shape[old + 1] : 1;
    for (int dim = view->count - 1; dim >= 0; dim--) {
        int64_t size = view->values[dim];
        for (; left % size; old--) {
            if (layout->shape[old] == 1) continue;
            if (left == 1) stride = layout->strides[old];
            else if (layout->strides[old] != stride * left) return false;
            left *= layout->shape[old];
        }
        strides[dim] = stride;
        stride *= size;
        left /= size;
    }
    return true;
}

static tensord_status reshape(struct layout *layout, const struct view *view) {
    TRY(check_ndim(layout->ndim - view->span + view->count));
    int64_t strides[TENSORD_MAX_DIMS] = {0};
    if (shape_numel(layout->ndim, layout->shape) && !reshaped_strides(layout, view, strides))
        return STATUS_DEFER;
    make_room(layout, view->dim, view->span, view->count);
    for (int dim = 0; dim < view->count; dim++) {
        layout->shape[view->dim + dim] = view->values[dim];
        layout->strides[view->dim + dim] = strides[dim];
    }
    return TENSORD_OK;
}

static void permute(struct layout *layout, const struct view *view) {
    struct layout before = *layout;
    for (int dim = 0; dim < view->count; dim++) {
        layout->shape[dim] = before.shape[view->values[dim]];
        layout->strides[dim] = before.strides[view->values[dim]];
    }
}

tensord_status layout_view(struct layout *layout, const struct view *view) {
    switch (view->kind) {
    case VIEW_SELECT:
        layout->offset += view->start * layout->strides[view->dim];
        make_room(layout, view->dim, 1, 0);
        break;
    case VIEW_SLICE:
        layout->offset += view->start * layout->strides[view->dim];
        layout->shape[view->dim] = view->length;
        if (view->length > 1) layout->strides[view->dim] *= view->step;
        break;
    case VIEW_PERMUTE: permute(layout, view); break;
    case VIEW_RESHAPE: return reshape(layout, view);
    }
    return TENSORD_OK;
}

bool layout_broadcast(struct layout *layout, int first, int ndim, const int64_t *sizes) {
    // As in torch, surplus leading dimensions of size 1 are dropped.
    while (layout->ndim > ndim && layout->shape[first] == 1) make_room(layout, first, 1, 0);
    int missing = ndim - layout->ndim;
    if (missing < 0) return false;
    if (missing) make_room(layout, first, 0, missing);
    for (int dim = first; dim < ndim; dim++) {
        if (dim < first + missing || layout->shape[dim] == 1) layout->strides[dim] = 0;
        else if (layout->shape[dim] != sizes[dim]) return false;
        layout->shape[dim] = sizes[dim];
    }
    return true;
}
