#include "shm/kernel.h"

#include <sched.h>
#include <string.h>

#include "shm/lines.h"
#include "shm/transpose.h"

enum {
    PART_COST = 256 << 10,       // what one thread takes at a time
    LEAST_CUT = 8192,            // of a run that threads share
    STREAM_FROM = 32 << 20,      // results this large would only evict the cache
    STREAM_ROWS_FROM = 16 << 20, // see least_streamed
    STREAM_FILL_FROM = 64 << 20, // a fill has no source there, and cached stores are twice as fast
    WIDE = 256,                  // from here a run is worth a call
    SHORT_LINE = 16,             // runs that cost less than starting their line
    TILE_RUNS = 128,             // whose cache lines stay in the first level
};

// A job's loops, or a share of them.
struct nest {
    const struct job *job;
    char *to;
    const char *from;
    const int64_t *rows;
    int64_t width;
    tensord_dtype from_dtype;
    const struct isa *streaming;
    bool repeats;
    int count;
    struct axis axes[TENSORD_MAX_DIMS];
};

// How far into a nest a loop has come: in bytes, and along the rows.
struct place {
    int64_t to, from, row;
};

static struct place advanced(struct place place, const struct axis *axis, int64_t turns) {
    return (struct place){place.to + turns * axis->to, place.from + turns * axis->from,
                          place.row + turns * axis->row};
}

static void run_line(const struct nest *nest, struct place place, const struct axis *axis,
                     int64_t count) {
    const struct job *job = nest->job;
    struct line line = {nest->to + place.to, nest->from + place.from, count, nest->width, axis->to,
                        axis->from};
    if (nest->width * (axis->to == nest->width ? count : 1) >= STREAM_MIN_WIDTH)
        line.streaming = nest->streaming;
    line.repeats = nest->repeats;
    if (axis->row) {
        line.rows = nest->rows + place.row;
        line.to_row = job->to_row;
        line.from_row = job->from_row;
    } else if (nest->rows) {
        line.to += nest->rows[place.row] * job->to_row;
        line.from += nest->rows[place.row] * job->from_row;
    }
    line_move(job->to.dtype, nest->from_dtype, &line);
}

// The last two loops. Where the inner one is short, or jumps about in the source, they go in tiles,
// so that lines are long and each cache line is fetched once.
static void run_plane(const struct nest *nest, struct place place) {
    const struct axis *across = &nest->axes[nest->count - 2];
    const struct axis *along = across + 1;
    if (nest->job->to.dtype == nest->from_dtype && !along->row && !across->row &&
        transpose_fits(nest->width, across, along)) {
        int64_t row = nest->rows ? nest->rows[place.row] : 0;
        transpose(nest->to + place.to + row * nest->job->to_row,
                  nest->from + place.from + row * nest->job->from_row, across, along);
        return;
    }
    int64_t tile = along->size;
    bool transposes = job_source_stride(nest->job, across) &&
                      job_source_stride(nest->job, across) < job_source_stride(nest->job, along);
    if (nest->width < WIDE && across->row <= !along->row &&
        (transposes || along->size < SHORT_LINE)) {
        tile = TILE_RUNS;
        if (across->size > along->size && along->size < (across->row ? SHORT_LINE : TILE_RUNS / 2))
            along = across++;
    }
    for (int64_t first = 0; first < along->size; first += tile)
        for (int64_t turn = 0; turn < across->size; turn++)
            run_line(nest, advanced(advanced(place, along, first), across, turn), along,
                     least(tile, along->size - first));
}

static void run_loops(const struct nest *nest, int depth, struct place place) {
    const struct axis *axis = &nest->axes[depth];
    if (!nest->count) run_line(nest, place, &(struct axis){1}, 1);
    else if (nest->count == 1) run_line(nest, place, axis, axis->size);
    else if (depth == nest->count - 2) run_plane(nest, place);
    else
        for (int64_t turn = 0; turn < axis->size; turn++)
            run_loops(nest, depth + 1, advanced(place, axis, turn));
}

static bool is_fill(const struct job *job) {
    for (int at = 0; at < job->axis_count; at++)
        if (job_source_stride(job, &job->axes[at])) return false;
    return job->axis_count && !job->from_row;
}

static bool can_repeat(const struct nest *nest) {
    return !nest->streaming && 16 % nest->width == 0;
}

static bool fills_rows(const struct nest *nest) {
    if (nest->count < 2 || !is_fill(nest->job)) return false;
    const struct axis *last = &nest->axes[nest->count - 1];
    return !last->row && last->to == nest->width &&
           (can_repeat(nest) || last->size * nest->width <= PATTERN_BYTES);
}

// Filling rows with one value would start a line for each. This fills one row, or the start of one,
// and copies that.
static void fill_by_rows(struct nest nest) {
    char row[PATTERN_BYTES];
    int64_t count = nest.axes[--nest.count].size;
    nest.repeats = can_repeat(&nest) && count * nest.width > REPEATED_BYTES;
    line_move(nest.job->to.dtype, nest.from_dtype,
              &(struct line){row, nest.from, nest.repeats ? REPEATED_BYTES / nest.width : count,
                             nest.width, nest.width});
    nest.from = row;
    nest.from_dtype = nest.job->to.dtype;
    nest.width *= count;
    run_loops(&nest, 0, (struct place){0});
}

