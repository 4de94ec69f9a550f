#include "tensor/assign.h"

#include "tensor/edit.h"
#include "tensor/gather.h"

struct extent {
    const char *start, *end;
    bool written;
    struct extent *next;
};

static struct extent extent_of(const struct node *leaf, bool written) {
    struct extent extent = {leaf->data, leaf->data + dtype_size(leaf->dtype), written};
    for (int dim = 0; dim < leaf->ndim; dim++) {
        int64_t reach = (leaf->shape[dim] - 1) * leaf_strides(leaf)[dim] * dtype_size(leaf->dtype);
        *(reach < 0 ? &extent.start : &extent.end) += reach;
    }
    return extent;
}

struct assigner {
    struct plan *plan;
    struct extent *extents; // of every leaf that is read or written
    size_t extent_count;

    bool everything; // there is no index, so a lone value reaches unbatched entries too
};

static tensord_status note_extent(struct assigner *assigner, const struct node *leaf,
                                  bool written) {
    struct extent *extent = arena_take(&assigner->plan->arena, 1, sizeof *extent);
    if (!extent) return FAIL_NOMEM();
    *extent = extent_of(leaf, written);
    extent->next = assigner->extents;
    assigner->extents = extent;
    assigner->extent_count++;
    return TENSORD_OK;
}

// What `target` looks like through the picks, if there are any.
static tensord_status selected_shape(const struct node *target, const struct picks *picks,
                                     struct shape *shape) {
    if (picks) return picks_shape(picks, target, shape);
    *shape = shape_from(target->ndim, target->shape);
    return TENSORD_OK;
}

// Elements that share memory can all take one value, as in torch's fill_.
static tensord_status check_writable(const struct node *leaf, bool fills) {
    if (leaf->flags & TENSORD_READONLY) return FAIL(TENSORD_E_READONLY, "the entry is read-only");
    for (int dim = 0; dim < leaf->ndim && !fills; dim++)
        if (leaf->shape[dim] > 1 && !leaf_strides(leaf)[dim])
            return FAIL(TENSORD_E_MISMATCH,
                        "an expanded entry has elements that share memory; clone it to write");
    return TENSORD_OK;
}

// As in torch, an array wraps around when it is converted, and a lone number does not.
static tensord_status check_number_fits(const struct node *number, tensord_dtype dtype) {
    bool is_signed = dtypes[dtype].family == FAMILY_INT;
    if (!is_signed && dtypes[dtype].family != FAMILY_UINT) return TENSORD_OK;
    long double value = 0; // which holds each of these exactly
    switch (number->dtype) {
    case TENSORD_INT32: value = *(const int32_t *)number->data; break;
    case TENSORD_INT64: value = *(const int64_t *)number->data; break;
    case TENSORD_UINT64: value = *(const uint64_t *)number->data; break;
    case TENSORD_FLOAT32: value = *(const float *)number->data; break;
    case TENSORD_FLOAT64: value = *(const double *)number->data; break;
    default: return TENSORD_OK;
    }
    long double largest = UINT64_MAX >> (64 - 8 * dtype_size(dtype) + is_signed);
    if (value >= (is_signed ? -largest - 1 : 0) && value <= largest) return TENSORD_OK;
    return FAIL(TENSORD_E_MISMATCH, "%.20Lg does not fit %s", value, dtypes[dtype].name);
}

// Checks each leaf of `source` that has no dimensions against all that it is written to.
static tensord_status check_numbers(const struct node *target, const struct node *source,
                                    bool everything) {
    if (source->ndim || (is_unbatched(target) && !everything && !is_unbatched(source)))
        return TENSORD_OK;
    if (is_leaf(target)) {
        bool converts = is_leaf(source) && source->dtype != target->dtype && !leaf_memory(source);
        return converts ? check_number_fits(source, target->dtype) : TENSORD_OK;
    }
    if (is_lazy(target)) {
        for (int at = 0; at < target->count; at++)
            TRY(check_numbers(target->children[at], source, everything));
        return TENSORD_OK;
    }
    for (int at = 0; at < (is_leaf(source) ? target : source)->count; at++) {
        const struct node *given = is_leaf(source) ? source : source->children[at];
        if (given->ndim) continue;
        int found = is_leaf(source) ? at : keys_match(target->keys, source->keys, at);
        if (found >= 0)
            TRY_UNDER(branch_key(target, found),
                      check_numbers(target->children[found], given, everything));
    }
    return TENSORD_OK;
}

