// Single operations on a stored TensorDict.
#include "bench/bench_c.h"

enum { WARM_UPS = 2, MIN_ROUNDS = 5, MAX_ROUNDS = 1001, SECONDS_PER_ROW = 1 };

// Drawing arguments, which is not timed

static void draw_rows(const struct workload *w, struct input *in) {
    draw_runs(w, in, GATHER_ROWS, 1);
}

static void draw_range(const struct workload *w, struct input *in) {
    draw_runs(w, in, 1, GATHER_ROWS);
}

static void draw_all(const struct workload *w, struct input *in) { draw_runs(w, in, 1, w->rows); }

static void draw_mask(const struct workload *w, struct input *in) {
    draw_runs(w, in, 0, 1);
    for (int64_t row = 0; row < w->rows; row++) {
        in->mask[row] = random_below(10) == 0;
        if (in->mask[row]) in->starts[in->count++] = row;
    }
}

static void draw_parts(const struct workload *w, struct input *in) {
    draw_runs(w, in, PARTS, PART_ROWS);
    for (int i = 0; i < PARTS; i++) {
        tensord_free(in->parts[i]);
        tensord_index range = TENSORD_SLICE(in->starts[i], in->starts[i] + PART_ROWS, 1);
        check(tensord_take(w->stored, &range, 1, &in->parts[i]));
    }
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
    check(tensord_stack(in->parts, PARTS, 0, &out->one));
    (void)w;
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
} operations[] = {
    {"gather 256 rows", draw_rows, gather, copy_runs},
    {"mask 10%", draw_mask, mask, copy_masked},
    {"slice", draw_range, slice, NULL},
    {"split in 16", draw_all, split, NULL},
    {"stack 16 parts of 32 rows", draw_parts, stack, copy_runs},
    {"put", draw_all, put, copy_runs},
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

static void measure(const struct operation *op, const struct workload *w, struct input *in) {
    for (int round = 0; round < WARM_UPS; round++) {
        op->draw(w, in);
        run(op, w, in, true);
    }
    double ours[MAX_ROUNDS], plain[MAX_ROUNDS], end = now() + SECONDS_PER_ROW;
    size_t rounds = 0;
    for (; rounds < MIN_ROUNDS || (rounds < MAX_ROUNDS && now() < end); rounds++) {
        op->draw(w, in);
        double start = now();
        run(op, w, in, false);
        ours[rounds] = now() - start;
        if (!op->plain) continue;
        op->draw(w, in);
        start = now();
        op->plain(w, in);
        plain[rounds] = now() - start;
    }
    print_row(op->name, w, ours, op->plain ? plain : NULL, rounds);
}

void measure_operations(const struct workload *w, struct input *in) {
    for (size_t i = 0; i < COUNT(operations); i++) measure(&operations[i], w, in);
}
