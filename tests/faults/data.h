// The scenarios' data. Each value points at the test's own memory, and lasts for the run.
#pragma once

#include <tensord.h>

#define KEY TENSORD_KEY
#define INTS(...) ((int64_t[]){__VA_ARGS__})
#define NUMBER(value) ((tensord_array){INTS(value), TENSORD_INT64})
#define VECTOR(dtype, count, values) ((tensord_array){values, dtype, 1, INTS(count)})

enum { ROWS = 6, LARGE_ROWS = 72, WIDE_LEAVES = 40 };

// {"id": [count], "x": [count, 3], "next": {"done": [count]}}, made from the numbers from `first`.
tensord_value *small_rows(int first, int count);
// Enough bytes that the daemon hands a copy to its workers: {"id", "image"}.
tensord_value *large_rows(void);
// Enough leaves and text that every buffer on a message's way must grow.
tensord_value *wide_rows(void);

// A copy in the store, on the run's device. Without a name it is private.
tensord_value *stored(const char *name, tensord_value *data);
