#include "tensor/edit.h"

#include <string.h>

#include "tensor/view.h"

tensord_status edit_members(struct node **lazy, tree_edit *edit, const void *context) {
    AUTO_NODE struct node *edited = NULL;
    TRY(branch_like(*lazy, &edited));
    for (int at = 0; at < (*lazy)->count; at++) {
        AUTO_NODE struct node *member = node_ref((*lazy)->children[at]);
        TRY(edit(&member, context));
        TRY(branch_add(edited, node_take(&member)));
    }
    node_replace(lazy, node_take(&edited));
    return TENSORD_OK;
}

// Makes `*value` fit under a branch of this batch size.
static tensord_status fit(struct node **value, int ndim, const int64_t *batch_size) {
    if (starts_with(*value, ndim, batch_size) || is_unbatched(*value)) return TENSORD_OK;
    if ((*value)->kind == TENSORD_DICT) return tree_set_batch_size(value, ndim, batch_size);
    return FAIL(TENSORD_E_MISMATCH, "shape %s does not start with the batch size %s",
                NODE_SHAPE(*value), SHAPE(ndim, batch_size));
}

tensord_status tree_set_batch_size(struct node **tree, int ndim, const int64_t *batch_size) {
    const struct node *old = *tree;
    if (has_shape(old, ndim, batch_size)) return TENSORD_OK;
    if (is_lazy(old))
        return FAIL(TENSORD_E_MISMATCH, "a lazy stack's batch size %s cannot become %s",
                    NODE_SHAPE(old), SHAPE(ndim, batch_size));
    AUTO_NODE struct node *dict = NULL;
    TRY(dict_new(ndim, batch_size, old->keys, &dict));
    dict->identity = old->identity;
    for (int at = 0; at < old->count; at++) {
        AUTO_NODE struct node *child = node_ref(old->children[at]);
        TRY_UNDER(branch_key(old, at), fit(&child, ndim, batch_size));
        TRY(branch_add(dict, node_take(&child)));
    }
    node_replace(tree, node_take(&dict));
    return TENSORD_OK;
}

tensord_status tree_auto_batch_size(struct node **tree, int max_dims) {
    if ((*tree)->kind != TENSORD_DICT) return TENSORD_OK;
    AUTO_NODE struct node *dict = node_ref(*tree);
    TRY(tree_set_batch_size(&dict, 0, NULL));
    struct shape common = {.ndim = -1};
    for (int at = 0; at < dict->count; at++) {
        AUTO_NODE struct node *child = node_ref(dict->children[at]);
        TRY(tree_auto_batch_size(&child, max_dims));
        TRY(dict_put(&dict, branch_key(*tree, at), child));
        if (is_unbatched(child) || !node_weight(child).leaves) continue;
        if (common.ndim < 0) common = shape_from(child->ndim, child->shape);
        while (common.ndim > max_dims || !starts_with(child, common.ndim, common.sizes))
            common.ndim--;
    }
    if (common.ndim < 0) {
        common = shape_from((*tree)->ndim < max_dims ? (*tree)->ndim : max_dims, (*tree)->shape);
    }
    TRY(tree_set_batch_size(&dict, common.ndim, common.sizes));
    node_replace(tree, node_take(&dict));
    return TENSORD_OK;
}

// Gives each member its part of `value`: to set under `key`, or without one to merge.
static tensord_status deal(struct node **lazy, struct node *value, tensord_key key,
                           bool overwrite) {
    AUTO_NODE struct node *edited = NULL;
    TRY(branch_like(*lazy, &edited));
    for (int at = 0; at < (*lazy)->count; at++) {
        AUTO_NODE struct node *member = node_ref((*lazy)->children[at]);
        AUTO_NODE struct node *part = NULL;
        TRY(tree_select(value, edited->stack_dim, at, &part));
        TRY(key ? tree_set(&member, key, part) : tree_merge(&member, part, overwrite));
        TRY(branch_add(edited, node_take(&member)));
    }
    node_replace(lazy, node_take(&edited));
    return TENSORD_OK;
}

struct setting {
    tensord_key key;
    struct node *value;
    bool in_place; // no limit is near, so ancestors need not check one after a child has changed
};

static tensord_status set(struct node **tree, struct setting setting) {
    const char *name = *setting.key;
    if (is_lazy(*tree)) {
        AUTO_NODE struct node *value = node_ref(setting.value);
        TRY_UNDER(name, fit(&value, (*tree)->ndim, (*tree)->shape));
        return deal(tree, value, setting.key, true);
    }
    if (!setting.key[1]) {
        AUTO_NODE struct node *value = node_ref(setting.value);
        TRY_UNDER(name, fit(&value, (*tree)->ndim, (*tree)->shape));
        return dict_put(tree, name, value);
    }
    setting.key++;
    int position = keys_find((*tree)->keys, name, strlen(name));
    if (position >= 0 && is_leaf((*tree)->children[position]))
        return FAIL(TENSORD_E_KEY, "key %s is a leaf, so it cannot hold key %s", QUOTED(name),
                    KEY_TEXT(setting.key));
    if (position >= 0 && setting.in_place) {
        TRY(branch_unshare(tree));
        struct node **child = &(*tree)->children[position];
        struct weight before = node_weight(*child);
        TRY_UNDER(name, set(child, setting));
        dict_reweigh(*tree, before, *child);
        return TENSORD_OK;
    }
    AUTO_NODE struct node *child = position < 0 ? NULL : node_ref((*tree)->children[position]);
    if (!child) TRY(dict_new((*tree)->ndim, (*tree)->shape, NULL, &child));
    TRY_UNDER(name, set(&child, setting));
    return dict_put(tree, name, child);
}

