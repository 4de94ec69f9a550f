// Single operations on a stored TensorDict.
#include <stdio.h>
#include <string.h>

#include "bench/bench_c.h"

enum { WARM_UPS = 2, MIN_ROUNDS = 5, MAX_ROUNDS = 1001, SECONDS_PER_ROW = 1 };
#define SECONDS_PER_CELL 0.03

// Drawing arguments, which is not timed

static void draw_rows(const struct workload *w, struct input *in) { draw_runs(w, in, w->batch, 1); }

static void draw_range(const struct workload *w, struct input *in) {
    draw_runs(w, in, 1, w->batch);
}

static void draw_all(const struct workload *w, struct input *in) { draw_runs(w, in, 1, w->rows); }

static void draw_mask(const struct workload *w, struct input *in) {
    draw_runs(w, in, 0, 1);
    for (int64_t row = 0; row < w->rows; row++) {
        in->mask[row] = (double)random_bits() < w->density * 0x1p64;
        if (in->mask[row]) in->starts[in->count++] = row;
    }
}

static void draw_views(const struct workload *w, struct input *in, tensord_value *source,
                       int64_t count, int64_t length) {
    draw_runs(w, in, count, length);
    for (int i = 0; i < count; i++) {
        tensord_free(in->parts[i]);
        tensord_index range = TENSORD_SLICE(in->starts[i], in->starts[i] + length, 1);
        check(tensord_take(source, &range, 1, &in->parts[i]));
    }
}

static void draw_parts(const struct workload *w, struct input *in) {
    draw_views(w, in, w->stored, w->parts, w->part_rows);
}

static void draw_stored(const struct workload *w, struct input *in) {
    draw_views(w, in, w->stored, 1, w->batch);
}

static void draw_outside(const struct workload *w, struct input *in) {
    draw_views(w, in, w->local, 1, w->batch);
}

// The operations

static void gather(const struct workload *w, const struct input *in, struct output *out) {
    check(tensord_take(w->stored, &TENSORD_ROWS(in->starts, in->count), 1, &out->one));
}

static void mask(const struct workload *w, const struct input *in, struct output *out) {
    check(tensord_take(w->stored, &TENSORD_MASK(in->mask, w->rows), 1, &out->one));
}

static void slice(const struct workload *w, const struct input *in, struct output *out) {
    tensord_index range = TENSORD_SLICE(in->starts[0], in->starts[0] + in->length, 1);
    check(tensord_take(w->stored, &range, 1, &out->one));
}

static void split(const struct workload *w, const struct input *in, struct output *out) {
    check(tensord_tensor_split(w->stored, PARTS, 0, &out->parts));
    (void)in;
}

static void stack(const struct workload *w, const struct input *in, struct output *out) {
    check(tensord_stack(in->parts, (size_t)w->parts, 0, &out->one));
}

static void clone_part(const struct workload *w, const struct input *in, struct output *out) {
    check(tensord_clone(in->parts[0], &out->one));
    (void)w;
}

static void copy_in(const struct workload *w, const struct input *in, struct output *out) {
    check(tensord_copy_in(w->store, in->parts[0], &out->one));
}

static void put(const struct workload *w, const struct input *in, struct output *out) {
    check(tensord_put(w->store, "bench_c", w->local, &out->one));
    (void)in;
}

// Finding the rows is part of masking, so the loop does it too, without a branch.
static void copy_masked(const struct workload *w, const struct input *in) {
    struct input found = {.starts = in->starts, .length = 1};
    for (int64_t row = 0; row < w->rows; row++) {
        found.starts[found.count] = row;
        found.count += in->mask[row];
    }
    copy_runs(w, &found);
}

static const struct operation {
    const char *name;
    void (*draw)(const struct workload *, struct input *);
    void (*ours)(const struct workload *, const struct input *, struct output *);
    void (*plain)(const struct workload *, const struct input *); // NULL for views
} table_rows[] = {
    {"gather 256 rows", draw_rows, gather, copy_runs},
    {"mask 10%", draw_mask, mask, copy_masked},
    {"slice", draw_range, slice, NULL},
    {"split in 16", draw_all, split, NULL},
    {"stack 16 parts of 32 rows", draw_parts, stack, copy_runs},
    {"put", draw_all, put, copy_runs},
};
static const struct operation cells[] = {
    {"gather", draw_rows, gather, copy_runs},  {"mask", draw_mask, mask, copy_masked},
    {"stack", draw_parts, stack, copy_runs},   {"clone", draw_stored, clone_part, copy_runs},
    {"put", draw_outside, copy_in, copy_runs},
};

// Timing

static void run(const struct operation *op, const struct workload *w, const struct input *in,
                bool verifies) {
    struct output out;
    out.one = NULL;
    op->ours(w, in, &out);
    use(w, verifies ? in : NULL, &out);
    if (op->ours == put) check(tensord_delete(w->store, "bench_c"));
}

struct times {
    size_t rounds;
    double ours[MAX_ROUNDS], plain[MAX_ROUNDS];
};

static struct times measure(const struct operation *op, const struct workload *w, struct input *in,
                            double seconds) {
    for (int round = 0; round < WARM_UPS; round++) {
        op->draw(w, in);
        run(op, w, in, true);
    }
    struct times t = {0};
    double end = now() + seconds;
    for (; t.rounds < MIN_ROUNDS || (t.rounds < MAX_ROUNDS && now() < end); t.rounds++) {
        op->draw(w, in);
        double start = now();
        run(op, w, in, false);
        t.ours[t.rounds] = now() - start;
        if (!op->plain) continue;
        op->draw(w, in);
        start = now();
        op->plain(w, in);
        t.plain[t.rounds] = now() - start;
    }
    return t;
}

void measure_operations(const struct workload *w, struct input *in) {
    for (const struct operation *op = table_rows; op < table_rows + COUNT(table_rows); op++) {
        struct times t = measure(op, w, in, SECONDS_PER_ROW);
        print_row(op->name, w, t.ours, op->plain ? t.plain : NULL, t.rounds);
    }
}

void measure_cell(const struct workload *w, struct input *in, const char *operation) {
    const struct operation *op = cells;
    while (strcmp(op->name, operation) != 0)
        if (++op == cells + COUNT(cells)) fail("no such operation");
    struct times t = measure(op, w, in, SECONDS_PER_CELL);
    printf("%g %g\n", median(t.ours, t.rounds), median(t.plain, t.rounds));
}