// A share of a job: some turns of one loop, or if `axis` is past the last, some bytes of each run.
struct part {
    const struct job *job;
    int axis;
    int64_t first, count;
};

// A result's memory has usually been used just before. Rows that are written in place have not, and
// short ones end before the prefetchers have got ahead.
static int64_t least_streamed(const struct job *job) {
    if (is_fill(job)) return STREAM_FILL_FROM;
    return !job->to.output && job->width < LEAST_CUT ? STREAM_ROWS_FROM : STREAM_FROM;
}

// `bytes` is what the whole plan writes.
static void run_part(const struct part *part, int64_t bytes) {
    const struct job *job = part->job;
    struct nest nest; // its axes are many, and few are used
    struct place start = {part->first, part->first};
    nest.width = part->count;
    nest.count = job->axis_count;
    memcpy(nest.axes, job->axes, (size_t)job->axis_count * sizeof *job->axes);
    if (part->axis < job->axis_count) {
        start = advanced((struct place){0}, &job->axes[part->axis], part->first);
        nest.width = job->width;
        nest.axes[part->axis].size = part->count;
    }
    nest.job = job;
    nest.repeats = false;
    nest.to = side_start(&job->to) + start.to;
    nest.from = side_start(&job->from) + start.from;
    nest.rows = job->rows ? job->rows + start.row : NULL;
    nest.from_dtype = job->from.dtype;
    bool streams = bytes >= STREAM_ROWS_FROM && bytes >= least_streamed(job);
    nest.streaming = streams ? isa_best() : NULL;
    if (fills_rows(&nest)) fill_by_rows(nest);
    else run_loops(&nest, 0, (struct place){0});
    if (streams) nest.streaming->fence();
}

// The fewest turns of a loop that a part takes, so that it has whole cache lines on both sides.
static int64_t least_turns(const struct axis *axis) {
    int64_t to = axis->to ? llabs(axis->to) : WIDE;
    return (WIDE - 1) / least(to, axis->from ? llabs(axis->from) : WIDE) + 1;
}

// The outermost loop that gives `wanted` parts, or else the one that gives most. A scatter's rows
// stay together, so that the last of several writes to one row wins.
static int axis_to_cut(const struct job *job, int64_t wanted) {
    int best = job->axis_count;
    int64_t most = job->width / LEAST_CUT;
    for (int at = job->axis_count - 1; at >= 0; at--) {
        const struct axis *axis = &job->axes[at];
        int64_t parts = axis->size / least_turns(axis);
        if ((job->to_row && axis->row) || parts < least(most, wanted)) continue;
        best = at;
        most = parts;
    }
    return best;
}

// Lists the parts of a job, or with NULL only counts them.
static int64_t cut_job(const struct job *job, struct part *parts) {
    int64_t wanted = job->runs * job->run_cost / PART_COST + 1;
    int axis = axis_to_cut(job, wanted);
    int64_t size = axis < job->axis_count ? job->axes[axis].size : job->width;
    int64_t unit = axis < job->axis_count ? least_turns(&job->axes[axis]) : LEAST_CUT;
    int64_t each = ((size - 1) / wanted / unit + 1) * unit;
    int64_t count = (size - 1) / each + 1;
    for (int64_t at = 0; parts && at < count; at++)
        parts[at] = (struct part){job, axis, at * each, least(each, size - at * each)};
    return count;
}

struct shares {
    const struct part *parts;
    int64_t bytes;
    atomic_int_fast64_t front, back;
};

// Neighbouring CPUs start from opposite ends. Each then reads in long stretches, and finds memory
// that it wrote last time in its own cache.
static void run_share(void *context, int64_t turn) {
    (void)turn;
    struct shares *shares = context;
    run_part(&shares->parts[sched_getcpu() % 2 ? --shares->back : shares->front++], shares->bytes);
}

void kernel_run(const struct plan *plan, struct runner *runner) {
    int64_t count = 0;
    if (runner && !plan->serial && plan->cost >= runner->least_cost)
        for (const struct job *job = plan->jobs.first; job; job = job->next)
            count += cut_job(job, NULL);
    AUTO_FREE struct part *parts = count ? malloc((size_t)count * sizeof *parts) : NULL;
    if (parts) {
        count = 0;
        for (const struct job *job = plan->jobs.first; job; job = job->next)
            count += cut_job(job, parts + count);
        parallel_for(runner, count, run_share, &(struct shares){parts, plan->bytes, 0, count});
        return;
    }
    for (const struct job *job = plan->jobs.first; job; job = job->next) {
        struct part part = {job, job->axis_count, 0, job->width};
        if (job->axis_count || job->rows || plan->bytes >= STREAM_FROM ||
            job->to.dtype != job->from.dtype)
            run_part(&part, plan->bytes);
        else run_copy(side_start(&job->to), side_start(&job->from), (size_t)job->width);
    }
}
