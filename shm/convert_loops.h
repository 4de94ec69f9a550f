// Contiguous conversions between the usual dtypes, as loops that the compiler turns into vector
// code. They give what number.h does, and are compiled once for each instruction set.
#pragma once

#include "shm/number.h"
#include "tensor/dtype.h"

// Each pair of these has a loop.
#define USUAL_DTYPES(X) X(UINT8, 1) X(INT32, 4) X(INT64, 8) X(FLOAT32, 4) X(FLOAT64, 8)

PORTABLE bool convert_from_usual(tensord_dtype to_dtype, char *restrict to, int64_t to_size,
                                 tensord_dtype from_dtype, const char *restrict from,
                                 int64_t count) {
#define FROM(NAME, size)                                                                           \
    case TENSORD_##NAME:                                                                           \
        for (int64_t at = 0; at < count; at++)                                                     \
            number_store(to_dtype, to + at * to_size,                                              \
                         number_load(TENSORD_##NAME, from + at * (size)));                         \
        return true;
    switch (from_dtype) {
        USUAL_DTYPES(FROM)
    default: return false;
    }
#undef FROM
}

PORTABLE bool convert_usual(tensord_dtype to_dtype, char *to, tensord_dtype from_dtype,
                            const char *from, int64_t count) {
#define TO(NAME, size)                                                                             \
    case TENSORD_##NAME:                                                                           \
        return convert_from_usual(TENSORD_##NAME, to, size, from_dtype, from, count);
    switch (to_dtype) {
        USUAL_DTYPES(TO)
    default: return false;
    }
#undef TO
}

PORTABLE uint32_t bits_of(float value) {
    uint32_t bits = 0;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

PORTABLE float float_of(uint32_t bits) {
    float value = 0;
    memcpy(&value, &bits, sizeof value);
    return value;
}

// The compiler makes no vector code of a branch around arithmetic on floats.
PORTABLE uint32_t choose(bool condition, uint32_t then, uint32_t otherwise) {
    return otherwise ^ ((then ^ otherwise) & -(uint32_t)condition);
}

// Between float32 and the 16-bit floats, these give the bits of `narrow` and `widen`, without
// branches.
enum { INFINITE = 0x7f800000, QUIET_NAN = 0x7fc00000, HALF_REBIAS = (127 - 15) << 23 };

PORTABLE uint32_t narrow_bfloat16(uint32_t bits) {
    uint32_t rounded = bits + 0x7fff + (bits >> 16 & 1);
    return choose((bits & INT32_MAX) > INFINITE, bits | INT32_MAX, rounded) >> 16;
}

PORTABLE uint32_t widen_bfloat16(uint32_t bits) {
    return choose((bits & INT16_MAX) > INFINITE >> 16, bits >> 15 << 31 | QUIET_NAN, bits << 16);
}

// The last bit of a float32 near 0.5 is worth as much as that of a subnormal float16.
PORTABLE uint32_t narrow_float16(uint32_t bits) {
    uint32_t magnitude = bits & INT32_MAX;
    uint32_t half = (magnitude - HALF_REBIAS + 0xfff + (magnitude >> 13 & 1)) >> 13;
    half = choose(magnitude < bits_of(0x1p-14F),
                  bits_of(float_of(magnitude) + 0.5F) - bits_of(0.5F), half);
    half = choose(magnitude >= bits_of(0x1p16F), 0x7c00, half);
    return bits >> 31 << 15 | choose(magnitude > INFINITE, INT16_MAX, half);
}

PORTABLE uint32_t widen_float16(uint32_t bits) {
    uint32_t magnitude = bits & INT16_MAX;
    uint32_t full = choose(magnitude < 0x400, bits_of((float)(int32_t)magnitude * 0x1p-24F),
                           (magnitude << 13) + HALF_REBIAS);
    full = choose(magnitude == 0x7c00, INFINITE, full);
    return bits >> 15 << 31 | choose(magnitude > 0x7c00, QUIET_NAN, full);
}

// Pairs that are slow by way of a `struct number`.
PORTABLE bool convert_directly(tensord_dtype to_dtype, char *restrict to, tensord_dtype from_dtype,
                               const char *restrict from, int64_t count) {
#define PAIR(TO, to_type, FROM, from_type, function)                                               \
    if (to_dtype == TENSORD_##TO && from_dtype == TENSORD_##FROM) {                                \
        for (size_t at = 0; at < (size_t)count; at++) {                                            \
            from_type given = 0;                                                                   \
            memcpy(&given, from + at * sizeof given, sizeof given);                                \
            to_type made = (to_type)function(given);                                               \
            memcpy(to + at * sizeof made, &made, sizeof made);                                     \
        }                                                                                          \
        return true;                                                                               \
    }
    PAIR(BFLOAT16, uint16_t, FLOAT32, uint32_t, narrow_bfloat16)
    PAIR(FLOAT16, uint16_t, FLOAT32, uint32_t, narrow_float16)
    PAIR(FLOAT32, uint32_t, BFLOAT16, uint16_t, widen_bfloat16)
    PAIR(FLOAT32, uint32_t, FLOAT16, uint16_t, widen_float16)
    PAIR(FLOAT32, float, UINT8, uint8_t, )
    PAIR(FLOAT32, float, INT64, int64_t, )
#undef PAIR
    return false;
}

enum { TRUNCATED_BATCH = 512 };

// Vectors truncate only to 32 bits. False if a value does not fit those, and was taken as 0.
PORTABLE bool truncate_floats(char *restrict to, const char *restrict from, int64_t count) {
    uint32_t misfits = 0;
    for (int64_t at = 0; at < count; at++) {
        uint32_t bits = 0;
        memcpy(&bits, from + 4 * at, sizeof bits);
        uint32_t kept = choose((bits & INT32_MAX) < bits_of(0x1p31F), bits, 0);
        misfits |= kept ^ bits;
        memcpy(to + 4 * at, &(int32_t){(int32_t)float_of(kept)}, sizeof(int32_t));
    }
    return !misfits;
}

PORTABLE bool truncate_doubles(char *restrict to, const char *restrict from, int64_t count) {
    const uint64_t bound = (uint64_t)(1023 + 31) << 52; // the bits of 2^31
    uint64_t misfits = 0;
    for (int64_t at = 0; at < count; at++) {
        uint64_t bits = 0;
        memcpy(&bits, from + 8 * at, sizeof bits);
        uint64_t is_small = ((bits & INT64_MAX) - bound) >> 63; // SSE2 cannot compare 64 bits
        uint64_t kept = bits & -is_small;
        double value = 0;
        memcpy(&value, &kept, sizeof value);
        misfits |= kept ^ bits;
        memcpy(to + 4 * at, &(int32_t){(int32_t)value}, sizeof(int32_t));
    }
    return !misfits;
}

PORTABLE bool convert_truncating(tensord_dtype to_dtype, char *to, tensord_dtype from_dtype,
                                 const char *from, int64_t count) {
    if ((from_dtype != TENSORD_FLOAT32 && from_dtype != TENSORD_FLOAT64) ||
        (to_dtype != TENSORD_UINT8 && to_dtype != TENSORD_INT32 && to_dtype != TENSORD_INT64))
        return false;
    char batch[TRUNCATED_BATCH * sizeof(int32_t)];
    for (int64_t done = 0; done < count; done += TRUNCATED_BATCH) {
        int64_t length = count - done < TRUNCATED_BATCH ? count - done : TRUNCATED_BATCH;
        const char *reals = from + done * dtype_size(from_dtype);
        char *results = to + done * dtype_size(to_dtype);
        char *integers = to_dtype == TENSORD_INT32 ? results : batch;
        bool fits = from_dtype == TENSORD_FLOAT32 ? truncate_floats(integers, reals, length)
                                                  : truncate_doubles(integers, reals, length);
        if (!fits) convert_usual(to_dtype, results, from_dtype, reals, length);
        else if (integers == batch) convert_usual(to_dtype, results, TENSORD_INT32, batch, length);
    }
    return true;
}

PORTABLE bool convert_in_loops(tensord_dtype to_dtype, char *to, tensord_dtype from_dtype,
                               const char *from, int64_t count) {
    return convert_truncating(to_dtype, to, from_dtype, from, count) ||
           convert_directly(to_dtype, to, from_dtype, from, count) ||
           convert_usual(to_dtype, to, from_dtype, from, count);
}
