#include "shm/transpose.h"

#include <string.h>

enum { VECTOR = 16, TILE = 64 }; // bytes; elements along the target

typedef uint8_t vector __attribute__((vector_size(VECTOR)));

#define INLINE static inline __attribute__((always_inline))

// Interleaves the elements of the first or second halves of two vectors. With a constant `width`
// that is one instruction.
INLINE vector zip(vector a, vector b, int width, int half) {
#define PICK(at)                                                                                   \
    (uint8_t)(half * 8 + (at) / width / 2 * width + (at) % width + (at) / width % 2 * VECTOR)
#define PICK_4(at) PICK(at), PICK((at) + 1), PICK((at) + 2), PICK((at) + 3)
    vector picks = {PICK_4(0), PICK_4(4), PICK_4(8), PICK_4(12)};
#ifdef __clang__
    vector zipped = {0};
    for (int at = 0; at < VECTOR; at++)
        zipped[at] = picks[at] < VECTOR ? a[picks[at]] : b[picks[at] - VECTOR];
    return zipped;
#else
    return __builtin_shuffle(a, b, picks);
#endif
}

// A square of n vectors is transposed by log n perfect shuffles.
INLINE void transpose_square(char *to, int64_t to_step, const char *from, int64_t from_step,
                             int width) {
    int count = VECTOR / width;
    vector square[VECTOR];
    vector shuffled[VECTOR];
#pragma GCC unroll 16
    for (int at = 0; at < count; at++) memcpy(&square[at], from + at * from_step, VECTOR);
#pragma GCC unroll 4
    for (int round = 1; round < count; round *= 2) {
#pragma GCC unroll 16
        for (int at = 0; at < count; at++)
            shuffled[at] = zip(square[at / 2], square[(at + count) / 2], width, at % 2);
#pragma GCC unroll 16
        for (int at = 0; at < count; at++) square[at] = shuffled[at];
    }
#pragma GCC unroll 16
    for (int at = 0; at < count; at++) memcpy(to + at * to_step, &square[at], VECTOR);
}

// A square that would pass an edge moves back, and writes some elements again.
INLINE void transpose_all(char *to, const char *from, struct axis across, struct axis along,
                          int width) {
    int count = VECTOR / width;
    for (int64_t tile = 0; tile < along.size; tile += TILE)
        for (int64_t turn = 0; turn < across.size; turn += count) {
            int64_t row = turn + count > across.size ? across.size - count : turn;
            for (int64_t at = tile; at < tile + TILE && at < along.size; at += count) {
                int64_t column = at + count > along.size ? along.size - count : at;
                transpose_square(to + row * across.to + column * width, across.to,
                                 from + column * along.from + row * width, along.from, width);
            }
        }
}

bool transpose_fits(int64_t width, const struct axis *across, const struct axis *along) {
    return width < VECTOR && VECTOR % width == 0 && across->from == width && along->to == width &&
           across->size * width >= VECTOR && along->size * width >= VECTOR;
}

void transpose(char *to, const char *from, const struct axis *across, const struct axis *along) {
    if (along->to == 1) transpose_all(to, from, *across, *along, 1);
    else if (along->to == 2) transpose_all(to, from, *across, *along, 2);
    else if (along->to == 4) transpose_all(to, from, *across, *along, 4);
    else transpose_all(to, from, *across, *along, 8);
}