// The first `aligned` dimensions of `source` already match. The others broadcast.
static tensord_status write_leaf(struct assigner *assigner, struct node *target,
                                 struct picks *picks, struct node *source, int aligned) {
    TRY(check_writable(target, !source->ndim && !picks));
    struct layout to;
    struct layout from;
    struct indexing indexing;
    if (picks) TRY(picks_layout(picks, target, assigner->plan, &to, &indexing));
    else layout_of(target, &to);
    indexing.scatters = true;
    // Then there is only row 0. Kernels know a scatter, whose last write must win, by its stride.
    if (picks && !indexing.stride) indexing.stride = 1;
    layout_of(source, &from);
    if (aligned > to.ndim || !shape_equal(aligned, to.shape, from.shape) ||
        !layout_broadcast(&from, aligned, to.ndim, to.shape))
        return FAIL(TENSORD_E_MISMATCH, "cannot write shape %s into shape %s", NODE_SHAPE(source),
                    SHAPE(to.ndim, to.shape));
    if (!shape_numel(to.ndim, to.shape) ||
        assigner->plan->skipped_devices & DEVICE_BIT(target->device))
        return TENSORD_OK;
    AUTO_NODE struct node *reached = NULL;
    TRY(plan_reach(assigner->plan, source, target->device, &reached));
    TRY(note_extent(assigner, target, true));
    if (reached == source) {
        TRY(note_extent(assigner, source, false));
    } else {
        layout_of(reached, &from);
        layout_broadcast(&from, aligned, to.ndim, to.shape);
    }
    return plan_copy(assigner->plan, &to, &from, picks ? &indexing : NULL);
}

static tensord_status write_tree(struct assigner *assigner, struct node *target,
                                 struct picks *picks, struct node *source, int aligned);

// One picked row at a time, for when the picks run across the members of a lazy stack.
static tensord_status write_rows(struct assigner *assigner, struct node *target,
                                 const struct picks *picks, struct node *source, int aligned) {
    int ndim = picks->shape.ndim;
    if (!shape_numel(ndim, picks->shape.sizes)) { // the keys and shapes must agree all the same
        struct shape shape;
        AUTO_NODE struct node *none = NULL;
        TRY(picks_shape(picks, target, &shape));
        TRY(tree_emptied(target, target->ndim, &shape, &none));
        return write_tree(assigner, none, NULL, source, aligned);
    }
    for (int64_t at = 0; at < shape_numel(ndim, picks->shape.sizes); at++) {
        AUTO_NODE struct node *row = NULL;
        AUTO_NODE struct node *part = NULL;
        TRY(tree_select_flat(target, picks->dim, picks->span, picks->rows[at], &row));
        TRY(tree_select_flat(source, picks->dim, aligned ? ndim : 0, at, &part));
        TRY(write_tree(assigner, row, NULL, part, aligned ? aligned - ndim : 0));
    }
    return TENSORD_OK;
}

// Cuts both sides along the stack dimension of whichever is lazy.
static tensord_status write_members(struct assigner *assigner, struct node *target,
                                    struct picks *picks, struct node *source, int aligned) {
    if (is_leaf(source) && source->ndim)
        return FAIL(TENSORD_E_MISMATCH, "a lazy stack takes a TensorDict or a single number");
    int target_dim = is_lazy(target) ? target->stack_dim : source->stack_dim;
    int source_dim = target_dim;
    struct picks inner;
    if (picks) {
        int shift = picks->shape.ndim - picks->span;
        bool behind = target_dim >= picks->dim;
        if (behind && target_dim < picks->dim + (is_lazy(target) ? picks->span : picks->shape.ndim))
            return write_rows(assigner, target, picks, source, aligned);
        if (behind && is_lazy(target)) source_dim += shift;
        else if (behind) target_dim -= shift;
        inner = *picks;
        inner.dim -= !behind;
    }
    if (target_dim >= target->ndim || (!is_leaf(source) && source_dim >= aligned))
        return FAIL(TENSORD_E_MISMATCH, "cannot write batch size %s into batch size %s",
                    NODE_SHAPE(source), NODE_SHAPE(target));
    for (int64_t at = 0; at < target->shape[target_dim]; at++) {
        AUTO_NODE struct node *member = NULL;
        AUTO_NODE struct node *part = NULL;
        TRY(tree_select(target, target_dim, at, &member));
        TRY(tree_select_flat(source, source_dim, !is_leaf(source), at, &part));
        TRY(write_tree(assigner, member, picks ? &inner : NULL, part, aligned ? aligned - 1 : 0));
    }
    return TENSORD_OK;
}

