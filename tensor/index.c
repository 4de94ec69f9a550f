#include "tensor/index.h"

#include <inttypes.h>
#include <string.h>

// One array of an index, read into private memory and checked.
struct component {
    int dim, span;  // the dimensions of the view that it indexes
    int64_t extent; // the positions in those
    struct shape shape;
    int64_t *values;
};

struct resolver {
    struct node *view;
    struct plan *plan;
    int dim;        // the next to index, in the view
    int source_dim; // the same one as the user counts, for messages
    int count;
    struct component *components;
};

static bool is_mask(const struct node *array) {
    return array->dtype == TENSORD_BOOL || array->dtype == TENSORD_UINT8;
}

static tensord_status out_of_range(int64_t position, int dim, int64_t size) {
    return FAIL(TENSORD_E_INDEX,
                "index %" PRId64 " is out of bounds for dimension %d with size %" PRId64, position,
                dim, size);
}

// Each element is read once, since a client may be writing to the array.
static tensord_status read_integers(const struct node *array, int64_t *values) {
    int64_t count = node_numel(array);
    const void *data = array->data;
#define WIDEN(type)                                                                                \
    for (int64_t at = 0; at < count; at++) values[at] = (int64_t)((const type *)data)[at];         \
    return TENSORD_OK
    switch (array->dtype) {
    case TENSORD_INT8: WIDEN(int8_t);
    case TENSORD_INT16: WIDEN(int16_t);
    case TENSORD_INT32: WIDEN(int32_t);
    case TENSORD_INT64: WIDEN(int64_t);
    case TENSORD_UINT16: WIDEN(uint16_t);
    case TENSORD_UINT32: WIDEN(uint32_t);
#undef WIDEN
    case TENSORD_UINT64:
        memcpy(values, data, (size_t)count * sizeof *values);
        for (int64_t at = 0; at < count; at++)
            if (values[at] < 0) values[at] = INT64_MAX; // not to be counted from the end
        return TENSORD_OK;
    default:
        return FAIL(TENSORD_E_INDEX, "an index array must hold integers or booleans, not %s",
                    dtypes[array->dtype].name);
    }
}

static tensord_status apply_integer(struct resolver *resolver, int64_t position) {
    int64_t size = resolver->view->shape[resolver->dim];
    if (position < -size || position >= size)
        return out_of_range(position, resolver->source_dim, size);
    resolver->source_dim++;
    struct view view = {VIEW_SELECT, resolver->dim, .start = position + (position < 0 ? size : 0)};
    return tree_narrow(&resolver->view, &view);
}

static tensord_status apply_slice(struct resolver *resolver, const struct index_item *item) {
    if (item->step <= 0) return FAIL(TENSORD_E_VALUE, "a slice's step must be greater than zero");
    int64_t size = resolver->view->shape[resolver->dim];
    int64_t start = clamp_bound(item->start, size);
    int64_t stop = clamp_bound(item->stop, size);
    struct view view = {VIEW_SLICE, resolver->dim++, .start = start, .step = item->step,
                        .length = stop > start ? (stop - start - 1) / item->step + 1 : 0};
    resolver->source_dim++;
    return view.length == size ? TENSORD_OK : tree_narrow(&resolver->view, &view);
}

static tensord_status insert_axis(struct resolver *resolver) {
    static const int64_t one = 1;
    return tree_narrow(&resolver->view,
                       &(struct view){VIEW_RESHAPE, resolver->dim, .count = 1, .values = &one});
}

static struct component *add_component(struct resolver *resolver, int span) {
    struct component *component = &resolver->components[resolver->count++];
    component->dim = resolver->dim;
    component->span = span;
    component->extent = shape_numel(span, resolver->view->shape + resolver->dim);
    resolver->dim += span;
    return component;
}

static tensord_status apply_mask(struct resolver *resolver, const struct node *mask) {
    const int64_t *sizes = resolver->view->shape + resolver->dim;
    if (!shape_equal(mask->ndim, mask->shape, sizes))
        return FAIL(TENSORD_E_INDEX,
                    "a %s mask of shape %s does not match sizes %s at dimension %d",
                    dtypes[mask->dtype].name, NODE_SHAPE(mask), SHAPE(mask->ndim, sizes),
                    resolver->source_dim);
    if (!mask->ndim) TRY(insert_axis(resolver)); // a lone True or False masks a new axis
    resolver->source_dim += mask->ndim;
    struct component *component = add_component(resolver, mask->ndim ? mask->ndim : 1);

    struct plan *plan = resolver->plan;
    const uint8_t *bytes = (const uint8_t *)mask->data;
    TRY(plan_spend(plan, component->extent));
    int64_t count = plan->masks->count(bytes, component->extent);
    TRY(plan_rows(plan, count + MASK_SLACK, &component->values));
    component->shape.ndim = 1;
    component->shape.sizes[0] =
        plan->masks->compact(bytes, component->extent, count, component->values);
    return TENSORD_OK;
}

