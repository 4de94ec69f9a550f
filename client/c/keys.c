// Changing and regrouping a value's keys.
#include "client/c/derive.h"
#include "client/c/intake.h"

struct change {
    tensord_key key, other_key;
    struct node *node;
    bool overwrites;
};

// What is set into a TensorDict that is wholly on one GPU moves there.
static int device_of_new(tensord_value *value) {
    values_lock();
    while (!node_devices(value->node) && value->parent) value = value->parent;
    int device = sole_device(node_devices(value->node));
    values_unlock();
    return device == TENSORD_CPU ? TENSORD_ANY_DEVICE : device;
}

static tensord_status set(struct node **tree, const void *context) {
    const struct change *change = context;
    const struct node *old = tree_peek(*tree, change->key);
    if (old && !change->overwrites) return TENSORD_OK;
    // A clone or a selection of the old entry has its identity, but its handles must not follow.
    AUTO_NODE struct node *entry = node_ref(change->node);
    if (old && old != entry && !is_leaf(old) && !is_leaf(entry)) TRY(branch_renew(&entry));
    return tree_set(tree, change->key, entry);
}

tensord_status tensord_set(tensord_value *value, tensord_key key, tensord_value *entry,
                           tensord_set_mode mode) {
    AUTO_MOMENT struct moment taken = {0};
    TRY(value_check_writable(value));
    TRY(intake_value_to(value->store, INTAKE_OWN, device_of_new(value), entry, &taken));
    return value_edit_key(value, key, set,
                          &(struct change){key, NULL, taken.node, mode == TENSORD_SET_REPLACE});
}

tensord_status tensord_set_array(tensord_value *value, tensord_key key,
                                 const tensord_array *array) {
    AUTO_NODE struct node *leaf = NULL;
    TRY(value_check_writable(value));
    TRY(leaf_of(array, &leaf));
    if (value->store) TRY(intake_tree_to(value->store, INTAKE_OWN, device_of_new(value), &leaf));
    return value_edit_key(value, key, set, &(struct change){key, NULL, leaf, true});
}

static tensord_status merge(struct node **tree, const void *context) {
    const struct change *change = context;
    return tree_merge(tree, change->node, change->overwrites);
}

tensord_status tensord_update(tensord_value *value, tensord_value *other, tensord_set_mode mode) {
    AUTO_MOMENT struct moment taken = {0};
    TRY(value_check_writable(value));
    TRY(intake_value_to(value->store, INTAKE_OWN, device_of_new(value), other, &taken));
    TRY(check_branch(taken.node));
    struct change change = {.node = taken.node, .overwrites = mode == TENSORD_SET_REPLACE};
    tensord_status status = value_edit(value, merge, &change);
    if (status != STATUS_DEFER) return status;
    TRY(derive_node(value->store, &taken.node, &(struct step){.kind = STEP_DENSIFY}));
    change.node = taken.node;
    return value_edit(value, merge, &change);
}

static tensord_status replace(struct node **tree, const void *context) {
    struct node *other = node_ref((struct node *)context);
    if (other->kind != (*tree)->kind) {
        node_unref(other);
        return FAIL(TENSORD_E_TYPE, "a value can be replaced only by one of its kind");
    }
    tensord_status status = branch_unshare(&other);
    if (!status) other->identity = (*tree)->identity;
    if (status) node_unref(other);
    else node_replace(tree, other);
    return status;
}

tensord_status tensord_replace(tensord_value *value, tensord_value *other) {
    AUTO_MOMENT struct moment taken = {0};
    TRY(intake_value(value->store, INTAKE_SHARE, other, &taken));
    return value_edit(value, replace, taken.node);
}

static tensord_status remove_key(struct node **tree, const void *key) {
    return tree_delete(tree, key);
}

tensord_status tensord_remove(tensord_value *value, tensord_key key) {
    return value_edit_key(value, key, remove_key, key);
}

static tensord_status rename_key(struct node **tree, const void *context) {
    const struct change *change = context;
    if (!change->overwrites && tree_peek(*tree, change->other_key))
        return FAIL(TENSORD_E_KEY, "key %s is there already", KEY_TEXT(change->other_key));
    return tree_rename(tree, change->key, change->other_key);
}

tensord_status tensord_rename(tensord_value *value, tensord_key from, tensord_key to, bool safe) {
    return value_edit(value, rename_key, &(struct change){from, to, NULL, !safe});
}

static tensord_status set_batch_size(struct node **tree, const void *context) {
    const struct shape *shape = context;
    return tree_set_batch_size(tree, shape->ndim, shape->sizes);
}

tensord_status tensord_set_batch_size(tensord_value *value, int ndim, const int64_t *batch_size) {
    TRY(shape_check(ndim, batch_size));
    struct shape shape = shape_from(ndim, batch_size);
    return value_edit(value, set_batch_size, &shape);
}

static tensord_status auto_batch_size(struct node **tree, const void *max_dims) {
    return tree_auto_batch_size(tree, *(const int *)max_dims);
}

tensord_status tensord_auto_batch_size(tensord_value *value, int max_dims) {
    if (max_dims < 0) return FAIL(TENSORD_E_VALUE, "the number of batch dimensions is negative");
    return value_edit(value, auto_batch_size, &max_dims);
}

tensord_status tensord_select(tensord_value *value, const tensord_key *keys, size_t count,
                              bool strict, tensord_value **result) {
    AUTO_MOMENT struct moment tree = {0};
    TRY(value_moment_branch(value, &tree));
    TRY(tree_keep(&tree.node, keys, count, strict));
    return value_new(value->store, node_take(&tree.node), result);
}

tensord_status tensord_exclude(tensord_value *value, const tensord_key *keys, size_t count,
                               tensord_value **result) {
    AUTO_MOMENT struct moment tree = {0};
    TRY(value_moment_branch(value, &tree));
    TRY(tree_exclude(&tree.node, keys, count));
    return value_new(value->store, node_take(&tree.node), result);
}

tensord_status tensord_flatten_keys(tensord_value *value, const char *separator,
                                    tensord_value **result) {
    AUTO_MOMENT struct moment tree = {0};
    TRY(value_moment_branch(value, &tree));
    tensord_status status = tree_flatten_keys(&tree.node, separator);
    if (status == STATUS_DEFER) {
        TRY(derive_node(value->store, &tree.node, &(struct step){.kind = STEP_DENSIFY}));
        status = tree_flatten_keys(&tree.node, separator);
    }
    return status ? status : value_new(value->store, node_take(&tree.node), result);
}

tensord_status tensord_unflatten_keys(tensord_value *value, const char *separator,
                                      tensord_value **result) {
    AUTO_MOMENT struct moment tree = {0};
    TRY(value_moment_branch(value, &tree));
    TRY(tree_unflatten_keys(&tree.node, separator));
    return value_new(value->store, node_take(&tree.node), result);
}
