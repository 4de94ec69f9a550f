// Plans `target[index] = source`.
#pragma once

#include "tensor/index.h"

// `source` is a tree whose keys are all in `target`, or one leaf to broadcast to every entry. A
// `target` that is a leaf takes a leaf, and no index.
// If `*overlaps` comes back set, the plan would read what it writes: copy `source` and plan again.
tensord_status assign_plan(struct node *target, const struct index *index, struct node *source,
                           struct plan *plan, bool *overlaps);

// Adds to `*target` each key that only `source` has, as a leaf_zeros of the right shape.
tensord_status assign_add_missing(struct node **target, const struct index *index,
                                  struct node *source, struct plan *plan);
