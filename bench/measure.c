// Random inputs, the memcpy loop to compare with, checks of results, and timing.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "bench/bench_c.h"

enum { EPOCH_ROUNDS = 9 };

_Noreturn void fail(const char *message) {
    fprintf(stderr, "bench_c: %s\n", message);
    exit(EXIT_FAILURE);
}

void check(tensord_status status) {
    if (status) fail(tensord_error());
}

void *allocate(size_t bytes) {
    void *memory = malloc(bytes);
    if (!memory) fail("out of memory");
    return memory;
}

double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

uint64_t random_bits(void) {
    static uint64_t state = 1; // xorshift64
    state ^= state << 13;
    state ^= state >> 7;
    return state ^= state << 17;
}

int64_t random_below(int64_t limit) { return (int64_t)(random_bits() % (uint64_t)limit); }

void draw_runs(const struct workload *w, struct input *in, int64_t count, int64_t length) {
    in->count = count;
    in->length = length;
    for (int64_t i = 0; i < count; i++) in->starts[i] = random_below(w->rows - length + 1);
}

void copy_runs(const struct workload *w, const struct input *in) {
    for (const struct column *c = w->columns; c < w->columns + w->leaves; c++) {
        size_t bytes = (size_t)in->length * c->row_bytes;
        for (size_t i = 0; i < (size_t)in->count; i++)
            memcpy(c->buffer + i * bytes, c->data + (size_t)in->starts[i] * c->row_bytes, bytes);
    }
}

static void verify(const struct workload *w, const struct input *in, const struct output *out) {
    for (size_t leaf = 0; leaf < w->leaves; leaf++) {
        const struct column *c = &w->columns[leaf];
        int64_t done = 0;
        for (size_t part = 0; part < out->count; part++) {
            const tensord_array *array = &out->leaves[part][leaf];
            int64_t rows = array->shape[0] * (array->ndim > c->ndim ? array->shape[1] : 1);
            if (done + rows > in->count * in->length) fail("a result has too many rows");
            for (int64_t row = 0; row < rows; row++, done++) {
                int64_t source = in->starts[done / in->length] + done % in->length;
                if (memcmp((char *)array->data + (size_t)row * c->row_bytes,
                           c->data + (size_t)source * c->row_bytes, c->row_bytes) != 0)
                    fail("a result differs from its source");
            }
        }
        if (done != in->count * in->length) fail("a result has too few rows");
    }
}

void use(const struct workload *w, const struct input *expected, struct output *out) {
    out->count = out->one ? 1 : out->parts.count;
    out->values = out->one ? &out->one : out->parts.values;
    for (size_t part = 0; part < out->count; part++)
        for (size_t leaf = 0; leaf < w->leaves; leaf++)
            check(tensord_leaf(out->values[part], TENSORD_KEY(w->columns[leaf].key),
                               &out->leaves[part][leaf]));
    if (expected) verify(w, expected, out);
    for (size_t part = 0; part < out->count; part++)
        for (size_t leaf = 0; leaf < w->leaves; leaf++)
            tensord_array_release(&out->leaves[part][leaf]);
    if (out->one) tensord_free(out->one);
    else tensord_parts_free(&out->parts);
}

static int ascending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

double median(double *times, size_t count) {
    qsort(times, count, sizeof *times, ascending);
    return times[count / 2];
}

static double print_median(double *times, size_t count) {
    double seconds = median(times, count);
    if (seconds < 1e-3) printf(" %.2f us |", seconds * 1e6);
    else printf(" %.2f ms |", seconds * 1e3);
    return seconds;
}

void print_row(const char *name, const struct workload *w, double *ours, double *plain,
               size_t rounds) {
    printf("| %s | %s |", name, w->name);
    double seconds = print_median(ours, rounds);
    if (plain) printf(" %.2fx |\n", print_median(plain, rounds) / seconds);
    else puts(" (a view) | |");
    fflush(stdout);
}

struct input batch_at(const struct epochs *e, int64_t step) {
    return (struct input){e->order + step * GATHER_ROWS, GATHER_ROWS, 1};
}

void measure_epochs(const char *name, const struct epochs *e,
                    void (*epoch)(const struct epochs *, bool verifies)) {
    double ours[EPOCH_ROUNDS], plain[EPOCH_ROUNDS];
    epoch(e, true);
    for (int round = 0; round < EPOCH_ROUNDS; round++) {
        double start = now();
        epoch(e, false);
        double middle = now();
        for (int64_t step = 0; step < e->steps; step++) {
            struct input in = batch_at(e, step);
            copy_runs(e->w, &in);
        }
        ours[round] = (middle - start) / (double)e->steps;
        plain[round] = (now() - middle) / (double)e->steps;
    }
    print_row(name, e->w, ours, plain, EPOCH_ROUNDS);
}
