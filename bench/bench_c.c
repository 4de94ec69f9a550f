// Times libtensord beside plain memcpy loops in this process, and prints a Markdown table.
#include <stdio.h>
#include <stdlib.h>

#include "bench/bench_c.h"

static void fill(struct column *c, int64_t rows) {
    c->shape[0] = rows;
    c->row_bytes = (size_t)tensord_dtype_size(c->dtype);
    for (int dim = 1; dim < c->ndim; dim++) c->row_bytes *= (size_t)c->shape[dim];
    size_t words = ((size_t)rows * c->row_bytes + 7) / 8;
    uint64_t valid = c->dtype == TENSORD_BOOL ? UINT64_C(0x0101010101010101) : UINT64_MAX;
    uint64_t *data = allocate(words * 8);
    for (size_t i = 0; i < words; i++) data[i] = random_bits() & valid;
    c->data = (char *)data;
    c->buffer = allocate(words * 8);
}

// With `cells`, a list that ends in NULL, it measures those for the sweep.
static void measure_workload(struct workload *w, char **cells) {
    check(tensord_new(1, &w->rows, &w->local));
    for (struct column *c = w->columns; c < w->columns + w->leaves; c++) {
        fill(c, w->rows);
        tensord_array array = {c->data, c->dtype, c->ndim, c->shape};
        check(tensord_set_array(w->local, TENSORD_KEY(c->key), &array));
    }
    check(tensord_copy_in(w->store, w->local, &w->stored));
    struct input in = {.starts = allocate((size_t)w->rows * sizeof(int64_t)),
                       .mask = allocate((size_t)w->rows)};

    if (cells) {
        for (; *cells; cells++) measure_cell(w, &in, *cells);
    } else {
        measure_operations(w, &in);
        measure_streams(w, &in);
        measure_replay(w, &in);
    }

    for (int i = 0; i < PARTS; i++) tensord_free(in.parts[i]);
    free(in.starts);
    free(in.mask);
    tensord_free(w->stored);
    tensord_free(w->local);
    for (struct column *c = w->columns; c < w->columns + w->leaves; c++) {
        free(c->data);
        free(c->buffer);
    }
}

static void print_table(tensord_store *store) {
    static struct workload workloads[] = {
        {"control",
         1000000,
         6,
         {{"obs", TENSORD_FLOAT32, 2, {0, 17}},
          {"action", TENSORD_FLOAT32, 2, {0, 6}},
          {"reward", TENSORD_FLOAT32, 1},
          {"next_obs", TENSORD_FLOAT32, 2, {0, 17}},
          {"terminated", TENSORD_BOOL, 1},
          {"truncated", TENSORD_BOOL, 1}}},
        {"images",
         10000,
         2,
         {{"image", TENSORD_UINT8, 4, {0, 3, 224, 224}}, {"label", TENSORD_INT64, 1}}},
    };
    puts("| From C | Workload | tensord | memcpy into a reused buffer | memcpy / tensord |\n"
         "|---|---|---|---|---|");
    for (size_t i = 0; i < COUNT(workloads); i++) {
        struct workload *w = &workloads[i];
        w->batch = GATHER_ROWS;
        w->parts = PARTS;
        w->part_rows = PART_ROWS;
        w->density = 0.1;
        w->store = store;
        measure_workload(w, NULL);
    }
}

static void sweep(tensord_store *store, char **arguments) {
    static struct workload w;
    w.rows = strtoll(*arguments++, NULL, 10);
    w.leaves = strtoull(*arguments++, NULL, 10);
    int64_t width = strtoll(*arguments++, NULL, 10);
    w.batch = strtoll(*arguments++, NULL, 10);
    w.density = strtod(*arguments++, NULL);
    if (w.leaves > MAX_LEAVES || width < 1 || w.batch < 1 || w.batch > w.rows)
        fail("a size is out of range");
    w.parts = w.batch < PARTS ? w.batch : PARTS;
    w.part_rows = (w.batch + PARTS - 1) / PARTS;
    w.store = store;
    for (size_t i = 0; i < w.leaves; i++) {
        w.columns[i] = (struct column){"", TENSORD_UINT8, 2, {0, width}};
        snprintf(w.columns[i].key, sizeof w.columns[i].key, "leaf%d", (int)i);
    }
    measure_workload(&w, arguments);
}

int main(int argc, char **argv) {
    if (argc != 2 && argc < 8)
        fail("usage: bench_c SOCKET [ROWS LEAVES WIDTH BATCH DENSITY OPERATION...]");
    tensord_store *store = NULL;
    check(tensord_connect(&(tensord_options){.socket = argv[1]}, &store));
    if (argc == 2) print_table(store);
    else sweep(store, argv + 2);
    tensord_close(store);
    return EXIT_SUCCESS;
}
