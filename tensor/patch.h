// The outcome of an edit to one key, apart from the tree. It applies in place wherever the tree is
// unshared, so its cost does not grow with the number of other keys.
#pragma once

#include "tensor/edit.h"

struct patch {
    int depth;
    const char
        *key[TENSORD_MAX_DEPTH + 2]; // borrowed; all parts but the last name dicts that exist
    struct node *entry;              // a reference, or NULL to delete the key
};

// Adds to `patch`, whose key leads to `dict` so far, what `edit` would do. That must touch nothing
// but `key`. Sets `*changes` unless it does nothing.
tensord_status patch_plan(struct patch *patch, const struct node *dict, tensord_key key,
                          tree_edit *edit, const void *context, bool *changes);

static inline tensord_status tree_patch(struct node **tree, tensord_key key, struct node *entry) {
    return entry ? tree_set(tree, key, entry) : tree_delete(tree, key);
}
