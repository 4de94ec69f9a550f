// Brings leaves that are elsewhere into a store, or readies them to travel in a request.
#pragma once

#include "client/c/local.h"

enum intake {
    INTAKE_COPY,  // every leaf gets new memory
    INTAKE_PASS,  // except one that is whole, and that no other process can reach
    INTAKE_OWN,   // a leaf that is in the store already is shared, unless it is read-only
    INTAKE_SHARE, // even then
    INTAKE_SEND,  // likewise, but a small total stays outside, contiguous, to be sent inline
    INTAKE_INDEX, // likewise, and even a shared leaf must be contiguous
};

// Replaces `*tree`. What is to be sent ends up on the host, and the rest on `device`.
tensord_status intake_tree_to(tensord_store *store, enum intake how, int device,
                              struct node **tree);
// A moment of `value` as `store` can use it. With a NULL store, just a moment.
tensord_status intake_value_to(tensord_store *store, enum intake how, int device,
                               tensord_value *value, struct moment *moment);
// An edit for tree_edit_leaves, which makes contiguous copies of leaves that are in the store.
tensord_status clone_leaves(struct node **leaves, const void *store);

static inline tensord_status intake_tree(tensord_store *store, enum intake how,
                                         struct node **tree) {
    return intake_tree_to(store, how, TENSORD_ANY_DEVICE, tree);
}
static inline tensord_status intake_value(tensord_store *store, enum intake how,
                                          tensord_value *value, struct moment *moment) {
    return intake_value_to(store, how, TENSORD_ANY_DEVICE, value, moment);
}