// A lazy stack may lie along batch dimensions that only a nested entry has. Lines those up too.
static tensord_status align_nested(const struct node *target, const struct picks *picks,
                                   struct node **source, int *aligned) {
    struct shape shape;
    TRY(selected_shape(target, picks, &shape));
    if (!starts_with(*source, shape.ndim, shape.sizes))
        TRY(tree_set_batch_size(source, shape.ndim, shape.sizes));
    *aligned = shape.ndim;
    return TENSORD_OK;
}

static tensord_status write_entry(struct assigner *assigner, struct node *target,
                                  struct picks *picks, struct node *source, int aligned) {
    if (is_leaf(target) != is_leaf(source) || is_unbatched(target) != is_unbatched(source))
        return FAIL(TENSORD_E_MISMATCH, "the two sides hold different kinds of entry");
    if (is_unbatched(target)) return write_leaf(assigner, target, NULL, source, 0);
    return write_tree(assigner, target, picks, source, aligned);
}

static tensord_status write_tree(struct assigner *assigner, struct node *target,
                                 struct picks *picks, struct node *source, int aligned) {
    if (is_unbatched(target))
        return assigner->everything ? write_leaf(assigner, target, NULL, source, 0) : TENSORD_OK;
    if (is_leaf(target)) return write_leaf(assigner, target, picks, source, aligned);
    if (is_lazy(target) || is_lazy(source)) {
        AUTO_NODE struct node *fitted = node_ref(source);
        if (!is_leaf(source)) TRY(align_nested(target, picks, &fitted, &aligned));
        return write_members(assigner, target, picks, fitted, aligned);
    }
    if (is_leaf(source)) {
        for (int at = 0; at < target->count; at++)
            TRY_UNDER(branch_key(target, at),
                      write_tree(assigner, target->children[at], picks, source, 0));
        return TENSORD_OK;
    }
    for (int at = 0; at < source->count; at++) {
        const char *key[] = {branch_key(source, at), NULL};
        int found = keys_match(target->keys, source->keys, at);
        if (found < 0) return FAIL_NO_KEY(key);
        TRY_UNDER(*key, write_entry(assigner, target->children[found], picks, source->children[at],
                                    aligned));
    }
    return TENSORD_OK;
}

// Which leaves of a source are laid out as the selected rows are, whatever its batch size says.
struct survey {
    const struct shape *rows;
    bool has_rows;                          // one is, and has too many dimensions to be one row
    const struct node *misfit;              // the first that is not
    const char *key[TENSORD_MAX_DEPTH + 1]; // of that
};

// `shrink` is how many dimensions the picks take from the leaves of `target`.
static void survey_rows(struct survey *survey, struct node *target, int shrink,
                        const struct node *source, int depth) {
    if (is_unbatched(source)) return;
    if (source->kind != TENSORD_DICT) {
        bool has_target = target && is_leaf(target);
        if (starts_with(source, survey->rows->ndim, survey->rows->sizes) &&
            (!has_target || source->ndim == target->ndim - shrink)) {
            survey->has_rows |= has_target;
        } else if (!survey->misfit) {
            survey->misfit = source;
            survey->key[depth] = NULL;
        }
        return;
    }
    while (target && is_lazy(target) && target->count) {
        target = target->children[0];
        shrink--;
    }
    for (int at = 0; at < source->count; at++) {
        const char *name = branch_key(source, at);
        if (!survey->misfit) survey->key[depth] = name;
        struct node *entry = target && !is_leaf(target) ? dict_find(target, name) : NULL;
        survey_rows(survey, entry, shrink, source->children[at], depth + 1);
    }
}

