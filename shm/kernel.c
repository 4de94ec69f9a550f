#include "shm/kernel.h"

#include <string.h>

#include "shm/convert.h"

enum {
    PART_COST = 512 << 10,  // what one thread takes at a time
    STREAM_FROM = 16 << 20, // results this large would only evict the cache
    STREAM_MIN_WIDTH = 512, // narrower runs are mostly partial cache lines
    PATTERN_BYTES = 8192,   // of a fill; stays in the first-level cache
    PREFETCH_ROWS = 32,     // about as many misses as a core keeps in flight
    PREFETCH_BYTES = 2048,  // of a wide row; the hardware follows from there
};

#define INLINE static inline __attribute__((always_inline))

// The innermost loop of a job.
struct line {
    char *to;
    const char *from;
    int64_t count, width;
    int64_t to_step, from_step;
    const int64_t *rows; // if set, one side moves by these and not by its step
    int64_t to_row, from_row;
    const struct isa *streaming;
};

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
    int64_t head = line->width < PREFETCH_BYTES ? line->width : PREFETCH_BYTES;
    int64_t ahead = 1 + 2 * (int64_t)PREFETCH_BYTES / line->width;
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
    if (!line->streaming && memcmp(line->from, line->from + 1, (size_t)line->width - 1) == 0) {
        memset(line->to, *line->from, (size_t)length);
        return;
    }
    char pattern[PATTERN_BYTES];
    int64_t filled = line->width;
    memcpy(pattern, line->from, (size_t)filled);
    for (; filled < length && 2 * filled <= PATTERN_BYTES; filled *= 2)
        memcpy(pattern + filled, pattern, (size_t)filled);
    for (int64_t done = 0; done < length; done += filled) {
        size_t part = (size_t)(filled < length - done ? filled : length - done);
        if (line->streaming) line->streaming->stream(line->to + done, pattern, part);
        else memcpy(line->to + done, pattern, part);
    }
}

