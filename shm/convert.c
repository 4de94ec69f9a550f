#include "shm/convert.h"

#include "shm/isa.h"
#include "shm/number.h"

// Values pass through a batch, so that each dtype needs one loop to load and one to store.
enum { BATCH = 128 };

static void load(struct number *batch, tensord_dtype dtype, const char *from, int64_t step,
                 int count) {
#define LOAD_ALL(NAME, ...)                                                                        \
    case TENSORD_##NAME:                                                                           \
        for (int at = 0; at < count; at++)                                                         \
            batch[at] = number_load(TENSORD_##NAME, from + at * step);                             \
        break;
    switch (dtype) {
        TENSORD_DTYPES(LOAD_ALL)
    default: __builtin_unreachable();
    }
}

static void store(const struct number *batch, tensord_dtype dtype, char *to, int64_t step,
                  int count) {
#define STORE_ALL(NAME, ...)                                                                       \
    case TENSORD_##NAME:                                                                           \
        for (int at = 0; at < count; at++)                                                         \
            number_store(TENSORD_##NAME, to + at * step, batch[at]);                               \
        break;
    switch (dtype) {
        TENSORD_DTYPES(STORE_ALL)
    default: __builtin_unreachable();
    }
}

void convert(tensord_dtype to_dtype, char *to, int64_t to_step, tensord_dtype from_dtype,
             const char *from, int64_t from_step, int64_t count) {
    if (to_step == dtype_size(to_dtype) && from_step == dtype_size(from_dtype) &&
        isa_best()->convert(to_dtype, to, from_dtype, from, count))
        return;
    struct number batch[BATCH];
    for (int64_t done = 0; done < count; done += BATCH) {
        int length = count - done < BATCH ? (int)(count - done) : BATCH;
        load(batch, from_dtype, from + done * from_step, from_step, length);
        store(batch, to_dtype, to + done * to_step, to_step, length);
    }
}

bool convert_fits(tensord_dtype to_dtype, tensord_dtype from_dtype, const char *from, int64_t count,
                  long double *misfit) {
    bool is_signed = dtypes[to_dtype].family == FAMILY_INT;
    int64_t bits = to_dtype == TENSORD_BOOL ? 1 : 8 * dtype_size(to_dtype) - is_signed;
    long double largest = UINT64_MAX >> (64 - bits);
    long double smallest = is_signed ? -largest - 1 : 0;
    int64_t step = dtype_size(from_dtype);
    struct number batch[BATCH];
    for (int64_t done = 0; done < count; done += BATCH) {
        int length = count - done < BATCH ? (int)(count - done) : BATCH;
        load(batch, from_dtype, from + done * step, step, length);
        for (const struct number *number = batch; number < batch + length; number++) {
            *misfit = number->real;
            if (from_dtype == TENSORD_UINT64) *misfit = (uint64_t)number->integer;
            else if (number->is_integer) *misfit = number->integer;
            if (!(*misfit >= smallest && *misfit <= largest)) return false;
            if (fabs(number->real) < 0x1p62 && number->real != (double)(int64_t)number->real)
                return false;
        }
    }
    return true;
}