// Whether setting `key` stays within the limits for certain, meeting no lazy stack on the way.
static bool has_room(const struct node *tree, tensord_key key, const struct node *value) {
    struct weight whole = node_weight(tree);
    struct weight added = node_weight(value);
    for (; *key; key++, added.depth++) {
        if (tree && tree->kind != TENSORD_DICT) return false;
        if (tree) tree = dict_find(tree, *key);
    }
    return added.depth <= TENSORD_MAX_DEPTH && whole.leaves + added.leaves <= TENSORD_MAX_LEAVES &&
           whole.entries + added.entries + TENSORD_MAX_DEPTH <= TENSORD_MAX_ENTRIES;
}

tensord_status tree_set(struct node **tree, tensord_key key, struct node *value) {
    TRY(check_key(key));
    struct weight path = {0};
    while (key[path.depth]) path.depth++;
    TRY(weight_check(path));
    AUTO_NODE struct node *held = node_ref(value); // keeps the tree shared if it is its own value
    return set(tree, (struct setting){key, held, key[1] && has_room(*tree, key, value)});
}

tensord_status tree_set_member(struct node **lazy, int position, struct node *member) {
    AUTO_NODE struct node *edited = NULL;
    TRY(branch_like(*lazy, &edited));
    for (int at = 0; at < (*lazy)->count; at++)
        TRY(branch_add(edited, node_ref(at == position ? member : (*lazy)->children[at])));
    node_replace(lazy, node_take(&edited));
    return TENSORD_OK;
}

// Whether any member has the key.
static bool has_anywhere(const struct node *tree, tensord_key key) {
    if (!tree || !*key) return tree;
    if (is_leaf(tree)) return false;
    if (!is_lazy(tree)) return has_anywhere(dict_find(tree, *key), key + 1);
    for (int at = 0; at < tree->count; at++)
        if (has_anywhere(tree->children[at], key)) return true;
    return false;
}

static tensord_status discard(struct node **tree, const void *context) {
    tensord_key key = context;
    if (is_lazy(*tree)) return edit_members(tree, discard, key);
    int position = keys_find((*tree)->keys, *key, strlen(*key));
    if (position < 0) return TENSORD_OK;
    if (!key[1]) return dict_remove(tree, position);
    if (is_leaf((*tree)->children[position])) return TENSORD_OK;
    TRY(branch_unshare(tree));
    struct node **child = &(*tree)->children[position];
    struct weight before = node_weight(*child);
    TRY(discard(child, key + 1));
    dict_reweigh(*tree, before, *child);
    return TENSORD_OK;
}

tensord_status tree_delete(struct node **tree, tensord_key key) {
    TRY(check_key(key));
    return has_anywhere(*tree, key) ? discard(tree, key) : FAIL_NO_KEY(key);
}

static tensord_status rename_in(struct node **tree, const void *context) {
    const tensord_key *keys = context;
    if (is_lazy(*tree)) return edit_members(tree, rename_in, keys);
    if (!keys[0][1] && !keys[1][1] && !dict_find(*tree, *keys[1]))
        return dict_rename(tree, keys_find((*tree)->keys, *keys[0], strlen(*keys[0])), *keys[1]);
    AUTO_NODE struct node *renamed = node_ref(*tree);
    AUTO_NODE struct node *entry = NULL;
    if (keys[0][1] && keys[1][1] && strcmp(keys[0][0], keys[1][0]) == 0) {
        entry = node_ref(dict_find(*tree, keys[0][0]));
        TRY_UNDER(keys[0][0], rename_in(&entry, (tensord_key[]){keys[0] + 1, keys[1] + 1}));
        return dict_put(tree, keys[0][0], entry);
    }
    tensord_status status = tree_get(*tree, keys[0], &entry);
    if (status == STATUS_DEFER)
        return FAIL(TENSORD_E_MISMATCH, "key %s cannot move out of its lazy stack without a copy",
                    KEY_TEXT(keys[0]));
    TRY(status);
    TRY(discard(&renamed, keys[0]));
    TRY(tree_set(&renamed, keys[1], entry));
    node_replace(tree, node_take(&renamed));
    return TENSORD_OK;
}

tensord_status tree_rename(struct node **tree, tensord_key from, tensord_key to) {
    TRY(check_key(from));
    TRY(check_key(to));
    if (!tree_peek(*tree, from)) return FAIL_NO_KEY(from);
    return key_equals(from, to) ? TENSORD_OK : rename_in(tree, (tensord_key[]){from, to});
}

tensord_status tree_merge(struct node **tree, struct node *other, bool overwrite) {
    if (is_lazy(*tree)) {
        AUTO_NODE struct node *fitted = node_ref(other);
        TRY(fit(&fitted, (*tree)->ndim, (*tree)->shape));
        return deal(tree, fitted, NULL, overwrite);
    }
    if (is_lazy(other)) return STATUS_DEFER;
    AUTO_NODE struct node *merged = node_ref(*tree);
    for (int at = 0; at < other->count; at++) {
        const char *name = branch_key(other, at);
        struct node *old = dict_find(merged, name);
        if (old && !is_leaf(old) && !is_leaf(other->children[at])) {
            AUTO_NODE struct node *child = node_ref(old);
            TRY_UNDER(name, tree_merge(&child, other->children[at], overwrite));
            TRY(dict_put(&merged, name, child));
        } else if (!old || overwrite) {
            TRY(tree_set(&merged, (const char *[]){name, NULL}, other->children[at]));
        }
    }
    node_replace(tree, node_take(&merged));
    return TENSORD_OK;
}
