#include "tensor/patch.h"

// A copy of `dict` with nothing but the way to `key`, as far as that leads through dicts.
static tensord_status copy_way(const struct node *dict, tensord_key key, struct patch *patch,
                               struct node **way) {
    patch->key[patch->depth++] = *key;
    patch->key[patch->depth] = NULL;
    TRY(dict_new(dict->ndim, dict->shape, NULL, way));
    struct node *found = dict_find(dict, *key);
    if (!found) return TENSORD_OK;
    bool leads_on = key[1] && found->kind == TENSORD_DICT;
    AUTO_NODE struct node *entry = leads_on ? NULL : node_ref(found);
    if (leads_on) TRY(copy_way(found, key + 1, patch, &entry));
    return dict_put(way, *key, entry);
}

tensord_status patch_plan(struct patch *patch, const struct node *dict, tensord_key key,
                          tree_edit *edit, const void *context, bool *changes) {
    TRY(check_key(key));
    tensord_key reached = patch->key + patch->depth;
    AUTO_NODE struct node *way = NULL;
    TRY(copy_way(dict, key, patch, &way));
    AUTO_NODE struct node *edited = node_ref(way);
    TRY(edit(&edited, context));
    *changes = edited != way;
    struct node *entry = tree_peek(edited, reached);
    patch->entry = entry ? node_ref(entry) : NULL;
    return TENSORD_OK;
}
