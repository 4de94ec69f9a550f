// The kernels that depend on the instruction set, chosen once at run time.
#pragma once

#include "tensor/plan.h"

enum { FILL_PATTERN = 64 };

// A core's prefetchers fetch only so far ahead of each place that it works at. Working at several
// at once moves up to twice as much from beyond its own cache.
enum { ABREAST = 4, LEAST_ABREAST = 128, REPEATED_BYTES = 256 };

struct abreast {
    char *to[ABREAST];
    const char *from[ABREAST];
    bool repeats; // each source is only REPEATED_BYTES long, and its period divides 16
};

struct isa {
    const char *name;
    struct mask_kernels masks;
    // Copies runs of at least LEAST_ABREAST bytes. Of two with one target, the later wins.
    void (*copy)(const struct abreast *runs, size_t length);
    // Copies past the cache. Needs a `fence` before another thread may read the bytes.
    void (*stream)(char *to, const char *from, size_t length);
    void (*fence)(void);
    // Repeats FILL_PATTERN bytes, whose period divides 16, over at least as many.
    void (*fill)(char *to, const char *pattern, size_t length);
    // Between contiguous elements. False if it has no loop for these dtypes.
    bool (*convert)(tensord_dtype to_dtype, char *to, tensord_dtype from_dtype, const char *from,
                    int64_t count);
};

// Those that this CPU can run, best first, ended by NULL.
const struct isa *const *isa_supported(void);
static inline const struct isa *isa_best(void) { return isa_supported()[0]; }
