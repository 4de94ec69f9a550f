#include "client/c/rows.h"

#include "client/c/derive.h"
#include "client/c/local.h"
#include "shm/convert.h"
#include "tensor/assign.h"

static tensord_status check_values(const struct row_check *check, tensord_dtype dtype,
                                   struct node *given) {
    enum dtype_family to = dtypes[dtype].family;
    enum dtype_family from = dtypes[given->dtype].family;
    if (from == FAMILY_COMPLEX && to != FAMILY_COMPLEX)
        return FAIL(TENSORD_E_MISMATCH, "complex numbers do not fit %s", dtypes[dtype].name);
    if (given->dtype == dtype || to >= FAMILY_FLOAT || from == FAMILY_BOOL) return TENSORD_OK;
    AUTO_FREE char *copy = NULL;
    if (leaf_memory(given) || !leaf_is_contiguous(given)) {
        if (!(copy = malloc((size_t)leaf_bytes(given) + 1))) return FAIL_NOMEM();
        tensord_array array = array_of(given);
        TRY(local_read(check->store, &array, given->dtype, copy));
    }
    long double misfit = 0;
    if (convert_fits(dtype, given->dtype, copy ? copy : given->data, node_numel(given), &misfit))
        return TENSORD_OK;
    return FAIL(TENSORD_E_MISMATCH,
                "%.17Lg does not fit %s, which the first row made this entry; give that row the "
                "dtype that all need",
                misfit, dtypes[dtype].name);
}

static tensord_status check_leaf(const struct row_check *check, struct node *model,
                                 struct node *given) {
    int ndim = model->ndim - check->model_dims;
    const int64_t *row = model->shape + check->model_dims;
    if (given->ndim != check->ndim + ndim || !starts_with(given, check->ndim, check->sizes) ||
        !shape_equal(ndim, given->shape + check->ndim, row)) {
        struct shape lead = shape_from(check->ndim, check->sizes);
        struct shape wanted;
        TRY(shape_splice(ndim, row, 0, 0, &lead, &wanted));
        return FAIL(TENSORD_E_MISMATCH, "shape %s where %s is expected", NODE_SHAPE(given),
                    SHAPE(wanted.ndim, wanted.sizes));
    }
    TRY(check_values(check, model->dtype, given));
    return check->pair ? check->pair(model, given, check->context) : TENSORD_OK;
}

tensord_status rows_check(const struct row_check *check, struct node *model, struct node *given) {
    if (is_lazy(model) || is_lazy(given) || is_unbatched(model) || is_unbatched(given))
        return FAIL(TENSORD_E_TYPE, "a row cannot have lazy stacks or unbatched entries");
    if (is_leaf(model) != is_leaf(given))
        return FAIL(TENSORD_E_MISMATCH, "one row has an array here, and another has keys");
    if (is_leaf(model)) return check_leaf(check, model, given);
    for (int at = 0; at < model->count; at++) {
        int found = keys_match(given->keys, model->keys, at);
        if (found < 0)
            return FAIL(TENSORD_E_KEY, "the row lacks key %s", QUOTED(branch_key(model, at)));
        TRY_UNDER(branch_key(model, at),
                  rows_check(check, model->children[at], given->children[found]));
    }
    for (int at = 0; at < given->count && given->count > model->count; at++)
        if (keys_match(model->keys, given->keys, at) < 0)
            return FAIL(TENSORD_E_KEY, "the row has key %s, which the others have not",
                        QUOTED(branch_key(given, at)));
    return TENSORD_OK;
}

tensord_status tensord_write_row(tensord_value *value, int64_t at, tensord_value *row) {
    AUTO_SNAPSHOT struct snapshot target = {0};
    AUTO_SNAPSHOT struct snapshot source = {0};
    if (!value->store)
        return FAIL(TENSORD_E_VALUE, "only data that is in a store can be written to");
    TRY(value_check_writable(value));
    TRY(value_snapshot_branch(value, &target));
    TRY(value_snapshot_branch(row, &source));
    if (!target.node->ndim) return FAIL(TENSORD_E_INDEX, "there is no dimension to have rows");
    TRY(rows_check(&(struct row_check){value->store, 1}, target.node, source.node));
    AUTO_PLAN struct plan plan = local_plan(value->store);
    struct index_item item = {TENSORD_INDEX_INTEGER, .start = at};
    bool overlaps = false;
    TRY(assign_plan(target.node, &(struct index){1, &item}, source.node, &plan, &overlaps));
    if (overlaps) return tensord_assign(value, &TENSORD_AT(at), 1, row);
    TRY(local_place(value->store, &plan, true));
    return local_run(value->store, &plan, true);
}
