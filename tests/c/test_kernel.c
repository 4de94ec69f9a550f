// The kernels against an element-by-element reference, on random layouts.
#include <string.h>

#include "shm/kernel.h"
#include "shm/number.h"
#include "tests/c/harness.h"

static void masks_on_every_instruction_set(void **state) {
    (void)state;
    enum { LONGEST = 700 };
    for (const struct isa *const *isa = isa_supported(); *isa; isa++)
        for (int round = 0; round < 2000; round++) {
            uint8_t mask[LONGEST];
            int64_t expected[LONGEST];
            int64_t length = random_below(LONGEST);
            int64_t density = random_below(101);
            int64_t count = 0;
            for (int64_t at = 0; at < length; at++) {
                mask[at] = random_below(100) < density ? (uint8_t)(1 + random_below(255)) : 0;
                if (mask[at]) expected[count++] = at;
            }
            assert_int_equal((*isa)->masks.count(mask, length), count);
            // As if bits had been set since the count.
            if (round % 2) count = random_below(count + 1);
            AUTO_FREE int64_t *positions = malloc((size_t)(count + MASK_SLACK) * sizeof *positions);
            assert_int_equal((*isa)->masks.compact(mask, length, count, positions), count);
            assert_memory_equal(positions, expected, (size_t)count * sizeof *positions);
        }
}

// Returns whether the instruction set has a loop for these dtypes.
static bool check_conversion(const struct isa *isa, tensord_dtype to, tensord_dtype from,
                             const char *given, int64_t count) {
    size_t bytes = (size_t)(count * dtype_size(to));
    AUTO_FREE char *made = malloc(bytes);
    AUTO_FREE char *expected = malloc(bytes);
    if (!isa->convert(to, made, from, given, count)) return false;
    for (int64_t at = 0; at < count; at++)
        number_store(to, expected + at * dtype_size(to),
                     number_load(from, given + at * dtype_size(from)));
    assert_int_equal(memcmp(made, expected, bytes), 0);
    return true;
}

// The highest 16 bits take every value. Those below are ties of rounding, or just beside one.
static void fill_with_edges(char *values, int64_t size, int64_t count) {
    static const uint64_t tails[] = {0,      1,      0x0fff, 0x1000, 0x1001,
                                     0x3000, 0x7fff, 0x8000, 0x8001, 0xffff};
    for (int64_t at = 0; at < count; at++) {
        uint64_t bits = (uint64_t)at << 48 | tails[random_below(10)] << 32;
        bits = size == 1 ? (uint64_t)at : bits >> (64 - 8 * size);
        memcpy(values + at * size, &bits, (size_t)size);
    }
}

static void conversions_on_every_instruction_set(void **state) {
    (void)state;
    enum { COUNT = (1 << 16) + 37 };
    static const tensord_dtype usual[] = {TENSORD_UINT8,   TENSORD_INT32,    TENSORD_INT64,
                                          TENSORD_FLOAT16, TENSORD_BFLOAT16, TENSORD_FLOAT32,
                                          TENSORD_FLOAT64};
    AUTO_FREE char *given = calloc(COUNT, (size_t)dtype_size(TENSORD_FLOAT64));
    for (const struct isa *const *isa = isa_supported(); *isa; isa++) {
        int loops = 0;
        for (int from = 0; from < 7; from++) {
            fill_with_edges(given, dtype_size(usual[from]), COUNT);
            for (int to = 0; to < 7; to++)
                if (to != from)
                    loops += check_conversion(*isa, usual[to], usual[from], given, COUNT);
        }
        assert_int_equal(loops, 24);
    }
}

static void streaming_copies_at_any_alignment(void **state) {
    (void)state;
    char from[20000];
    for (size_t at = 0; at < sizeof from; at++) from[at] = (char)(1 + random_below(127));
    for (const struct isa *const *isa = isa_supported(); *isa; isa++)
        for (int round = 0; round < 2000; round++) {
            char to[sizeof from] = {0};
            char expected[sizeof from] = {0};
            int64_t to_start = random_below(128);
            int64_t from_start = random_below(128);
            size_t length = (size_t)random_below(round % 2 ? 130 : 19800);
            memcpy(expected + to_start, from + from_start, length);
            (*isa)->stream(to + to_start, from + from_start, length);
            (*isa)->fence();
            assert_memory_equal(to, expected, sizeof to);
        }
}

