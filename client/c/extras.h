// What comes with a batch beside its keys, such as the ids of its rows.
#pragma once

#include "client/c/value.h"

// Adds a new contiguous leaf on the heap to a dict of extras, which may be NULL as yet.
tensord_status extras_add(struct node **extras, const char *name, tensord_dtype dtype,
                          const struct shape *shape, struct node **leaf);
