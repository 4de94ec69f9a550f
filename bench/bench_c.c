// Times libtensord beside plain memcpy loops in this process, and prints a Markdown table.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include <tensord.h>

enum { MAX_LEAVES = 6, GATHER_ROWS = 256, PARTS = 16, PART_ROWS = 32 };
enum { WARM_UPS = 2, MIN_ROUNDS = 5, MAX_ROUNDS = 1001, SECONDS_PER_ROW = 1, EPOCH_ROUNDS = 9 };
#define COUNT(array) (sizeof(array) / sizeof *(array))

struct column {
    const char *key;
    tensord_dtype dtype;
    int ndim;
    int64_t shape[4]; // the rows are filled in
    size_t row_bytes;
    char *data, *buffer; // the source, and where memcpy writes
};

struct workload {
    const char *name;
    int64_t rows;
    size_t leaves;
    struct column columns[MAX_LEAVES];
    tensord_store *store;
    tensord_value *local, *stored;
};

// One call's arguments. The result should hold `count` runs of `length` rows, from `starts`.
struct input {
    int64_t *starts, count, length;
    bool *mask;
    tensord_value *parts[PARTS];
};

struct output {
    size_t count;
    tensord_value *one, **values;
    tensord_parts parts;
    tensord_array leaves[PARTS][MAX_LEAVES];
};

static _Noreturn void fail(const char *message) {
    fprintf(stderr, "bench_c: %s\n", message);
    exit(EXIT_FAILURE);
}

static void check(tensord_status status) {
    if (status) fail(tensord_error());
}

