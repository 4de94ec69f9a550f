#include "shm/lines.h"

#include <string.h>

#include "shm/convert.h"

enum {
    PREFETCH_ROWS = 32,       // about as many misses as a core keeps in flight
    PREFETCH_DISTANCE = 4096, // in bytes of wide rows
    PREFETCH_WHOLE = 2048,    // a row up to this is over before the hardware notices it
    PREFETCH_HEAD = 256,      // of a longer one; the hardware follows from there
};

#define INLINE static inline __attribute__((always_inline))

// `bound` is a constant: the width itself, or with `ragged` the power of two below it. A last move
// that overlaps then covers any width without a call.
INLINE void copy_run(char *to, const char *from, int64_t width, int64_t bound, bool ragged) {
    int64_t move = bound < 16 ? bound : 16;
    memcpy(to, from, (size_t)bound);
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

static void wide_line(const struct line *line) {
    int64_t ahead = 1 + PREFETCH_DISTANCE / line->width;
    int64_t head = line->width <= PREFETCH_WHOLE ? line->width : PREFETCH_HEAD;
    for (int64_t at = 0; at < line->count; at++) {
        if (line->rows && at + ahead < line->count)
            for (int64_t offset = 0; offset < head; offset += 64)
                __builtin_prefetch(line->from + line->rows[at + ahead] * line->from_row + offset);
        int64_t row = line->rows ? line->rows[at] : 0;
        char *to = line->to + at * line->to_step + row * line->to_row;
        const char *from = line->from + at * line->from_step + row * line->from_row;
        if (line->streaming && line->width >= STREAM_MIN_WIDTH)
            line->streaming->stream(to, from, (size_t)line->width);
        else memcpy(to, from, (size_t)line->width);
    }
}

// Repeats one narrow run over contiguous memory.
static void fill_line(const struct line *line) {
    int64_t length = line->count * line->width;
    bool fits_vector = !line->streaming && 16 % line->width == 0 && length >= FILL_PATTERN;
    int64_t most = fits_vector ? FILL_PATTERN : PATTERN_BYTES;
    char pattern[PATTERN_BYTES];
    int64_t filled = line->width;
    memcpy(pattern, line->from, (size_t)filled);
    for (; filled < length && 2 * filled <= most; filled *= 2)
        memcpy(pattern + filled, pattern, (size_t)filled);
    if (fits_vector) {
        isa_best()->fill(line->to, pattern, (size_t)length);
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
        line->count > 16) {
        fill_line(line);
        return;
    }
#define WIDTHS_FROM(bound)                                                                         \
    if (width == (bound)) narrow_line(*line, bound, false);                                        \
    else if (width < INT64_C(2) * (bound)) narrow_line(*line, bound, true);                        \
    else
    WIDTHS_FROM(1)
    WIDTHS_FROM(2)
    WIDTHS_FROM(4)
    WIDTHS_FROM(8)
    WIDTHS_FROM(16)
    WIDTHS_FROM(32)
    WIDTHS_FROM(64)
    WIDTHS_FROM(128)
    wide_line(line);
#undef WIDTHS_FROM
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
