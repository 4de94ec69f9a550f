// What the parts of the C benchmark share.
#pragma once

#include <tensord.h>

enum { MAX_LEAVES = 1000, GATHER_ROWS = 256, PARTS = 16, PART_ROWS = 32 };
#define COUNT(array) (sizeof(array) / sizeof *(array))

struct column {
    char key[16];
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
    int64_t batch, parts, part_rows; // of a gather, and of a stack
    double density;                  // of a mask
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

// A stream of batches. A round is a whole epoch, which starts with nothing made ahead.
struct epochs {
    const struct workload *w;
    int64_t steps;
    int64_t *order; // of the rows, for memcpy and for whoever supplies them
    void *context;
};

// measure.c

_Noreturn void fail(const char *message);
void check(tensord_status status);
void *allocate(size_t bytes);
double now(void);
uint64_t random_bits(void);
int64_t random_below(int64_t limit);
void draw_runs(const struct workload *w, struct input *in, int64_t count, int64_t length);
void copy_runs(const struct workload *w, const struct input *in);
// Obtains every leaf, checks them if `expected` is given, and releases the result.
void use(const struct workload *w, const struct input *expected, struct output *out);
double median(double *times, size_t count);
void print_row(const char *name, const struct workload *w, double *ours, double *plain,
               size_t rounds);
struct input batch_at(const struct epochs *e, int64_t step);
void measure_epochs(const char *name, const struct epochs *e,
                    void (*epoch)(const struct epochs *, bool verifies));

// Each prints some rows of the table. `in` has room for every row of the workload.

void measure_operations(const struct workload *w, struct input *in);
void measure_streams(const struct workload *w, struct input *in);
void measure_replay(const struct workload *w, struct input *in);
// For bench/sweep.py: prints the seconds of one operation, and of its memcpy loop.
void measure_cell(const struct workload *w, struct input *in, const char *operation);
