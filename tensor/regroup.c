// The edits that build a new key tree from the entries of an old one.
#include <stdio.h>
#include <string.h>

#include "tensor/edit.h"

struct key_list {
    const tensord_key *keys;
    size_t count;
};

struct mention {
    int position; // of the entry that the key starts with
    size_t number;
};

static int by_entry(const void *a, const void *b) {
    const struct mention *first = a;
    const struct mention *second = b;
    if (first->position != second->position) return first->position - second->position;
    return first->number < second->number ? -1 : 1;
}

static int position_of(const struct node *dict, tensord_key key) {
    return keys_find(dict->keys, *key, strlen(*key));
}

// Edits each branch of `*dict` once, with the rests of all the keys that lead into it, unless a key
// names it whole.
static tensord_status edit_below(struct node **dict, struct key_list list, tree_edit *edit) {
    bool leads_below = false;
    for (size_t at = 0; at < list.count; at++) leads_below |= list.keys[at][1] != NULL;
    if (!leads_below) return TENSORD_OK;
    AUTO_FREE struct mention *mentions = malloc(list.count * sizeof *mentions);
    AUTO_FREE tensord_key *rests = malloc(list.count * sizeof *rests);
    if (!mentions || !rests) return FAIL_NOMEM();
    for (size_t at = 0; at < list.count; at++)
        mentions[at] = (struct mention){position_of(*dict, list.keys[at]), at};
    qsort(mentions, list.count, sizeof *mentions, by_entry);
    for (size_t first = 0, end = 0; first < list.count; first = end) {
        int position = mentions[first].position;
        bool stays = position < 0 || is_leaf((*dict)->children[position]);
        for (; end < list.count && mentions[end].position == position; end++) {
            rests[end] = list.keys[mentions[end].number] + 1;
            stays |= !*rests[end];
        }
        if (stays) continue;
        AUTO_NODE struct node *entry = node_ref((*dict)->children[position]);
        TRY(edit(&entry, &(struct key_list){rests + first, end - first}));
        TRY(dict_put(dict, *list.keys[mentions[first].number], entry));
    }
    return TENSORD_OK;
}

static tensord_status emptied(const struct node *dict, struct node **empty) {
    TRY(dict_new(dict->ndim, dict->shape, NULL, empty));
    (*empty)->identity = dict->identity;
    return TENSORD_OK;
}

// Keeps what the keys name. They may be gone from some members of a lazy stack.
static tensord_status keep(struct node **tree, const void *context) {
    const struct key_list *list = context;
    if (is_lazy(*tree)) return edit_members(tree, keep, list);
    AUTO_NODE struct node *kept = NULL;
    TRY(emptied(*tree, &kept));
    for (size_t at = 0; at < list->count; at++) {
        tensord_key key = list->keys[at];
        struct node *found = dict_find(*tree, *key);
        if (found && !(key[1] && is_leaf(found))) TRY(dict_put(&kept, *key, found));
    }
    TRY(edit_below(&kept, *list, keep));
    node_replace(tree, node_take(&kept));
    return TENSORD_OK;
}

static tensord_status drop(struct node **tree, const void *context) {
    const struct key_list *list = context;
    if (is_lazy(*tree)) return edit_members(tree, drop, list);
    AUTO_FREE bool *goes = calloc((size_t)(*tree)->count + 1, sizeof *goes);
    if (!goes) return FAIL_NOMEM();
    bool any_goes = false;
    for (size_t at = 0; at < list->count; at++) {
        int position = list->keys[at][1] ? -1 : position_of(*tree, list->keys[at]);
        if (position >= 0) any_goes = goes[position] = true;
    }
    AUTO_NODE struct node *rest = any_goes ? NULL : node_ref(*tree);
    if (any_goes) TRY(emptied(*tree, &rest));
    for (int at = 0; any_goes && at < (*tree)->count; at++)
        if (!goes[at]) TRY(dict_put(&rest, branch_key(*tree, at), (*tree)->children[at]));
    TRY(edit_below(&rest, *list, drop));
    node_replace(tree, node_take(&rest));
    return TENSORD_OK;
}

tensord_status tree_exclude(struct node **tree, const tensord_key *keys, size_t count) {
    for (size_t at = 0; at < count; at++) TRY(check_key(keys[at]));
    return drop(tree, &(struct key_list){keys, count});
}

tensord_status tree_keep(struct node **tree, const tensord_key *keys, size_t count, bool strict) {
    for (size_t at = 0; at < count; at++) {
        TRY(check_key(keys[at]));
        if (strict && !tree_peek(*tree, keys[at])) return FAIL_NO_KEY(keys[at]);
    }
    return keep(tree, &(struct key_list){keys, count});
}