// Gives `*source` the batch size of the selection, and returns in `aligned` how long that is.
static tensord_status conform(const struct selection *selection, struct node **source,
                              int *aligned) {
    *aligned = 0;
    if (is_leaf(*source)) return TENSORD_OK;
    struct shape rows;
    TRY(selected_shape(selection->view, selection->picks.rows ? &selection->picks : NULL, &rows));
    *aligned = rows.ndim;
    struct node *given = *source;
    if (starts_with(given, rows.ndim, rows.sizes)) return TENSORD_OK;
    if (given->ndim < rows.ndim && shape_equal(given->ndim, given->shape, rows.sizes)) {
        struct survey survey = {&rows};
        survey_rows(&survey, selection->view, selection->view->ndim - rows.ndim, given, 0);
        if (!survey.misfit) return tree_set_batch_size(source, rows.ndim, rows.sizes);
        // Taken as one row it would fail too, but at a key that is right.
        if (survey.has_rows && !given->ndim && rows.sizes[0] > 1)
            return FAIL(TENSORD_E_MISMATCH,
                        "key %s: shape %s is not that of %s rows, as other keys' shapes are",
                        KEY_TEXT(survey.key), NODE_SHAPE(survey.misfit),
                        SHAPE(rows.ndim, rows.sizes));
    }

    while ((*source)->ndim > rows.ndim && (*source)->shape[0] == 1)
        TRY(tree_narrow(source, &(struct view){.kind = VIEW_SELECT}));
    struct shape both = rows;
    if (!shape_broadcast(&both, (*source)->ndim, (*source)->shape) || both.ndim != rows.ndim ||
        !shape_equal(rows.ndim, both.sizes, rows.sizes))
        return FAIL(TENSORD_E_MISMATCH, "batch size %s does not broadcast to the indexed size %s",
                    NODE_SHAPE(*source), SHAPE(rows.ndim, rows.sizes));
    struct node *expanded = NULL;
    TRY(tree_expand(*source, (*source)->ndim, &rows, &expanded));
    node_replace(source, expanded);
    return TENSORD_OK;
}

static int by_start(const void *a, const void *b) {
    uintptr_t first = (uintptr_t)((const struct extent *)a)->start;
    uintptr_t second = (uintptr_t)((const struct extent *)b)->start;
    return (first > second) - (first < second);
}

// Jobs that may write the same bytes must run in order. Reading written bytes is an overlap.
static tensord_status find_hazards(const struct assigner *assigner, bool *overlaps) {
    struct plan *plan = assigner->plan;
    size_t count = assigner->extent_count;
    struct extent *extents = arena_take(&plan->arena, count, sizeof *extents);
    if (!extents) return FAIL_NOMEM();
    struct extent *next = extents;
    for (const struct extent *noted = assigner->extents; noted; noted = noted->next)
        *next++ = *noted;
    qsort(extents, count, sizeof *extents, by_start);
    uintptr_t reach[2] = {0}; // of the reads so far, and of the writes
    for (const struct extent *extent = extents; extent < next; extent++) {
        uintptr_t start = (uintptr_t)extent->start;
        uintptr_t end = (uintptr_t)extent->end;
        if (start < reach[!extent->written]) *overlaps = true;
        if (extent->written && start < reach[true]) plan->serial = true;
        if (end > reach[extent->written]) reach[extent->written] = end;
    }
    return TENSORD_OK;
}

static tensord_status assign_leaf(struct node *target, const struct index *index,
                                  struct node *source, struct plan *plan, bool *overlaps) {
    if (index->count || !is_leaf(source))
        return FAIL(TENSORD_E_TYPE, "a leaf is assigned to as a whole, and only from a leaf");
    struct assigner assigner = {plan};
    TRY(write_leaf(&assigner, target, NULL, source, 0));
    TRY(check_numbers(target, source, true));
    return find_hazards(&assigner, overlaps);
}

tensord_status assign_plan(struct node *target, const struct index *index, struct node *source,
                           struct plan *plan, bool *overlaps) {
    *overlaps = false;
    if (is_leaf(target)) return assign_leaf(target, index, source, plan, overlaps);
    AUTO_SELECTION struct selection selection;
    TRY(index_resolve(target, index, false, plan, &selection));
    AUTO_NODE struct node *value = node_ref(source);
    int aligned = 0;
    TRY(conform(&selection, &value, &aligned));
    struct picks *picks = selection.picks.rows ? &selection.picks : NULL;
    struct assigner assigner = {plan, .everything = !index->count};
    TRY(write_tree(&assigner, selection.view, picks, value, aligned));
    TRY(check_numbers(selection.view, source, assigner.everything));
    return find_hazards(&assigner, overlaps);
}

// Some members of a lazy stack may have the key already, and keep theirs.
static tensord_status add_entry(struct node **target, tensord_key key, struct node *entry) {
    if (!is_lazy(*target)) return tree_set(target, key, entry);
    AUTO_NODE struct node *addition = NULL;
    TRY(dict_new((*target)->ndim, (*target)->shape, NULL, &addition));
    TRY(tree_set(&addition, key, entry));
    return tree_merge(target, addition, false);
}

