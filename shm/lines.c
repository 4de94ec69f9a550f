#include "shm/lines.h"

#include <string.h>

#include "shm/convert.h"

enum {
    PREFETCH_ROWS = 32,       // about as many misses as a core keeps in flight
    PREFETCH_DISTANCE = 4096, // in bytes of wide rows
    PREFETCH_WHOLE = 2048,    // a row up to this is over before the hardware notices it
    PREFETCH_HEAD = 256,      // of a longer one; the hardware follows from there
    ABREAST_FROM = 2049,      // wide rows are copied several at a time
    PIECES_FROM = 16 << 10,   // and so are the pieces of one run
};

#define INLINE static inline __attribute__((always_inline))

// `bound` is a constant: the width itself, or with `ragged` the power of two below it. A last move
// that overlaps then covers any width without a call.
INLINE void copy_run(char *to, const char *from, int64_t width, int64_t bound, bool ragged) {
    int64_t move = bound < 16 ? bound : 16;
#pragma GCC unroll 8
    for (int64_t at = 0; at < bound; at += move) memcpy(to + at, from + at, (size_t)move);
    if (!ragged) return;
    for (int64_t at = bound; bound > move && at + move < width; at += move)
        memcpy(to + at, from + at, (size_t)move);
    memcpy(to + width - move, from + width - move, (size_t)move);
}

INLINE void prefetch_run(const char *at, int64_t width, int64_t bound, bool ragged) {
    for (int64_t offset = 0; offset < bound; offset += 64) __builtin_prefetch(at + offset);
    if (ragged && bound >= 64)
        for (int64_t offset = bound; offset < width; offset += 64) __builtin_prefetch(at + offset);
    if (ragged || bound > 16) __builtin_prefetch(at + width - 1);
}

INLINE void narrow_line(struct line line, int64_t bound, bool ragged) {
    int64_t width = ragged ? line.width : bound;
    if (!line.rows && !line.from_step && !ragged && bound <= 16) {
        char value[128]; // in a register, since no store can change it
        memcpy(value, line.from, (size_t)bound);
#pragma GCC unroll 8
        for (int64_t at = 0; at < line.count; at++)
            memcpy(line.to + at * line.to_step, value, (size_t)bound);
        return;
    }
    if (!line.rows) {
#pragma GCC unroll 4
        for (int64_t at = 0; at < line.count; at++)
            copy_run(line.to + at * line.to_step, line.from + at * line.from_step, width, bound,
                     ragged);
        return;
    }
    const char *indexed = line.to_row ? line.to : line.from;
    int64_t stride = line.to_row ? line.to_row : line.from_row;
    for (int64_t at = 0; at < PREFETCH_ROWS && at < line.count; at++)
        prefetch_run(indexed + line.rows[at] * stride, width, bound, ragged);
    for (int64_t at = 0; at < line.count; at++) {
        if (at + PREFETCH_ROWS < line.count)
            prefetch_run(indexed + line.rows[at + PREFETCH_ROWS] * stride, width, bound, ragged);
        int64_t row = line.rows[at];
        copy_run(line.to + at * line.to_step + row * line.to_row,
                 line.from + at * line.from_step + row * line.from_row, width, bound, ragged);
    }
}

// A function for each power of two. As branches of one, the compiler takes the later ones for rare,
// and makes them small instead of fast.
#define NARROW_BOUNDS(X) X(1) X(2) X(4) X(8) X(16) X(32) X(64) X(128)
#define NARROW_LINE(bound)                                                                         \
    static void line_from_##bound(const struct line *line) {                                       \
        if (line->width == (bound)) narrow_line(*line, bound, false);                              \
        else if ((bound) > 1) narrow_line(*line, bound, true);                                     \
    }
NARROW_BOUNDS(NARROW_LINE)

#define NARROW_NAME(bound) line_from_##bound,
static void (*const narrow_lines[])(const struct line *line) = {NARROW_BOUNDS(NARROW_NAME)};
enum { NARROW_LIMIT = 1 << sizeof narrow_lines / sizeof *narrow_lines };

// The pieces lie an odd number of cache lines apart, so that they do not compete for one set. They
// overlap a little, so that nothing is left over.
static void copy_in_pieces(char *to, const char *from, size_t length, bool repeats) {
    size_t step = ((length / ABREAST / 64 - 1) | 1) * 64;
    struct abreast pieces = {.repeats = repeats};
    for (size_t at = 0; at < ABREAST; at++) {
        pieces.to[at] = to + at * step;
        pieces.from[at] = repeats ? from : from + at * step;
    }
    isa_best()->copy(&pieces, length - (ABREAST - 1) * step);
}

