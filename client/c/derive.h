// Runs steps: here if they make views or small copies, and else in the daemon or on a GPU.
#pragma once

#include "client/c/value.h"

// Applies a step with one result to a tree of `store`'s.
tensord_status derive_node(tensord_store *store, struct node **tree, const struct step *step);
// Like tensord_clone, but every leaf is contiguous.
tensord_status derive_copy(tensord_value *value, tensord_value **result);

// The two ends of a step with one result that the daemon runs. Its index must be ready.
// `spent` may be NULL. Its pinned blocks are offered for the result, which is then pinned already.
tensord_status derive_request(tensord_store *store, const struct moment *sources, size_t count,
                              const struct step *step, struct node *spent, struct call **call);
tensord_status derive_result(struct call *call, const struct node *source, tensord_value **result);

// An index in the planner's terms. Its arrays point at the caller's memory until index_ready.
struct own_index {
    struct index index;
    struct index_item items[2 * TENSORD_MAX_DIMS];
};

#define AUTO_INDEX CLEANUP(own_index_free)
void own_index_free(struct own_index *own);
// own_index_free must follow, even after a failure.
tensord_status own_index_init(struct own_index *own, const tensord_index *index, size_t count);
// Makes the arrays fit to send, or to plan on.
tensord_status index_ready(tensord_store *store, const struct index *index);