static void copy_line(const struct line *line) {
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

void kernel_copy(char *to, int64_t to_step, const char *from, int64_t from_step, int64_t count,
                 int64_t width) {
    copy_line(&(struct line){to, from, count, width, to_step, from_step});
}

static void convert_line(const struct job *job, struct line line) {
    tensord_dtype to = job->to.dtype;
    tensord_dtype from = job->from.dtype;
    if (!line.from_step && !line.from_row) { // one value, converted once
        char value[16];
        convert(to, value, 0, from, line.from, 0, 1);
        line.from = value;
        copy_line(&line);
    } else if (!line.rows) {
        convert(to, line.to, line.to_step, from, line.from, line.from_step, line.count);
    } else {
        for (int64_t at = 0; at < line.count; at++)
            convert(to, line.to + at * line.to_step + line.rows[at] * line.to_row, 0, from,
                    line.from + at * line.from_step + line.rows[at] * line.from_row, 0, 1);
    }
}

static void move_line(const struct job *job, const struct line *line) {
    if (job->to.dtype == job->from.dtype) copy_line(line);
    else convert_line(job, *line);
}

// A share of a job: some of its runs, or some bytes of one.
struct part {
    const struct job *job;
    int64_t first, end;
    int64_t byte, width;
};

// Runs a line that starts `place` bytes, and rows, into the job.
static void run_line(const struct part *part, struct axis place, struct axis inner,
                     const struct isa *streaming) {
    const struct job *job = part->job;
    struct line line = {side_start(&job->to) + place.to + part->byte,
                        side_start(&job->from) + place.from + part->byte,
                        place.size,
                        part->width,
                        inner.to,
                        inner.from,
                        .streaming = streaming};
    if (part->width * (inner.to == part->width ? place.size : 1) < STREAM_MIN_WIDTH)
        line.streaming = NULL;
    if (inner.row) {
        line.rows = job->rows + place.row;
        line.to_row = job->to_row;
        line.from_row = job->from_row;
    } else if (job->rows) {
        line.to += job->rows[place.row] * job->to_row;
        line.from += job->rows[place.row] * job->from_row;
    }
    move_line(job, &line);
}

static void advance(struct axis *place, const struct axis *axis, int64_t turns) {
    place->to += turns * axis->to;
    place->from += turns * axis->from;
    place->row += turns * axis->row;
}

// Filling picked rows with one value would start a line for each row. This repeats the value over
// a whole row once, and scatters that.
static bool run_as_rows(const struct job *job) {
    const struct axis *axes = job->axes;
    if (job->axis_count != 2 || !job->to_row || axes[0].row != 1 || axes[0].to || axes[0].from ||
        axes[1].from || axes[1].row || axes[1].to != job->width ||
        axes[1].size * job->width > PATTERN_BYTES)
        return false;
    char row[PATTERN_BYTES];
    struct line line = {row, side_start(&job->from), axes[1].size, job->width, job->width};
    move_line(job, &line);
    copy_line(&(struct line){side_start(&job->to), row, axes[0].size, axes[1].size * job->width,
                             .rows = job->rows, .to_row = job->to_row});
    return true;
}

static void run_part(const struct part *part, const struct isa *streaming) {
    const struct job *job = part->job;
    struct axis place = {.size = 1};
    if (!job->axis_count) {
        run_line(part, place, place, streaming);
        return;
    }
    if (run_as_rows(job)) return;
    int last = job->axis_count - 1;
    int64_t turns[TENSORD_MAX_DIMS];
    int64_t rest = part->first;
    for (int at = last; at >= 0; rest /= job->axes[at--].size) {
        turns[at] = rest % job->axes[at].size;
        advance(&place, &job->axes[at], turns[at]);
    }
    for (int64_t left = part->end - part->first; left; left -= place.size) {
        place.size = job->axes[last].size - turns[last];
        if (place.size > left) place.size = left;
        run_line(part, place, job->axes[last], streaming);
        for (int at = last; at >= 0; at--) {
            if (at < last && ++turns[at] < job->axes[at].size) {
                advance(&place, &job->axes[at], 1);
                break;
            }
            advance(&place, &job->axes[at], at < last ? 1 - turns[at] : -turns[at]);
            turns[at] = 0;
        }
    }
}

static struct part whole(const struct job *job) {
    return (struct part){job, 0, job->runs, 0, job->width};
}

// Lists the parts of a job, or with NULL only counts them.
static int64_t cut_job(const struct job *job, struct part *parts) {
    // A scatter stays whole, so that the last of several writes to one row wins.
    if (job->to_row) {
        if (parts) *parts = whole(job);
        return 1;
    }
    int64_t runs = PART_COST / job->run_cost + 1;
    int64_t width = job->width < 2 * (int64_t)PART_COST ? job->width : PART_COST;
    int64_t count = 0;
    for (int64_t first = 0; first < job->runs; first += runs)
        for (int64_t byte = 0; byte < job->width; byte += width, count++)
            if (parts)
                parts[count] =
                    (struct part){job, first, first + runs < job->runs ? first + runs : job->runs,
                                  byte, byte + width < job->width ? width : job->width - byte};
    return count;
}

struct shares {
    const struct part *parts;
    const struct isa *streaming;
};

static void run_share(void *context, int64_t at) {
    const struct shares *shares = context;
    run_part(&shares->parts[at], shares->streaming);
    if (shares->streaming) shares->streaming->fence();
}

void kernel_run(const struct plan *plan, struct runner *runner) {
    const struct isa *streaming = plan->bytes >= STREAM_FROM ? isa_best() : NULL;
    int64_t count = 0;
    if (runner && !plan->serial && plan->cost >= 2 * (int64_t)PART_COST)
        for (const struct job *job = plan->jobs.first; job; job = job->next)
            count += cut_job(job, NULL);
    AUTO_FREE struct part *parts = count ? malloc((size_t)count * sizeof *parts) : NULL;
    if (parts) {
        count = 0;
        for (const struct job *job = plan->jobs.first; job; job = job->next)
            count += cut_job(job, parts + count);
        parallel_for(runner, count, run_share, &(struct shares){parts, streaming});
        return;
    }
    for (const struct job *job = plan->jobs.first; job; job = job->next) {
        struct part part = whole(job);
        if (job->axis_count || job->rows || streaming || job->to.dtype != job->from.dtype)
            run_part(&part, streaming);
        else memcpy(side_start(&job->to), side_start(&job->from), (size_t)job->width);
    }
    if (streaming) streaming->fence();
}
