// Reads entries by key. A lazy stack has the keys that all of its members have.
#pragma once

#include "tensor/node.h"

// Prints a key as `"a"` or `("a", "b")`.
struct text text_key(tensord_key key);
#define KEY_TEXT(key) (text_key(key).chars)
#define FAIL_NO_KEY(key) FAIL(TENSORD_E_KEY, "key %s not found", KEY_TEXT(key))

bool key_equals(tensord_key a, tensord_key b);

tensord_status branch_keys(const struct node *branch, struct keys **keys);
// Whether a lazy stack's members have keys at their top level that it has not.
bool has_exclusive_keys(const struct node *branch, const struct keys *common);

// The entry of the first member, borrowed, if every member has the key; else NULL.
struct node *tree_peek(struct node *tree, tensord_key key);
tensord_status tree_describe(struct node *tree, tensord_key key, tensord_info *info);
// Gives STATUS_DEFER for a leaf that is spread over the members of a lazy stack.
tensord_status tree_get(struct node *tree, tensord_key key, struct node **entry);