struct flattening {
    const char *separator;
    struct node *flat;
    char key[TENSORD_MAX_NAME + 1];
};

static tensord_status flatten_into(struct flattening *into, const struct node *branch, size_t used,
                                   const char *separator) {
    if (is_lazy(branch)) return STATUS_DEFER;
    for (int at = 0; at < branch->count; at++) {
        size_t length = used + strlen(separator) + strlen(branch_key(branch, at));
        if (length > TENSORD_MAX_NAME) return name_check(into->key, length);
        stpcpy(stpcpy(into->key + used, separator), branch_key(branch, at));
        struct node *child = branch->children[at];
        if (!is_leaf(child)) TRY(flatten_into(into, child, length, into->separator));
        else if (!dict_find(into->flat, into->key)) TRY(dict_put(&into->flat, into->key, child));
        else return FAIL(TENSORD_E_KEY, "two keys flatten to %s", QUOTED(into->key));
    }
    return TENSORD_OK;
}

static tensord_status flatten(struct node **tree, const void *separator) {
    if (is_lazy(*tree)) return edit_members(tree, flatten, separator);
    struct flattening into = {.separator = separator};
    TRY(dict_new((*tree)->ndim, (*tree)->shape, NULL, &into.flat));
    tensord_status status = flatten_into(&into, *tree, 0, "");
    if (status) node_unref(into.flat);
    else node_replace(tree, into.flat);
    return status;
}

tensord_status tree_flatten_keys(struct node **tree, const char *separator) {
    return flatten(tree, separator);
}

static tensord_status set_unflattened(struct node **tree, const char *name, const char *separator,
                                      struct node *value) {
    char text[TENSORD_MAX_NAME + 1];
    const char *key[TENSORD_MAX_DEPTH + 2] = {text};
    stpcpy(text, name);
    char *cut = strstr(text, separator);
    for (int depth = 1; cut && depth <= TENSORD_MAX_DEPTH; depth++) {
        *cut = '\0';
        key[depth] = cut + strlen(separator);
        cut = strstr(key[depth], separator);
    }
    if (tree_peek(*tree, key))
        return FAIL(TENSORD_E_KEY, "unflattening %s would replace key %s", QUOTED(name),
                    KEY_TEXT(key));
    return tree_set(tree, key, value);
}

static tensord_status unflatten(struct node **tree, const void *separator) {
    if (is_lazy(*tree)) return edit_members(tree, unflatten, separator);
    const struct node *flat = *tree;
    AUTO_NODE struct node *nested = NULL;
    TRY(dict_new(flat->ndim, flat->shape, NULL, &nested));
    for (int at = 0; at < flat->count; at++)
        if (!strstr(branch_key(flat, at), separator))
            TRY(dict_put(&nested, branch_key(flat, at), flat->children[at]));
    for (int at = 0; at < flat->count; at++)
        if (strstr(branch_key(flat, at), separator))
            TRY(set_unflattened(&nested, branch_key(flat, at), separator, flat->children[at]));
    node_replace(tree, node_take(&nested));
    return TENSORD_OK;
}

tensord_status tree_unflatten_keys(struct node **tree, const char *separator) {
    if (!*separator) return FAIL(TENSORD_E_VALUE, "the separator is empty");
    return unflatten(tree, separator);
}

struct picking {
    leaf_predicate *picks;
    const void *context;
    struct node *flat;
    int count;
};

static tensord_status pick(struct node *leaf, void *context) {
    struct picking *picking = context;
    char key[16];
    if (!picking->picks(leaf, picking->context)) return TENSORD_OK;
    if (!picking->flat) TRY(dict_new(0, NULL, NULL, &picking->flat));
    snprintf(key, sizeof key, "%d", picking->flat->count);
    return dict_put(&picking->flat, key, leaf);
}

static tensord_status put_back(struct node *leaf, void *context, struct node **result) {
    struct picking *picking = context;
    *result = node_ref(
        picking->picks(leaf, picking->context) ? picking->flat->children[picking->count++] : leaf);
    return TENSORD_OK;
}

tensord_status tree_edit_leaves(struct node **tree, leaf_predicate *picks, tree_edit *edit,
                                const void *context) {
    struct picking picking = {picks, context};
    struct node *edited = NULL;
    tensord_status status = tree_visit(*tree, pick, &picking);
    if (!status && picking.flat) status = edit(&picking.flat, context);
    if (!status && picking.flat) status = tree_map(*tree, put_back, &picking, &edited);
    node_drop(&picking.flat);
    if (edited) node_replace(tree, edited);
    return status;
}
