// Rows that must have exactly the keys and shapes of a model, and lose nothing on the way into it.
// A model's first dimension is not a row's.
#pragma once

#include "client/c/value.h"

struct row_check {
    tensord_store *store;
    int ndim; // the sizes that the given leaves have before a row's
    const int64_t *sizes;
    leaf_visitor *visit; // gets each given leaf, in the model's order; may be NULL
    void *context;
};

tensord_status rows_check(const struct row_check *check, struct node *model, struct node *given);
tensord_status rows_check_array(const struct row_check *check, const struct node *model,
                                const tensord_array *given);
// Refuses what a row cannot have.
tensord_status rows_check_plain(const struct node *tree);
// Adds the key of the model's leaf at `position` to the last error, and returns `status`.
tensord_status rows_name_leaf(tensord_status status, const struct node *model, int position);
// A moment with lazy stacks made dense: in its own store, or else in `store`.
tensord_status rows_moment(tensord_store *store, tensord_value *rows, struct moment *moment);

// Contiguous and on the host.
static inline bool array_is_plain(const tensord_array *array) {
    return !array->device &&
           (!array->strides || strides_are_contiguous(array->ndim, array->shape, array->strides));
}
// These set `*values` to an allocation, even if they fail. The second gives a value for each
// element of `shape`, from an array that has its leading sizes and perhaps others of 1.
tensord_status rows_read_ids(tensord_store *store, const tensord_array *ids, int64_t **values);
tensord_status rows_read_each(tensord_store *store, const char *what, const tensord_array *array,
                              const struct shape *shape, tensord_dtype dtype, void *values);
