// Putting data in, and the store's names.
#include "client/c/blocks.h"
#include "client/c/derive.h"
#include "client/c/intake.h"
#include "tensor/view.h"

tensord_status tensord_copy_to(tensord_store *store, tensord_value *data, int device,
                               tensord_value **copy) {
    AUTO_MOMENT struct moment tree = {0};
    if (data->store == store && device == TENSORD_ANY_DEVICE) return derive_copy(data, copy);
    TRY(intake_value_to(store, INTAKE_COPY, device, data, &tree));
    return value_new(store, node_take(&tree.node), copy);
}

tensord_status tensord_copy_in(tensord_store *store, tensord_value *data, tensord_value **copy) {
    return tensord_copy_to(store, data, TENSORD_ANY_DEVICE, copy);
}

static tensord_status zeros_like(struct node *leaf, void *context, struct node **zeros) {
    (void)context;
    struct shape shape = shape_from(leaf->ndim, leaf->shape);
    TRY(leaf_zeros(leaf->dtype, leaf->device, &shape, zeros));
    (*zeros)->flags = leaf->flags & TENSORD_UNBATCHED;
    return TENSORD_OK;
}

static tensord_status mark_refillable(struct node *leaf, void *context) {
    (void)context;
    leaf->is_refillable = true;
    return TENSORD_OK;
}

tensord_status tensord_zeros(tensord_store *store, tensord_value *like, int ndim,
                             const int64_t *batch_size, int device, tensord_value **zeros) {
    AUTO_MOMENT struct moment row = {0};
    AUTO_NODE struct node *zero_row = NULL;
    AUTO_NODE struct node *rows = NULL;
    TRY(shape_check(ndim, batch_size));
    TRY(value_moment_branch(like, &row));
    TRY(tree_map(row.node, zeros_like, NULL, &zero_row));
    struct shape shape = shape_from(ndim, batch_size);
    TRY(tree_expand(zero_row, 0, &shape, &rows));
    TRY(intake_tree_to(store, INTAKE_COPY, device, &rows));
    tree_visit(rows, mark_refillable, NULL);
    return value_new(store, node_take(&rows), zeros);
}

static tensord_status call_about(tensord_store *store, enum op op, const char *name, size_t more,
                                 struct call **call) {
    TRY(name_check(name, strlen(name)));
    TRY(call_new(store, op, 1 + more, call));
    write_string(&(*call)->writer, name);
    return TENSORD_OK;
}

tensord_status tensord_name(tensord_store *store, const char *name, const char *tag,
                            tensord_value *data, tensord_value **stored) {
    AUTO_MOMENT struct moment tree = {0};
    AUTO_CALL struct call *call = NULL;
    AUTO_VALUE tensord_value *made = NULL;
    TRY(call_about(store, OP_PUT, name, 3, &call));
    TRY(intake_value(store, INTAKE_OWN, data, &tree));
    TRY(blocks_publish(store, tree.node));
    write_string(&call->writer, tag ? tag : "");
    write_source(call, &tree);
    write_bool(&call->writer, true); // the reply need not repeat it
    if (stored) TRY(value_prepare(call, tree.node, &made));
    TRY(call_run(&call));
    return stored ? value_attach(call, made, stored) : TENSORD_OK;
}

tensord_status tensord_put(tensord_store *store, const char *name, tensord_value *data,
                           tensord_value **stored) {
    AUTO_VALUE tensord_value *copy = NULL;
    TRY(name_check(name, strlen(name)));
    TRY(tensord_copy_in(store, data, &copy));
    return tensord_name(store, name, NULL, copy, stored);
}

static tensord_status await_name(struct call **call, const char *name) {
    tensord_status status = call_run(call);
    if (status == TENSORD_E_TIMEOUT && *call) error_set("timed out waiting for %s", QUOTED(name));
    return status;
}

tensord_status tensord_get(tensord_store *store, const char *name,
                           const tensord_get_options *options, tensord_value **value) {
    static const tensord_get_options defaults;
    if (!options) options = &defaults;
    AUTO_CALL struct call *call = NULL;
    TRY(call_about(store, OP_GET, name, 3, &call));
    write_bool(&call->writer, options->readonly);
    write_uint(&call->writer, options->newer_than);
    write_bool(&call->writer, options->wait);
    TRY(await_name(&call, name));
    if (skip_nil(&call->value))
        return FAIL(TENSORD_E_KEY, "the store has no %s%s", options->newer_than ? "newer " : "",
                    QUOTED(name));
    return value_from_record(call, options->readonly, NULL, value);
}

tensord_status tensord_get_or_create(tensord_store *store, const char *name, const char *tag,
                                     tensord_load_function *load, void *context,
                                     tensord_value **value) {
    AUTO_CALL struct call *call = NULL;
    TRY(call_about(store, OP_CLAIM, name, 1, &call));
    write_string(&call->writer, tag ? tag : "");
    TRY(await_name(&call, name));
    if (next_is(&call->value, MSGPACK_OBJECT_ARRAY))
        return value_from_record(call, false, NULL, value);
    // The claim is a hold that the call has been granted, so it ends with this function.
    AUTO_VALUE tensord_value *data = NULL;
    tensord_status status = load(context, &data);
    if (status) return status;
    return tensord_name(store, name, tag, data, value);
}

tensord_status tensord_delete(tensord_store *store, const char *name) {
    AUTO_CALL struct call *call = NULL;
    TRY(call_about(store, OP_DELETE, name, 0, &call));
    return call_run(&call);
}

tensord_status tensord_contains(tensord_store *store, const char *name, bool *found) {
    AUTO_CALL struct call *call = NULL;
    TRY(call_about(store, OP_CONTAINS, name, 0, &call));
    TRY(call_run(&call));
    *found = read_bool(&call->value);
    return TENSORD_OK;
}

tensord_status tensord_names(tensord_store *store, char ***names) {
    AUTO_CALL struct call *call = NULL;
    TRY(call_new(store, OP_NAMES, 0, &call));
    TRY(call_run(&call));
    struct reader list = read_list(&call->value);
    size_t table = (list.left + 1) * sizeof **names;
    size_t bytes = table;
    for (struct reader sizing = list; sizing.left;) bytes += read_string(&sizing).length + 1;
    char **next = *names = malloc(bytes);
    if (!next) return FAIL_NOMEM();
    for (char *text = (char *)next + table; list.left; *text++ = '\0') {
        struct slice name = read_string(&list);
        *next++ = text;
        text = mempcpy(text, name.bytes, name.length);
    }
    *next = NULL;
    return TENSORD_OK;
}