// The second and the last run have one target.
static void copies_abreast_at_any_alignment(void **state) {
    (void)state;
    enum { ROOM = 700 };
    for (const struct isa *const *isa = isa_supported(); *isa; isa++)
        for (int round = 0; round < 2000; round++) {
            char from[ABREAST][ROOM];
            char to[ABREAST][ROOM] = {0};
            char expected[ABREAST][ROOM] = {0};
            struct abreast runs = {.repeats = round % 2};
            size_t length = LEAST_ABREAST + (size_t)random_below(500);
            size_t period = runs.repeats ? (size_t)1 << random_below(5) : ROOM;
            for (int run = 0; run < ABREAST; run++) {
                for (size_t at = 0; at < ROOM; at++) from[run][at] = (char)(1 + random_below(127));
                char *source = from[run] + random_below(64);
                for (size_t at = period; at < REPEATED_BYTES; at++)
                    source[at] = source[at % period];
                runs.from[run] = source;
                runs.to[run] = run == ABREAST - 1 ? runs.to[1] : to[run] + random_below(64);
                char *model = (char *)expected + (runs.to[run] - (char *)to);
                for (size_t at = 0; at < length; at++) model[at] = source[at % period];
            }
            (*isa)->copy(&runs, length);
            assert_memory_equal(to, expected, sizeof to);
        }
}

static void fills_at_any_alignment(void **state) {
    (void)state;
    for (const struct isa *const *isa = isa_supported(); *isa; isa++)
        for (int round = 0; round < 2000; round++) {
            char pattern[FILL_PATTERN];
            char to[600] = {0};
            char expected[sizeof to] = {0};
            size_t period = (size_t)1 << random_below(5);
            size_t start = (size_t)random_below(64);
            size_t length = FILL_PATTERN + (size_t)random_below(400);
            for (size_t at = 0; at < sizeof pattern; at++) pattern[at] = (char)(1 + at % period);
            for (size_t at = 0; at < length; at++) expected[start + at] = pattern[at % period];
            (*isa)->fill(to + start, pattern, length);
            assert_memory_equal(to, expected, sizeof to);
        }
}

// Three dimensions in a random order in memory, perhaps with gaps or, in a source, with repeats.
static struct node *random_leaf(tensord_dtype dtype, const int64_t *shape, bool is_source) {
    int64_t strides[3];
    int64_t span = 1;
    static const int orders[][3] = {{0, 1, 2}, {0, 2, 1}, {1, 0, 2},
                                    {1, 2, 0}, {2, 0, 1}, {2, 1, 0}};
    const int *order = orders[random_below(2) ? 0 : random_below(6)];
    bool is_one_value = is_source && !random_below(8);
    for (int place = 2; place >= 0; place--) {
        int dim = order[place];
        if (!random_below(5)) span += 1 + random_below(2);
        strides[dim] = is_one_value || (is_source && !random_below(6)) ? 0 : span;
        span *= shape[dim];
    }
    struct node *leaf = NULL;
    struct storage *storage = storage_on_heap(span * dtype_size(dtype));
    for (int64_t at = 0; at < storage->size; at++)
        storage->data[at] = (char)(at * 131 + at / 251 + is_source);
    assert_ok(leaf_new(dtype, 3, shape, strides, &leaf));
    leaf_place(leaf, storage, storage->data);
    storage_unref(storage);
    return leaf;
}

static int64_t byte_offset(const struct node *leaf, const int64_t *place) {
    const int64_t *strides = leaf_strides(leaf);
    return (place[0] * strides[0] + place[1] * strides[1] + place[2] * strides[2]) *
           dtype_size(leaf->dtype);
}

