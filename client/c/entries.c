// Reading a value's entries.
#include "client/c/derive.h"

static const char *const itself[] = {NULL};

const char *tensord_dtype_name(tensord_dtype dtype) {
    return (unsigned)dtype < TENSORD_DTYPE_COUNT ? dtypes[dtype].name : NULL;
}

int tensord_dtype_size(tensord_dtype dtype) {
    return (unsigned)dtype < TENSORD_DTYPE_COUNT ? dtypes[dtype].size : 0;
}

tensord_kind tensord_kind_of(const tensord_value *value) { return value->kind; }

tensord_status tensord_describe(tensord_value *value, tensord_key key, tensord_info *info) {
    AUTO_MOMENT struct moment tree = {0};
    TRY(value_moment(value, &tree));
    return tree_describe(tree.node, key ? key : itself, info);
}

tensord_status tensord_has(tensord_value *value, tensord_key key, bool *found) {
    AUTO_MOMENT struct moment tree = {0};
    TRY(value_moment(value, &tree));
    *found = tree_peek(tree.node, key);
    return TENSORD_OK;
}

// A leaf that is spread over a lazy stack is stacked by the daemon.
static tensord_status fetch(tensord_value *value, tensord_key key, uint64_t *stamp,
                            struct node **entry) {
    AUTO_MOMENT struct moment tree = {0};
    TRY(value_moment(value, &tree));
    *stamp = tree.stamp;
    tensord_status status = tree_get(tree.node, key, entry);
    if (status != STATUS_DEFER) return status;
    TRY(tree_keep(&tree.node, &key, 1, true));
    TRY(derive_node(value->store, &tree.node, &(struct step){.kind = STEP_DENSIFY}));
    return tree_get(tree.node, key, entry);
}

tensord_status tensord_entry(tensord_value *value, tensord_key key, tensord_value **entry) {
    if (!key || !*key) {
        *entry = value_ref(value);
        return TENSORD_OK;
    }
    struct node *node = NULL;
    uint64_t stamp = 0;
    TRY(fetch(value, key, &stamp, &node));
    return is_leaf(node) ? value_new(value->store, node, entry)
                         : value_new_nested(value, stamp, key, 0, node, entry);
}

tensord_status tensord_leaf(tensord_value *value, tensord_key key, tensord_array *array) {
    if (!key) key = itself;
    AUTO_NODE struct node *node = NULL;
    uint64_t stamp = 0;
    TRY(fetch(value, key, &stamp, &node));
    if (!is_leaf(node))
        return FAIL(TENSORD_E_TYPE, "key %s holds a TensorDict, not a leaf", KEY_TEXT(key));
    *array = array_of(node_take(&node));
    return TENSORD_OK;
}

tensord_array tensord_array_share(const tensord_array *array) {
    if (array->owner) node_ref(array->owner);
    return *array;
}

void tensord_array_release(tensord_array *array) {
    if (array->owner) node_unref(array->owner);
    *array = (tensord_array){0};
}

tensord_status tensord_entries_open(tensord_value *value, tensord_entries *entries) {
    AUTO_MOMENT struct moment tree = {0};
    struct keys *keys = NULL;
    TRY(value_moment_branch(value, &tree));
    TRY(branch_keys(tree.node, &keys));
    *entries = (tensord_entries){keys_count(keys), tree.stamp, node_take(&tree.node), keys};
    return TENSORD_OK;
}

tensord_entries tensord_entries_share_keys(const tensord_entries *entries) {
    return (tensord_entries){entries->count, entries->stamp, NULL, keys_ref(entries->keys)};
}

tensord_entries tensord_entries_share(const tensord_entries *entries) {
    tensord_entries shared = tensord_entries_share_keys(entries);
    shared.node = node_ref(entries->node);
    return shared;
}

void tensord_entries_close(tensord_entries *entries) {
    if (entries->node) node_unref(entries->node);
    keys_unref(entries->keys);
    *entries = (tensord_entries){0};
}

bool tensord_entries_are_current(const tensord_entries *entries, tensord_value *value) {
    return entries->node && value_is_current(value, entries->stamp);
}

const char *tensord_entries_key(const tensord_entries *entries, int position) {
    return keys_at(entries->keys, position);
}

int tensord_entries_find(const tensord_entries *entries, const char *key, size_t length) {
    return keys_find(entries->keys, key, length);
}

// In a lazy stack, the first member's.
static struct node *entry_at(const tensord_entries *entries, int position) {
    struct node *branch = entries->node;
    if (!is_lazy(branch)) return branch->children[position];
    while (is_lazy(branch)) branch = branch->children[0];
    return dict_find(branch, keys_at(entries->keys, position));
}

tensord_kind tensord_entries_kind(const tensord_entries *entries, int position) {
    tensord_kind kind = entry_at(entries, position)->kind;
    return kind != TENSORD_LEAF && is_lazy(entries->node) ? TENSORD_LAZY_STACK : kind;
}

bool tensord_entries_leaf(const tensord_entries *entries, int position, tensord_array *array) {
    struct node *entry = entry_at(entries, position);
    if (is_lazy(entries->node) || !is_leaf(entry)) return false;
    *array = array_of(node_ref(entry));
    return true;
}

static bool same_entry(const struct node *a, const struct node *b) {
    if (a->kind != b->kind) return false;
    if (!is_leaf(a)) return a->identity == b->identity;
    return a->data == b->data && a->dtype == b->dtype && a->flags == b->flags &&
           a->device == b->device && a->ndim == b->ndim &&
           shape_equal(2 * a->ndim, a->shape, b->shape); // and strides
}

int tensord_entries_follow(const tensord_entries *entries, int position,
                           const tensord_entries *later) {
    int found = keys_match(later->keys, entries->keys, position);
    if (found < 0 || is_lazy(entries->node) != is_lazy(later->node)) return -1;
    return same_entry(entry_at(entries, position), entry_at(later, found)) ? found : -1;
}
