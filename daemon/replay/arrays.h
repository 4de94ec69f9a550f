// The private arrays of a buffer's bookkeeping.
#pragma once

#include "tensor/error.h"

// realloc for `count` items, which leaves `*array` as it was on failure.
tensord_status array_resize(void *array, int64_t count, size_t size);
// Takes the memory of an array's items from `first` on now, while it is known to be there.
void array_occupy(void *array, int64_t first, int64_t count, size_t size);
// Both of those.
tensord_status array_grow(void *array, int64_t before, int64_t count, size_t size);
