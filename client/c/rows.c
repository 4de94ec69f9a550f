#include "client/c/rows.h"

#include "client/c/derive.h"
#include "client/c/intake.h"
#include "client/c/local.h"
#include "shm/convert.h"
#include "tensor/assign.h"

static tensord_status check_values(tensord_store *store, tensord_dtype dtype,
                                   const tensord_array *given) {
    enum dtype_family to = dtypes[dtype].family;
    enum dtype_family from = dtypes[given->dtype].family;
    if (from == FAMILY_COMPLEX && to != FAMILY_COMPLEX)
        return FAIL(TENSORD_E_MISMATCH, "complex numbers do not fit %s", dtypes[dtype].name);
    if (to >= FAMILY_FLOAT || from == FAMILY_BOOL) return TENSORD_OK;
    int64_t count = shape_numel(given->ndim, given->shape);
    AUTO_FREE char *copy = NULL;
    if (!array_is_plain(given)) {
        if (!(copy = malloc((size_t)(count * dtype_size(given->dtype)) + 1))) return FAIL_NOMEM();
        TRY(local_read(store, given, given->dtype, copy));
    }
    long double misfit = 0;
    if (convert_fits(dtype, given->dtype, copy ? copy : given->data, count, &misfit))
        return TENSORD_OK;
    return FAIL(TENSORD_E_MISMATCH,
                "%.17Lg does not fit %s, which the first row made this entry; give that row the "
                "dtype that all need",
                misfit, dtypes[dtype].name);
}

tensord_status rows_check_array(const struct row_check *check, const struct node *model,
                                const tensord_array *given) {
    int ndim = model->ndim - 1;
    if ((unsigned)given->dtype >= TENSORD_DTYPE_COUNT)
        return FAIL(TENSORD_E_TYPE, "unsupported dtype %d", (int)given->dtype);
    if (given->ndim != check->ndim + ndim ||
        !shape_equal(check->ndim, given->shape, check->sizes) ||
        (ndim && !shape_equal(ndim, given->shape + check->ndim, model->shape + 1))) {
        struct shape lead = shape_from(check->ndim, check->sizes);
        struct shape wanted;
        TRY(check_ndim(given->ndim));
        TRY(shape_splice(model->ndim, model->shape, 0, 1, &lead, &wanted));
        return FAIL(TENSORD_E_MISMATCH, "shape %s where %s is expected",
                    SHAPE(given->ndim, given->shape), SHAPE(wanted.ndim, wanted.sizes));
    }
    if (!given->data && shape_numel(given->ndim, given->shape))
        return FAIL(TENSORD_E_VALUE, "an array's data is NULL");
    return given->dtype == model->dtype ? TENSORD_OK
                                        : check_values(check->store, model->dtype, given);
}

static tensord_status check_kind(const struct node *node) {
    if (!is_lazy(node) && !is_unbatched(node)) return TENSORD_OK;
    return FAIL(TENSORD_E_TYPE, "a row cannot have lazy stacks or unbatched entries");
}

tensord_status rows_check_plain(const struct node *tree) {
    TRY(check_kind(tree));
    for (int at = 0; !is_leaf(tree) && at < tree->count; at++)
        TRY_UNDER(branch_key(tree, at), rows_check_plain(tree->children[at]));
    return TENSORD_OK;
}

tensord_status rows_name_leaf(tensord_status status, const struct node *model, int position) {
    for (int at = 0; !is_leaf(model); position -= node_weight(model->children[at++]).leaves)
        if (position < node_weight(model->children[at]).leaves)
            TRY_UNDER(branch_key(model, at), rows_name_leaf(status, model->children[at], position));
    return status;
}

static bool has_lazy(const struct node *tree) {
    for (int at = 0; !is_leaf(tree) && at < tree->count; at++)
        if (has_lazy(tree->children[at])) return true;
    return is_lazy(tree);
}

tensord_status rows_moment(tensord_store *store, tensord_value *rows, struct moment *moment) {
    TRY(value_moment_branch(rows, moment));
    if (!has_lazy(moment->node)) return TENSORD_OK;
    if (!rows->store) TRY(intake_tree(store, INTAKE_SHARE, &moment->node));
    return derive_node(rows->store ? rows->store : store, &moment->node,
                       &(struct step){.kind = STEP_DENSIFY});
}