static tensord_status add_missing(struct node **target, int ndim, struct node *source, int aligned);

// Members that pair up each get their own keys. Otherwise every member's keys go everywhere.
static tensord_status add_from_members(struct node **target, int ndim, struct node *source,
                                       int aligned) {
    int dim = source->stack_dim;
    bool pairs = is_lazy(*target) && dim >= aligned && (*target)->count == source->count &&
                 (*target)->stack_dim == dim - aligned + ndim;
    AUTO_NODE struct node *grown = NULL;
    if (pairs) TRY(branch_like(*target, &grown));
    struct shape batch = shape_from(source->ndim, source->shape);
    for (int at = 0; at < source->count; at++) {
        AUTO_NODE struct node *member = node_ref((pairs ? *target : source)->children[at]);
        if (pairs) {
            TRY(add_missing(&member, ndim, source->children[at], aligned));
            TRY(branch_add(grown, node_take(&member)));
            continue;
        }
        AUTO_NODE struct node *spread = NULL;
        TRY(tree_narrow(&member,
                        &(struct view){VIEW_RESHAPE, dim, .count = 1, .values = &(int64_t){1}}));
        TRY(tree_expand(member, batch.ndim, &batch, &spread));
        TRY(add_missing(target, ndim, spread, aligned));
    }
    if (pairs) node_replace(target, node_take(&grown));
    return TENSORD_OK;
}

// A branch without entries to stand for `model`, lazy if the index leaves its members apart.
static tensord_status blank_branch(const struct node *model, int aligned, const struct shape *shape,
                                   struct node **result) {
    if (!is_lazy(model) || !model->count || model->stack_dim < aligned)
        return dict_new(shape->ndim, shape->sizes, NULL, result);
    int dim = model->stack_dim + shape->ndim - model->ndim;
    struct shape inner;
    TRY(shape_splice(shape->ndim, shape->sizes, dim, 1, &(struct shape){0}, &inner));
    AUTO_NODE struct node *lazy = NULL;
    TRY(lazy_new(shape->ndim, shape->sizes, dim, &lazy));
    for (int at = 0; at < model->count; at++) {
        struct node *member = NULL;
        TRY(blank_branch(model->children[at], aligned, &inner, &member));
        TRY(branch_add(lazy, member));
    }
    *result = node_take(&lazy);
    return TENSORD_OK;
}

// `source` leads with `aligned` dimensions that stand for the first `ndim` of `*target`.
static tensord_status add_missing(struct node **target, int ndim, struct node *source,
                                  int aligned) {
    if (is_lazy(source)) return add_from_members(target, ndim, source, aligned);
    for (int at = 0; at < source->count; at++) {
        const char *key[] = {branch_key(source, at), NULL};
        struct node *value = source->children[at];
        const struct node *present = tree_peek(*target, key);
        if (present && (is_leaf(present) || is_leaf(value))) continue;

        struct shape batch = shape_from(is_unbatched(value) ? 0 : ndim, (*target)->shape);
        struct shape shape;
        TRY_UNDER(*key, shape_splice(value->ndim, value->shape, 0,
                                     is_unbatched(value) ? 0 : aligned, &batch, &shape));
        AUTO_NODE struct node *entry = NULL;
        if (is_leaf(value)) {

            TRY(leaf_zeros(value->dtype, value->device, &shape, &entry));
            entry->flags = value->flags & TENSORD_UNBATCHED;
        } else {
            TRY(present ? tree_get(*target, key, &entry)
                        : blank_branch(value, aligned, &shape, &entry));
            TRY_UNDER(*key, add_missing(&entry, ndim, value, aligned));
        }
        TRY(add_entry(target, key, entry));
    }
    return TENSORD_OK;
}

tensord_status assign_add_missing(struct node **target, const struct index *index,
                                  struct node *source, struct plan *plan) {
    AUTO_SELECTION struct selection selection;
    TRY(index_resolve(*target, index, false, plan, &selection));
    AUTO_NODE struct node *value = node_ref(source);
    int aligned = 0;
    TRY(conform(&selection, &value, &aligned));
    if (is_leaf(value)) return TENSORD_OK;
    if (selection.view == *target && !selection.picks.rows) return add_missing(target, 0, value, 0);
    return add_missing(target, (*target)->ndim, value, aligned);
}