static tensord_status apply_positions(struct resolver *resolver, const struct node *array) {
    struct component *component = add_component(resolver, 1);
    int64_t count = node_numel(array);
    int64_t size = component->extent;
    component->shape = shape_from(array->ndim, array->shape);
    TRY(plan_rows(resolver->plan, count, &component->values));
    int64_t *values = component->values;
    TRY(read_integers(array, values));
    for (int64_t at = 0; at < count; at++) {
        if (__builtin_expect((uint64_t)values[at] < (uint64_t)size, 1)) continue;
        if (values[at] >= size || values[at] < -size)
            return out_of_range(values[at], resolver->source_dim, size);
        values[at] += size;
    }
    resolver->source_dim++;
    return TENSORD_OK;
}

static tensord_status apply_array(struct resolver *resolver, const struct node *array) {
    if (leaf_memory(array))
        return resolver->plan ? FAIL(TENSORD_E_VALUE, "an index array must be on the host")
                              : STATUS_DEFER;
    if (!array->ndim && !is_mask(array)) { // as in torch, an integer, and so a view
        int64_t position = 0;
        TRY(read_integers(array, &position));
        return apply_integer(resolver, position);
    }
    if (!resolver->plan) return STATUS_DEFER;
    if (!leaf_is_contiguous(array))
        return FAIL(TENSORD_E_VALUE, "an index array must be contiguous");
    return is_mask(array) ? apply_mask(resolver, array) : apply_positions(resolver, array);
}

static int dims_taken(const struct index_item *item) {
    if (item->kind == TENSORD_INDEX_ARRAY && is_mask(item->array)) return item->array->ndim;
    return item->kind != TENSORD_INDEX_ELLIPSIS && item->kind != TENSORD_INDEX_NEW_AXIS;
}

static tensord_status apply_items(struct resolver *resolver, const struct index *index) {
    int spare = resolver->view->ndim;
    for (int at = 0; at < index->count && spare >= 0; at++) spare -= dims_taken(&index->items[at]);
    if (spare < 0) // tensordict raises another type when there are no batch dimensions at all
        return FAIL(resolver->view->ndim ? TENSORD_E_INDEX : TENSORD_E_MISMATCH,
                    "too many indices for batch size %s%s", NODE_SHAPE(resolver->view),
                    batch_size_advice(resolver->view->ndim));
    for (int at = 0; at < index->count; at++) {
        const struct index_item *item = &index->items[at];
        switch (item->kind) {
        case TENSORD_INDEX_INTEGER: TRY(apply_integer(resolver, item->start)); break;
        case TENSORD_INDEX_SLICE: TRY(apply_slice(resolver, item)); break;
        case TENSORD_INDEX_ARRAY: TRY(apply_array(resolver, item->array)); break;
        case TENSORD_INDEX_NEW_AXIS:
            TRY(insert_axis(resolver));
            resolver->dim++;
            break;
        case TENSORD_INDEX_ELLIPSIS:
            resolver->dim += spare;
            resolver->source_dim += spare;
            spare = 0;
            break;
        }
    }
    return TENSORD_OK;
}

// Arrays that stand together keep their place. Otherwise their dimensions move to the front.
static tensord_status gather_dims(struct resolver *resolver, struct picks *picks) {
    int64_t order[TENSORD_MAX_DIMS];
    bool indexed[TENSORD_MAX_DIMS] = {false};
    int count = 0;
    for (int at = 0; at < resolver->count; at++) {
        const struct component *component = &resolver->components[at];
        for (int dim = component->dim; dim < component->dim + component->span; dim++) {
            order[count++] = dim;
            indexed[dim] = true;
        }
    }
    picks->span = count;
    picks->dim = resolver->components[0].dim;
    int end = (int)order[count - 1] + 1;
    if (end - picks->dim == count) return TENSORD_OK;
    picks->dim = 0;
    for (int dim = 0; dim < end; dim++)
        if (!indexed[dim]) order[count++] = dim;
    return tree_narrow(&resolver->view,
                       &(struct view){VIEW_PERMUTE, .count = end, .values = order});
}

// Appends a component, broadcast to `shape`, as the next digit of every row number.
static void append_digit(const struct component *component, const struct shape *shape,
                         int64_t *rows) {
    struct layout layout = {.ndim = component->shape.ndim};
    memcpy(layout.shape, component->shape.sizes, sizeof layout.shape);
    strides_contiguous(layout.ndim, layout.shape, layout.strides);
    layout_broadcast(&layout, 0, shape->ndim, shape->sizes);
    int64_t counters[TENSORD_MAX_DIMS] = {0};
    int64_t count = shape_numel(shape->ndim, shape->sizes);
    int64_t length = shape->sizes[shape->ndim - 1];
    int64_t step = layout.strides[shape->ndim - 1];
    int64_t extent = component->extent;
    for (int64_t first = 0, from = 0; first < count; first += length) {
        for (int64_t at = 0; at < length; at++)
            rows[first + at] = rows[first + at] * extent + component->values[from + at * step];
        for (int dim = shape->ndim - 2; dim >= 0; dim--) {
            from += layout.strides[dim];
            if (++counters[dim] < shape->sizes[dim]) break;
            from -= layout.strides[dim] * counters[dim];
            counters[dim] = 0;
        }
    }
}

