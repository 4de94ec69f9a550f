// Rows that must have exactly the keys and shapes of those before them, and lose nothing.
#pragma once

#include "client/c/value.h"

// Called for each leaf of the model, in order, with the given one, which is fit to be converted.
typedef tensord_status leaf_pairing(struct node *model, struct node *given, void *context);

struct row_check {
    tensord_store *store;
    int model_dims; // leading dimensions of the model's leaves that are not part of a row
    int ndim;       // and the sizes that the given leaves have in their place
    const int64_t *sizes;
    leaf_pairing *pair; // may be NULL
    void *context;
};

tensord_status rows_check(const struct row_check *check, struct node *model, struct node *given);
