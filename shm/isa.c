#include "shm/isa.h"

#include <string.h>

#include "shm/convert_loops.h"

#define LOW_BITS UINT64_C(0x0101010101010101)

// One bit, the lowest, for each nonzero byte.
static uint64_t nonzero_bytes(const uint8_t *bytes) {
    uint64_t word = 0;
    memcpy(&word, bytes, sizeof word);
    return ((((word & 0x7f * LOW_BITS) + 0x7f * LOW_BITS) | word) >> 7) & LOW_BITS;
}

static int64_t count_portable(const uint8_t *mask, int64_t length) {
    int64_t count = 0;
    int64_t at = 0;
    for (; at + 8 <= length; at += 8) count += (int64_t)(nonzero_bytes(mask + at) * LOW_BITS >> 56);
    for (; at < length; at++) count += mask[at] != 0;
    return count;
}

// Carries on from position `at` with `found` so far. The mask may have changed since it was
// counted, so every compaction stops at `count`.
static int64_t compact_rest(const uint8_t *mask, int64_t at, int64_t length, int64_t found,
                            int64_t count, int64_t *positions) {
    while (at < length && found < count) {
        int64_t end = at + 8 <= length ? at + 8 : length;
        if (end - at == 8 && !nonzero_bytes(mask + at)) at = end;
        for (; at < end; at++) {
            positions[found] = at;
            found += mask[at] != 0;
        }
    }
    return found < count ? found : count;
}

static int64_t compact_portable(const uint8_t *mask, int64_t length, int64_t count,
                                int64_t *positions) {
    return compact_rest(mask, 0, length, 0, count, positions);
}

static void stream_portable(char *to, const char *from, size_t length) { memcpy(to, from, length); }
static void fence_portable(void) {}

// Whole cache lines of each target, between a head and a tail that overlap them.
static inline __attribute__((always_inline)) void
copy_abreast(const struct abreast *runs, size_t length, void (*move_line)(char *, const char *)) {
    struct abreast lines;
    for (int run = 0; run < ABREAST; run++) {
        size_t head = -(uintptr_t)runs->to[run] % 64;
        lines.to[run] = runs->to[run] + head;
        lines.from[run] = runs->from[run] + head;
        move_line(runs->to[run], runs->from[run]);
    }
    size_t tail = length - LEAST_ABREAST;
    size_t wrap = runs->repeats ? 63 : SIZE_MAX;
    for (size_t at = 0; at <= tail; at += 64)
#pragma GCC unroll 4
        for (int run = 0; run < ABREAST; run++)
            move_line(lines.to[run] + at, lines.from[run] + (at & wrap));
    for (int run = 0; run < ABREAST; run++)
        for (size_t at = tail; at < length; at += 64)
            move_line(runs->to[run] + at, runs->from[run] + (at & wrap));
}

static void move_portable(char *to, const char *from) { memcpy(to, from, 64); }

static void copy_portable(const struct abreast *runs, size_t length) {
    copy_abreast(runs, length, move_portable);
}

// All stores but the first and the last are aligned.
#define FILL_VECTORS(bytes)                                                                        \
    char __attribute__((vector_size(bytes))) vector;                                               \
    size_t at = -(uintptr_t)to % sizeof vector;                                                    \
    memcpy(to, pattern, sizeof vector);                                                            \
    memcpy(&vector, pattern + at, sizeof vector);                                                  \
    _Pragma("GCC unroll 4") for (; at + sizeof vector <= length; at += sizeof vector)              \
        memcpy(to + at, &vector, sizeof vector);                                                   \
    memcpy(to + length - sizeof vector, pattern + length % sizeof vector, sizeof vector)

static void fill_portable(char *to, const char *pattern, size_t length) { FILL_VECTORS(16); }

static bool convert_portable(tensord_dtype to_dtype, char *to, tensord_dtype from_dtype,
                             const char *from, int64_t count) {
    return convert_in_loops(to_dtype, to, from_dtype, from, count);
}

static const struct isa portable = {"portable",      {count_portable, compact_portable},
                                    copy_portable,   stream_portable,
                                    fence_portable,  fill_portable,
                                    convert_portable};

#if defined(__x86_64__)
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2,bmi,popcnt")))
#define AVX512 __attribute__((target("avx512f,avx512bw,bmi,popcnt")))

AVX2 static uint64_t bits_avx2(const uint8_t *mask) {
    __m256i low = _mm256_cmpeq_epi8(_mm256_loadu_si256((const void *)mask), _mm256_setzero_si256());
    __m256i high =
        _mm256_cmpeq_epi8(_mm256_loadu_si256((const void *)(mask + 32)), _mm256_setzero_si256());
    return ~((uint32_t)_mm256_movemask_epi8(low) | (uint64_t)_mm256_movemask_epi8(high) << 32);
}

AVX2 static int64_t count_avx2(const uint8_t *mask, int64_t length) {
    int64_t count = 0;
    int64_t at = 0;
    for (; at + 64 <= length; at += 64) count += __builtin_popcountll(bits_avx2(mask + at));
    return count + count_portable(mask + at, length - at);
}