enum motion { COPY, GATHER, SCATTER };

static void check_job(tensord_dtype dtype, const int64_t *shape, enum motion motion,
                      struct runner *runner) {
    AUTO_NODE struct node *to = random_leaf(dtype, shape, false);
    AUTO_NODE struct node *from = random_leaf(dtype, shape, true);
    int dim = (int)random_below(3);
    AUTO_FREE int64_t *rows = calloc((size_t)shape[dim], sizeof *rows);
    for (int64_t at = 0; at < shape[dim]; at++) rows[at] = motion ? random_below(shape[dim]) : at;

    AUTO_FREE char *expected = malloc((size_t)to->storage->size);
    memcpy(expected, to->data, (size_t)to->storage->size);
    for (int64_t at = 0; at < shape_numel(3, shape); at++) {
        int64_t plain[] = {at / shape[2] / shape[1], at / shape[2] % shape[1], at % shape[2]};
        int64_t picked[] = {plain[0], plain[1], plain[2]};
        picked[dim] = rows[plain[dim]];
        memcpy(expected + byte_offset(to, motion == SCATTER ? picked : plain),
               from->data + byte_offset(from, motion == SCATTER ? plain : picked),
               (size_t)dtype_size(dtype));
    }

    struct layout layouts[2];
    layout_of(to, &layouts[0]);
    layout_of(from, &layouts[1]);
    int64_t *stride = &layouts[motion != SCATTER].strides[dim];
    struct indexing indexing = {rows, dim, 1, *stride, motion == SCATTER};
    if (motion) *stride = 0;
    AUTO_PLAN struct plan plan = kernel_plan(INT64_MAX);
    assert_ok(plan_copy(&plan, &layouts[0], &layouts[1], motion ? &indexing : NULL));
    kernel_run(&plan, runner);
    assert_int_equal(memcmp(to->data, expected, (size_t)to->storage->size), 0);
}

static void small_jobs_of_every_width(void **state) {
    (void)state;
    static const tensord_dtype sizes[] = {TENSORD_UINT8,   TENSORD_UINT8, TENSORD_INT16,
                                          TENSORD_FLOAT32, TENSORD_INT64, TENSORD_COMPLEX128};
    for (int round = 0; round < 3000; round++) {
        int64_t shape[] = {1 + random_below(3), 1 + random_below(40),
                           1 + round % (round % 2 ? 9 : 301)};
        check_job(sizes[random_below(6)], shape, (enum motion)random_below(3), NULL);
    }
}

// Rows are copied several at a time from some width, and in pieces from another.
static void jobs_with_wide_rows(void **state) {
    (void)state;
    static const tensord_dtype sizes[] = {TENSORD_UINT8, TENSORD_INT16, TENSORD_COMPLEX128};
    for (int round = 0; round < 900; round++) {
        tensord_dtype dtype = sizes[random_below(3)];
        int64_t bytes = 200 + random_below(round % 4 ? 3000 : 24000);
        int64_t shape[] = {1 + random_below(2), 1 + random_below(10), bytes / dtype_size(dtype)};
        check_job(dtype, shape, (enum motion)random_below(3), NULL);
    }
}

static void large_jobs_on_threads(void **state) {
    (void)state;
    static const int64_t shapes[][3] = {
        {3, 50001, 1}, {70, 41, 101}, {2, 3, 350003}, {9, 235, 1001}};
    static const tensord_dtype sizes[] = {TENSORD_COMPLEX128, TENSORD_UINT8, TENSORD_FLOAT32};
    for (int round = 0; round < 72; round++)
        check_job(sizes[round / 24], shapes[round % 4], (enum motion)(round % 3),
                  &transient_threads);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(masks_on_every_instruction_set),  TEST(streaming_copies_at_any_alignment),
        TEST(fills_at_any_alignment),          TEST(small_jobs_of_every_width),
        TEST(large_jobs_on_threads),           TEST(conversions_on_every_instruction_set),
        TEST(copies_abreast_at_any_alignment), TEST(jobs_with_wide_rows),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