static tensord_status read_array(tensord_store *store, const tensord_array *array,
                                 tensord_dtype dtype, int64_t room, char **values) {
    if (!(*values = malloc((size_t)(room * dtype_size(dtype)) + 1))) return FAIL_NOMEM();
    int64_t count = shape_numel(array->ndim, array->shape);
    if (!array_is_plain(array) || !array->data) return local_read(store, array, dtype, *values);
    if (array->dtype == dtype) memcpy(*values, array->data, (size_t)(count * dtype_size(dtype)));
    else
        convert(dtype, *values, dtype_size(dtype), array->dtype, array->data,
                dtype_size(array->dtype), count);
    return TENSORD_OK;
}

tensord_status rows_read_ids(tensord_store *store, const tensord_array *ids, int64_t **values) {
    TRY(shape_check(ids->ndim, ids->shape));
    int64_t count = shape_numel(ids->ndim, ids->shape);
    if (count && (ids->dtype < TENSORD_UINT8 || ids->dtype > TENSORD_INT64))
        return FAIL(TENSORD_E_TYPE, "ids must be integers, not %s", tensord_dtype_name(ids->dtype));
    return read_array(store, ids, TENSORD_INT64, count, (char **)values);
}

tensord_status rows_read_each(tensord_store *store, const char *what, const tensord_array *array,
                              const struct shape *shape, tensord_dtype dtype, void *values) {
    TRY(shape_check(array->ndim, array->shape));
    if (array->dtype >= TENSORD_COMPLEX64) return FAIL(TENSORD_E_TYPE, "%s must be real", what);
    int ndim = array->ndim;
    while (ndim && array->shape[ndim - 1] == 1) ndim--;
    if (ndim > shape->ndim || !shape_equal(ndim, array->shape, shape->sizes))
        return FAIL(TENSORD_E_MISMATCH, "%s of shape %s for rows of shape %s", what,
                    SHAPE(array->ndim, array->shape), SHAPE(shape->ndim, shape->sizes));
    int64_t given = shape_numel(ndim, array->shape);
    int64_t each = shape_numel(shape->ndim - ndim, shape->sizes + ndim);
    TRY(read_array(store, array, dtype, given * (each ? each : 1), values));
    char *bytes = *(char **)values;
    size_t size = (size_t)dtype_size(dtype);
    for (int64_t at = given * each - 1; each > 1 && at > 0; at--)
        memcpy(bytes + (size_t)at * size, bytes + (size_t)(at / each) * size, size);
    return TENSORD_OK;
}

tensord_status rows_check(const struct row_check *check, struct node *model, struct node *given) {
    TRY(check_kind(model));
    TRY(check_kind(given));
    if (is_leaf(model) != is_leaf(given))
        return FAIL(TENSORD_E_MISMATCH, "one row has an array here, and another has keys");
    if (is_leaf(model)) {
        tensord_array array = array_of(given);
        TRY(rows_check_array(check, model, &array));
        return check->visit ? check->visit(given, check->context) : TENSORD_OK;
    }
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
    AUTO_MOMENT struct moment target = {0};
    AUTO_MOMENT struct moment source = {0};
    if (!value->store)
        return FAIL(TENSORD_E_VALUE, "only data that is in a store can be written to");
    TRY(value_check_writable(value));
    TRY(value_moment_branch(value, &target));
    TRY(value_moment_branch(row, &source));
    if (!target.node->ndim) return FAIL(TENSORD_E_INDEX, "there is no dimension to have rows");
    TRY(rows_check(&(struct row_check){value->store}, target.node, source.node));
    AUTO_PLAN struct plan plan = local_plan(value->store);
    struct index_item item = {TENSORD_INDEX_INTEGER, .start = at};
    bool overlaps = false;
    TRY(assign_plan(target.node, &(struct index){1, &item}, source.node, &plan, &overlaps));
    if (overlaps) return tensord_assign(value, &TENSORD_AT(at), 1, row);
    TRY(local_place(value->store, &plan, true));
    return local_run(value->store, &plan, true);
}