void run_copy(char *to, const char *from, size_t length) {
    if (length < PIECES_FROM) memcpy(to, from, length);
    else copy_in_pieces(to, from, length, false);
}

static void run_fill(char *to, const char *pattern, size_t length) {
    if (length < PIECES_FROM) isa_best()->fill(to, pattern, length);
    else copy_in_pieces(to, pattern, length, true);
}

// Finds run `at` of a wide line, and prefetches a later one.
INLINE void approach_run(const struct line *line, int64_t at, int64_t ahead, char **to,
                         const char **from) {
    int64_t head = line->width <= PREFETCH_WHOLE ? line->width : PREFETCH_HEAD;
    if (line->rows && at + ahead < line->count)
        for (int64_t offset = 0; offset < head; offset += 64)
            __builtin_prefetch(line->from + line->rows[at + ahead] * line->from_row + offset);
    int64_t row = line->rows ? line->rows[at] : 0;
    *to = line->to + at * line->to_step + row * line->to_row;
    *from = line->from + at * line->from_step + row * line->from_row;
}

static void wide_line(const struct line *line) {
    size_t width = (size_t)line->width;
    bool streams = line->streaming && width >= STREAM_MIN_WIDTH;
    int64_t ahead = 1 + PREFETCH_DISTANCE / line->width;
    int64_t at = 0;
    struct abreast runs = {.repeats = line->repeats};
    while (!streams && width >= ABREAST_FROM && at + ABREAST <= line->count) {
        for (int run = 0; run < ABREAST; run++)
            approach_run(line, at++, ahead + ABREAST - 1, &runs.to[run], &runs.from[run]);
        isa_best()->copy(&runs, width);
    }
    for (; at < line->count; at++) {
        approach_run(line, at, ahead, runs.to, runs.from);
        if (streams) line->streaming->stream(*runs.to, *runs.from, width);
        else if (line->repeats) run_fill(*runs.to, *runs.from, width);
        else run_copy(*runs.to, *runs.from, width);
    }
}

// Repeats one narrow run over contiguous memory.
static void fill_line(const struct line *line) {
    int64_t length = line->count * line->width;
    bool fits_vector = !line->streaming && 16 % line->width == 0 && length >= FILL_PATTERN;
    int64_t most = length < PIECES_FROM ? FILL_PATTERN : REPEATED_BYTES;
    if (!fits_vector) most = PATTERN_BYTES;
    char pattern[PATTERN_BYTES];
    int64_t filled = line->width;
    memcpy(pattern, line->from, (size_t)filled);
    for (; filled < length && 2 * filled <= most; filled *= 2)
        memcpy(pattern + filled, pattern, (size_t)filled);
    if (fits_vector) {
        run_fill(line->to, pattern, (size_t)length);
        return;
    }
    for (int64_t done = 0; done < length; done += filled) {
        size_t part = (size_t)(filled < length - done ? filled : length - done);
        if (line->streaming) line->streaming->stream(line->to + done, pattern, part);
        else memcpy(line->to + done, pattern, part);
    }
}

void line_copy(const struct line *line) {
    int64_t width = line->width;
    if (!line->rows && !line->from_step && line->to_step == width && width <= 16 &&
        line->count > 16)
        fill_line(line);
    else if (width >= NARROW_LIMIT) wide_line(line);
    else if (width) narrow_lines[63 - __builtin_clzll((uint64_t)width)](line);
}

static void convert_line(tensord_dtype to, tensord_dtype from, struct line line) {
    if (!line.from_step && !line.from_row) { // one value, converted once
        char value[16];
        convert(to, value, 0, from, line.from, 0, 1);
        line.from = value;
        line_copy(&line);
    } else if (!line.rows) {
        convert(to, line.to, line.to_step, from, line.from, line.from_step, line.count);
    } else {
        for (int64_t at = 0; at < line.count; at++)
            convert(to, line.to + at * line.to_step + line.rows[at] * line.to_row, 0, from,
                    line.from + at * line.from_step + line.rows[at] * line.from_row, 0, 1);
    }
}

void line_move(tensord_dtype to, tensord_dtype from, const struct line *line) {
    if (to == from) line_copy(line);
    else convert_line(to, from, *line);
}