// Writes in groups of eight whatever the number of bits, which spares most mispredictions.
AVX2 static int64_t compact_avx2(const uint8_t *mask, int64_t length, int64_t count,
                                 int64_t *positions) {
    int64_t found = 0;
    int64_t at = 0;
    for (; at + 64 <= length && found < count; at += 64) {
        uint64_t bits = bits_avx2(mask + at);
        int64_t *next = positions + found;
        found += __builtin_popcountll(bits);
        while (bits)
            for (int bit = 0; bit < 8; bit++, bits &= bits - 1)
                *next++ = at + (int64_t)_tzcnt_u64(bits);
    }
    return compact_rest(mask, at, length, found, count, positions);
}

AVX512 static int64_t compact_avx512(const uint8_t *mask, int64_t length, int64_t count,
                                     int64_t *positions) {
    int64_t found = 0;
    int64_t at = 0;
    for (; at + 64 <= length && found < count; at += 64) {
        __m512i bytes = _mm512_loadu_si512(mask + at);
        uint64_t bits = _mm512_test_epi8_mask(bytes, bytes);
        if (!bits) continue;
        __m512i next =
            _mm512_add_epi64(_mm512_set1_epi64(at), _mm512_set_epi64(7, 6, 5, 4, 3, 2, 1, 0));
        for (int group = 0; group < 8; group++, bits >>= 8) {
            _mm512_storeu_si512(positions + found,
                                _mm512_maskz_compress_epi64((__mmask8)bits, next));
            found += __builtin_popcount((uint8_t)bits);
            next = _mm512_add_epi64(next, _mm512_set1_epi64(8));
        }
    }
    return compact_rest(mask, at, length, found, count, positions);
}

// The hardware's own prefetcher leaves a tenth of the bandwidth unused, and so does reading
// only one place at a time.
enum { STREAM_AHEAD = 1024, STREAM_HALVES_FROM = 8192 };

// Streaming stores pay only on whole cache lines, so the ragged ends are copied plainly.
#define STREAM_LINES(copy_line)                                                                    \
    size_t head = -(uintptr_t)to % 64 < length ? -(uintptr_t)to % 64 : length;                     \
    memcpy(to, from, head);                                                                        \
    size_t at = head;                                                                              \
    size_t half = length < STREAM_HALVES_FROM ? 0 : (length - head) / 128 * 64;                    \
    for (; at < head + half; at += 64) {                                                           \
        size_t ahead = at + STREAM_AHEAD < half ? at + STREAM_AHEAD : at;                          \
        __builtin_prefetch(from + ahead);                                                          \
        __builtin_prefetch(from + ahead + half);                                                   \
        copy_line(to + at, from + at);                                                             \
        copy_line(to + at + half, from + at + half);                                               \
    }                                                                                              \
    for (at += half; at + 64 <= length; at += 64) {                                                \
        __builtin_prefetch(from + (at + STREAM_AHEAD < length ? at + STREAM_AHEAD : at));          \
        copy_line(to + at, from + at);                                                             \
    }                                                                                              \
    memcpy(to + at, from + at, length - at)

AVX2 static void line_avx2(char *to, const char *from) {
    _mm256_stream_si256((void *)to, _mm256_loadu_si256((const void *)from));
    _mm256_stream_si256((void *)(to + 32), _mm256_loadu_si256((const void *)(from + 32)));
}
AVX2 static void stream_avx2(char *to, const char *from, size_t length) { STREAM_LINES(line_avx2); }

AVX512 static void line_avx512(char *to, const char *from) {
    _mm512_stream_si512((void *)to, _mm512_loadu_si512(from));
}
AVX512 static void stream_avx512(char *to, const char *from, size_t length) {
    STREAM_LINES(line_avx512);
}

AVX2 static void move_avx2(char *to, const char *from) {
    _mm256_storeu_si256((void *)to, _mm256_loadu_si256((const void *)from));
    _mm256_storeu_si256((void *)(to + 32), _mm256_loadu_si256((const void *)(from + 32)));
}
AVX2 static void copy_avx2(const struct abreast *runs, size_t length) {
    copy_abreast(runs, length, move_avx2);
}

AVX2 static void fill_avx2(char *to, const char *pattern, size_t length) { FILL_VECTORS(32); }

AVX2 static bool convert_avx2(tensord_dtype to_dtype, char *to, tensord_dtype from_dtype,
                              const char *from, int64_t count) {
    return convert_in_loops(to_dtype, to, from_dtype, from, count);
}

static void fence_x86(void) { _mm_sfence(); }

static const struct isa avx2 = {
    "avx2", {count_avx2, compact_avx2}, copy_avx2, stream_avx2, fence_x86, fill_avx2, convert_avx2};
static const struct isa avx512 = {
    "avx512",    {count_avx2, compact_avx512}, copy_avx2, stream_avx512, fence_x86, fill_avx2,
    convert_avx2};

const struct isa *const *isa_supported(void) {
    static const struct isa *const all[] = {&avx512, &avx2, &portable, NULL};
    if (__builtin_cpu_supports("avx512bw")) return all;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") ? all + 1 : all + 2;
}
#else
const struct isa *const *isa_supported(void) {
    static const struct isa *const all[] = {&portable, NULL};
    return all;
}
#endif