static void *allocate(size_t bytes) {
    void *memory = malloc(bytes);
    if (!memory) fail("out of memory");
    return memory;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static uint64_t random_bits(void) {
    static uint64_t state = 1; // xorshift64
    state ^= state << 13;
    state ^= state >> 7;
    return state ^= state << 17;
}

static int64_t random_below(int64_t limit) { return (int64_t)(random_bits() % (uint64_t)limit); }

// Drawing arguments, which is not timed

static void draw_runs(const struct workload *w, struct input *in, int64_t count, int64_t length) {
    in->count = count;
    in->length = length;
    for (int64_t i = 0; i < count; i++) in->starts[i] = random_below(w->rows - length + 1);
}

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

static void copy_runs(const struct workload *w, const struct input *in) {
    for (const struct column *c = w->columns; c < w->columns + w->leaves; c++) {
        size_t bytes = (size_t)in->length * c->row_bytes;
        for (size_t i = 0; i < (size_t)in->count; i++)
            memcpy(c->buffer + i * bytes, c->data + (size_t)in->starts[i] * c->row_bytes, bytes);
    }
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

// Obtains every leaf, checks them if `expected` is given, and releases the result.
static void use(const struct workload *w, const struct input *expected, struct output *out) {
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

static void run(const struct operation *op, const struct workload *w, const struct input *in,
                bool verifies) {
    struct output out;
    out.one = NULL;
    op->ours(w, in, &out);
    use(w, verifies ? in : NULL, &out);
    if (op->ours == put) check(tensord_delete(w->store, "bench_c"));
}

static int ascending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static double print_median(double *times, size_t count) {
    qsort(times, count, sizeof *times, ascending);
    double median = times[count / 2];
    if (median < 1e-3) printf(" %.2f us |", median * 1e6);
    else printf(" %.2f ms |", median * 1e3);
    return median;
}

static void print_row(const char *name, const struct workload *w, double *ours, double *plain,
                      size_t rounds) {
    printf("| %s | %s |", name, w->name);
    double median = print_median(ours, rounds);
    if (plain) printf(" %.2fx |\n", print_median(plain, rounds) / median);
    else puts(" (a view) | |");
    fflush(stdout);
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

// Streams. A round is a whole epoch, which starts with nothing made ahead.

struct epochs {
    const struct workload *w;
    int64_t steps;
    int64_t *order; // of the rows, for memcpy and for the producer
    tensord_loader *loader;
    tensord_queue *queue;
    int orders; // a byte written here has the producer put an epoch
};

static struct input batch_at(const struct epochs *e, int64_t step) {
    return (struct input){e->order + step * GATHER_ROWS, GATHER_ROWS, 1};
}

static void load_epoch(const struct epochs *e, bool verifies) {
    tensord_stream *stream = NULL;
    struct output out;
    check(tensord_loader_pass(e->loader, NULL, &stream));
    for (int64_t step = 0; step < e->steps; step++) {
        tensord_array ids;
        check(tensord_next(stream, &out.one));
        if (!out.one) fail("an epoch has too few batches");
        check(tensord_extra(out.one, "ids", &ids));
        use(e->w, verifies ? &(struct input){ids.data, GATHER_ROWS, 1} : NULL, &out);
        tensord_array_release(&ids);
    }
    tensord_stream_free(stream);
}

static void receive_epoch(const struct epochs *e, bool verifies) {
    struct output out;
    if (write(e->orders, "", 1) != 1) fail("the producer has gone");
    for (int64_t step = 0; step < e->steps; step++) {
        struct input in = batch_at(e, step);
        check(tensord_queue_get(e->queue, &out.one));
        if (!out.one) fail("the queue has ended");
        use(e->w, verifies ? &in : NULL, &out);
    }
}

static _Noreturn void produce(const struct epochs *e, int orders) {
    struct output out;
    for (char order = 0; read(orders, &order, 1) == 1;)
        for (int64_t step = 0; step < e->steps; step++) {
            struct input in = batch_at(e, step);
            gather(e->w, &in, &out);
            check(tensord_queue_put(e->queue, out.one));
            tensord_free(out.one);
        }
    _exit(EXIT_SUCCESS);
}

static void measure_epochs(const char *name, const struct epochs *e,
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

static void measure_streams(const struct workload *w, struct input *in) {
    draw_runs(w, in, w->rows, 1);
    struct epochs e = {w, w->rows / GATHER_ROWS, in->starts};
    tensord_loader_options options = {GATHER_ROWS, .shuffle = true, .drop_last = true};
    check(tensord_loader_new(w->store, NULL, w->stored, &options, &e.loader));
    measure_epochs("shuffled epoch, batch 256", &e, load_epoch);
    tensord_loader_free(e.loader);

    tensord_value *queue = NULL;
    int ends[2];
    check(tensord_queue_new(w->store, NULL, NULL, &queue));
    check(tensord_queue_open(queue, &e.queue));
    pid_t producer = pipe(ends) ? -1 : fork();
    if (producer < 0) fail("cannot start a producer");
    close(ends[producer ? 0 : 1]);
    if (!producer) produce(&e, ends[0]);
    e.orders = ends[1];
    measure_epochs("gather 256 rows and pass them to another process", &e, receive_epoch);
    close(e.orders);
    waitpid(producer, NULL, 0);
    tensord_queue_close(e.queue);
    tensord_free(queue);
}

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

static void measure_workload(struct workload *w) {
    check(tensord_new(1, &w->rows, &w->local));
    for (struct column *c = w->columns; c < w->columns + w->leaves; c++) {
        fill(c, w->rows);
        tensord_array array = {c->data, c->dtype, c->ndim, c->shape};
        check(tensord_set_array(w->local, TENSORD_KEY(c->key), &array));
    }
    check(tensord_copy_in(w->store, w->local, &w->stored));
    struct input in = {.starts = allocate((size_t)w->rows * sizeof(int64_t)),
                       .mask = allocate((size_t)w->rows)};

    for (size_t i = 0; i < COUNT(operations); i++) measure(&operations[i], w, &in);
    measure_streams(w, &in);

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

int main(int argc, char **argv) {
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
    if (argc != 2) fail("usage: bench_c SOCKET");
    tensord_store *store = NULL;
    check(tensord_connect(&(tensord_options){.socket = argv[1]}, &store));
    puts("| From C | Workload | tensord | memcpy into a reused buffer | memcpy / tensord |\n"
         "|---|---|---|---|---|");
    for (size_t i = 0; i < COUNT(workloads); i++) {
        workloads[i].store = store;
        measure_workload(&workloads[i]);
    }
    tensord_close(store);
    return EXIT_SUCCESS;
}