static tensord_status add_bytes(struct node *leaf, void *total) {
    if (!is_unbatched(leaf)) *(double *)total += (double)leaf_bytes(leaf);
    return TENSORD_OK;
}

// Small arrays can broadcast to billions of rows, which take long to work out.
static tensord_status check_fits(const struct resolver *resolver, const struct picks *picks) {
    double bytes = 0;
    int64_t extent = shape_numel(picks->span, resolver->view->shape + picks->dim);
    TRY(tree_visit(resolver->view, add_bytes, &bytes));
    if (extent)
        bytes *= (double)shape_numel(picks->shape.ndim, picks->shape.sizes) / (double)extent;
    if (bytes <= (double)resolver->plan->budget) return TENSORD_OK;
    return FAIL(TENSORD_E_FULL, "an index of shape %s asks for %s; the store's budget is %s",
                SHAPE(picks->shape.ndim, picks->shape.sizes),
                BYTES(bytes < 0x1p62 ? (int64_t)bytes : INT64_MAX), BYTES(resolver->plan->budget));
}

static tensord_status combine(struct resolver *resolver, bool copies, struct picks *picks) {
    TRY(gather_dims(resolver, picks));
    picks->shape = resolver->components[0].shape;
    picks->rows = resolver->components[0].values;
    if (resolver->count == 1) return TENSORD_OK;

    for (int at = 1; at < resolver->count; at++) {
        const struct shape *shape = &resolver->components[at].shape;
        if (!shape_broadcast(&picks->shape, shape->ndim, shape->sizes))
            return FAIL(TENSORD_E_INDEX, "index arrays of shapes %s and %s do not broadcast",
                        SHAPE(picks->shape.ndim, picks->shape.sizes),
                        SHAPE(shape->ndim, shape->sizes));
    }
    TRY(shape_check(picks->shape.ndim, picks->shape.sizes));
    if (copies) TRY(check_fits(resolver, picks));
    int64_t count = shape_numel(picks->shape.ndim, picks->shape.sizes);
    int64_t *rows = NULL;
    TRY(plan_rows(resolver->plan, count, &rows));
    memset(rows, 0, (size_t)count * sizeof *rows);
    for (int at = 0; at < resolver->count; at++)
        append_digit(&resolver->components[at], &picks->shape, rows);
    picks->rows = rows;
    return TENSORD_OK;
}

static tensord_status finish(struct resolver *resolver, tensord_status status, bool copies,
                             struct selection *selection) {
    selection->picks.rows = NULL;
    selection->picks.uneven = NULL;
    if (!status && resolver->count) status = combine(resolver, copies, &selection->picks);
    selection->view = resolver->view;
    return status;
}

tensord_status index_resolve(struct node *tree, const struct index *index, bool copies,
                             struct plan *plan, struct selection *selection) {
    struct component components[TENSORD_MAX_DIMS]; // each takes a dimension of the view
    struct resolver resolver = {node_ref(tree), plan, .components = components};
    return finish(&resolver, apply_items(&resolver, index), copies, selection);
}

// Indexes the next dimension by its own coordinate within `positions`.
static tensord_status apply_coordinate(struct resolver *resolver, const struct node *positions) {
    int dim = resolver->dim;
    int64_t count = positions->shape[dim];
    if (count > resolver->view->shape[dim])
        return FAIL(TENSORD_E_MISMATCH, "an index of shape %s is larger than the batch size %s",
                    NODE_SHAPE(positions), NODE_SHAPE(resolver->view));
    struct component *component = add_component(resolver, 1);
    component->shape.ndim = positions->ndim - dim;
    for (int at = 0; at < component->shape.ndim; at++) component->shape.sizes[at] = at ? 1 : count;
    TRY(plan_rows(resolver->plan, count, &component->values));
    for (int64_t at = 0; at < count; at++) component->values[at] = at;
    resolver->source_dim++;
    return TENSORD_OK;
}

tensord_status index_resolve_along(struct node *tree, int64_t dim, struct node *positions,
                                   struct plan *plan, struct selection *selection) {
    int along = 0;
    if (dim_resolve(dim, tree->ndim, &along)) return TENSORD_E_MISMATCH;
    if (along >= positions->ndim || positions->ndim > tree->ndim || is_mask(positions))
        return FAIL(TENSORD_E_MISMATCH,
                    "cannot gather along dimension %d of batch size %s with %s indices of shape %s",
                    along, NODE_SHAPE(tree), dtypes[positions->dtype].name, NODE_SHAPE(positions));
    struct component components[TENSORD_MAX_DIMS];
    struct resolver resolver = {node_ref(tree), plan, .components = components};
    tensord_status status = TENSORD_OK;
    for (int at = 0; at < positions->ndim && !status; at++)
        status = at == along ? apply_array(&resolver, positions)
                             : apply_coordinate(&resolver, positions);
    if (status == TENSORD_E_INDEX) status = TENSORD_E_MISMATCH; // as torch.gather has it
    return finish(&resolver, status, true, selection);
}
