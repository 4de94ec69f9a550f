#include "tensor/pyramid.h"

#include <string.h>

#include "tensor/random.h"

enum { LINE_BYTES = PYRAMID_FAN * sizeof(double), FAN_BITS = 3, DRAWN_AT_ONCE = 64 };

static int64_t parents_of(int64_t count) { return (count + PYRAMID_FAN - 1) / PYRAMID_FAN; }

tensord_status pyramid_init(struct pyramid *pyramid, int64_t count, bool sums) {
    *pyramid = (struct pyramid){sums, .count = count};
    int64_t lines = 2; // one for the top, and one to align by
    for (int64_t width = count; width > 1; width = parents_of(width)) lines += parents_of(width);
    char *memory = pyramid->memory = calloc((size_t)lines, LINE_BYTES);
    if (!memory) return FAIL_NOMEM();
    pyramid->levels[0] = (double *)(memory + (-(uintptr_t)memory & (LINE_BYTES - 1)));
    for (int64_t width = count; width > 1; width = parents_of(width), pyramid->top++)
        pyramid->levels[pyramid->top + 1] =
            pyramid->levels[pyramid->top] + parents_of(width) * PYRAMID_FAN;
    return TENSORD_OK;
}

void pyramid_free(struct pyramid *pyramid) { free(pyramid->memory); }

static inline double larger(double a, double b) { return a > b ? a : b; }

static inline double fold(bool sums, const double *line) {
    if (sums)
        return ((line[0] + line[1]) + (line[2] + line[3])) +
               ((line[4] + line[5]) + (line[6] + line[7]));
    return larger(larger(larger(line[0], line[1]), larger(line[2], line[3])),
                  larger(larger(line[4], line[5]), larger(line[6], line[7])));
}

void pyramid_rebuild(struct pyramid *pyramid) {
    int64_t width = pyramid->count;
    for (int level = 0; level < pyramid->top; level++) {
        width = parents_of(width);
        for (int64_t at = 0; at < width; at++)
            pyramid->levels[level + 1][at] =
                fold(pyramid->sums, pyramid->levels[level] + at * PYRAMID_FAN);
    }
}

tensord_status pyramid_grow(struct pyramid *pyramid, int64_t count, bool sums) {
    if (count <= pyramid->count) return TENSORD_OK;
    struct pyramid grown;
    TRY(pyramid_init(&grown, count, sums));
    if (pyramid->count) {
        memcpy(grown.levels[0], pyramid->levels[0], (size_t)pyramid->count * sizeof(double));
        pyramid_rebuild(&grown);
    }
    pyramid_free(pyramid);
    *pyramid = grown;
    return TENSORD_OK;
}

// A maximum mostly stays what it was, and then so do all above it.
void pyramid_set(struct pyramid *pyramid, int64_t position, double value) {
    for (int level = 0; pyramid->levels[level][position] != value; level++) {
        pyramid->levels[level][position] = value;
        if (level == pyramid->top) return;
        position >>= FAN_BITS;
        value = fold(pyramid->sums, pyramid->levels[level] + position * PYRAMID_FAN);
    }
}

// Level by level, so that no step waits for the one before. Near the top, all is less than each.
void pyramid_refold(struct pyramid *pyramid, int64_t count, const uint32_t *positions) {
    int64_t width = pyramid->count;
    for (int level = 0; level < pyramid->top; level++) {
        width = parents_of(width);
        for (int64_t at = 0; at < count && at < width; at++) {
            int64_t parent = width <= count ? at : (int64_t)positions[at] >> FAN_BITS * (level + 1);
            pyramid->levels[level + 1][parent] =
                fold(pyramid->sums, pyramid->levels[level] + parent * PYRAMID_FAN);
        }
    }
}

// The child that `*target` falls in, without a branch that depends on it.
static inline int descend(const double *line, double *target) {
    double before[PYRAMID_FAN] = {0};
    int child = 0;
    for (int at = 1; at < PYRAMID_FAN; at++) {
        before[at] = before[at - 1] + line[at - 1];
        child += before[at] <= *target;
    }
    while (child && line[child] == 0) child--; // rounding has carried it past the last
    *target -= before[child];
    return child;
}

// Level by level, so that the cache misses of many draws overlap.
void pyramid_draw(const struct pyramid *sums, uint64_t key, uint64_t first, int64_t count,
                  int64_t *drawn) {
    for (; count > 0; count -= DRAWN_AT_ONCE, first += DRAWN_AT_ONCE, drawn += DRAWN_AT_ONCE) {
        int length = count < DRAWN_AT_ONCE ? (int)count : DRAWN_AT_ONCE;
        double targets[DRAWN_AT_ONCE];
        for (int at = 0; at < length; at++) {
            targets[at] = random_fraction(random_at(key, first + (uint64_t)at)) * pyramid_top(sums);
            drawn[at] = 0;
        }
        for (int level = sums->top - 1; level >= 0; level--)
            for (int at = 0; at < length; at++) {
                drawn[at] *= PYRAMID_FAN;
                drawn[at] += descend(sums->levels[level] + drawn[at], &targets[at]);
                if (level) __builtin_prefetch(sums->levels[level - 1] + drawn[at] * PYRAMID_FAN);
            }
    }
}
