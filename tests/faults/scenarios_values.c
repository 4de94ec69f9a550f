// Names, and everything that a handle can do.
#include <signal.h>

#include "tests/faults/data.h"
#include "tests/faults/run.h"

#define ID KEY("id")
#define PICKED TENSORD_ROWS(INTS(4, 0, 4), 3)

static void describing(void) {
    tensord_value *dict = MAKE(tensord_new, 1, INTS(2));
    static int64_t numbers[] = {3, 4};
    tensord_value *leaf = MAKE(tensord_wrap, &VECTOR(TENSORD_INT64, 2, numbers));
    STEP(tensord_set(dict, KEY("a", "b"), leaf, TENSORD_SET_DEFAULT));
    STEP(tensord_set_array(dict, KEY("c"), &VECTOR(TENSORD_INT64, 2, numbers)));
    MAKE(tensord_copy_in, store, dict);
    MAKE(tensord_zeros, store, dict, 1, INTS(3), device);
}

static void naming(void) {
    tensord_value *first = small_rows(0, ROWS);
    tensord_value *second = small_rows(9, ROWS);
    bool found = false;
    MAKE(tensord_put, store, "data", first);
    STEP(tensord_put(store, "data", second, NULL));
    tensord_value *fetched = MAKE(tensord_get, store, "data", &(tensord_get_options){true});
    MAKE(tensord_name, store, "copy", "tag", fetched);
    STEP(tensord_delete(store, "data"));
    STEP(tensord_contains(store, "copy", &found));
    CHECK(found);
}

static void naming_wide(void) {
    tensord_value *rows = wide_rows();
    MAKE(tensord_put, store, "data", rows);
    MAKE(tensord_get, store, "data", NULL);
}

static void statistics(void) {
    stored("data", small_rows(0, ROWS));
    GIVEN(tensord_queue_new, store, "queue", NULL);
    char **names = OPEN(char *, faulty_free, tensord_names, store);
    observe(names[1], sizeof "queue");
    tensord_stats *stats = OPEN(tensord_stats, faulty_free, tensord_get_stats, store);
    CHECK(stats->names == 2 && stats->client_count == 2);
    tensord_name_stats *listed = NULL;
    size_t count = 0;
    STEP(tensord_list(store, NULL, &listed, &count));
    own(listed, faulty_free);
    CHECK(count == 2 && listed->length == ROWS);
}

static void release_array(void *array) { tensord_array_release(array); }

static void reading(void) {
    static tensord_array array;
    tensord_info info;
    tensord_entries entries;
    bool found = false;
    stored("data", small_rows(0, ROWS));
    tensord_value *data = GIVEN(tensord_get, store, "data", &(tensord_get_options){true});
    MAKE(tensord_entry, data, KEY("next"));
    MAKE(tensord_entry, data, ID);
    STEP(tensord_describe(data, KEY("x"), &info));
    STEP(tensord_has(data, KEY("next", "done"), &found));
    STEP(tensord_entries_open(data, &entries));
    CHECK(found && info.shape[1] == 3 && entries.count == 3);
    tensord_entries_close(&entries);
    STEP(tensord_leaf(data, ID, &array));
    own(&array, release_array);
    STEP(tensord_array_isolate(&array));
    STEP(tensord_array_ready(&array, NULL));
    STEP((found = tensord_owns(store, &array), TENSORD_OK));
    tensord_value *wrapped = GIVEN(tensord_new, 0, NULL);
    if (!device) MUST(tensord_set_array(wrapped, ID, &array));
}

static void views(void) {
    tensord_value *data = stored("data", small_rows(0, ROWS));
    MAKE(tensord_take, data, (tensord_index[]){TENSORD_SLICE(1, 5, 2), TENSORD_NEW_AXIS}, 2);
    MAKE(tensord_take, data, &TENSORD_AT(2), 1);
    tensord_value *grid = MAKE(tensord_view, data, INTS(2, 3), 2);
    tensord_value *turned = MAKE(tensord_permute, grid, INTS(1, 0), 2);
    MAKE(tensord_transpose, grid, 0, 1);
    MAKE(tensord_expand, data, INTS(2, ROWS), 2);
    tensord_value *padded = MAKE(tensord_unsqueeze, data, 0);
    MAKE(tensord_squeeze, padded, NULL, 0);
    MAKE(tensord_unflatten, data, 0, INTS(3, 2), 2);
    MAKE(tensord_flatten, grid, 0, 1);
    MAKE(tensord_reshape, turned, INTS(ROWS), 1);
    MAKE(tensord_contiguous, turned);
}

static void own_parts(tensord_parts *parts) {
    for (size_t at = 0; at < parts->count; at++) {
        own_value(parts->values[at]);
        parts->values[at] = NULL;
    }
    tensord_parts_free(parts);
}

#define SPLIT(function, ...)                                                                       \
    do {                                                                                           \
        tensord_parts parts = {0};                                                                 \
        STEP((CHECK(!parts.values), function(__VA_ARGS__, &parts)));                               \
        own_parts(&parts);                                                                         \
    } while (0)

static void splits(void) {
    tensord_value *data = stored(NULL, small_rows(0, 3));
    SPLIT(tensord_split, data, 2, 0);
    SPLIT(tensord_split_with_sizes, data, INTS(1, 2), 2, 0);
    SPLIT(tensord_chunk, data, 2, 0);
    SPLIT(tensord_tensor_split, data, 2, 0);
    SPLIT(tensord_tensor_split_at, data, INTS(1), 1, 0);
    SPLIT(tensord_unbind, data, 0);
}

// A strided index leaves the gather to the daemon.
#define EVERY_OTHER(rows, count)                                                                   \
    ((tensord_index){TENSORD_INDEX_ARRAY, .array = {rows, TENSORD_INT64, 1, INTS(count), INTS(2)}})

static void gathers(void) {
    tensord_value *data = stored("data", small_rows(0, ROWS));
    tensord_value *grid = GIVEN(tensord_view, data, INTS(2, 3), 2);
    tensord_index pairs[] = {TENSORD_ROWS(INTS(1, 0), 2), TENSORD_ROWS(INTS(2, 2), 2)};
    static int64_t many[8000]; // too many to go inside a message
    MAKE(tensord_take, data, &PICKED, 1);
    MAKE(tensord_take, data, &TENSORD_MASK(((bool[]){1, 0, 0, 1, 1, 0}), ROWS), 1);
    MAKE(tensord_take, data, &EVERY_OTHER(INTS(4, 0, 1), 2), 1);
    MAKE(tensord_take, grid, pairs, 2);
    MAKE(tensord_gather, grid, 1, &(tensord_array){INTS(2, 0), TENSORD_INT64, 2, INTS(2, 1)});
    if (!device) MAKE(tensord_take, data, &EVERY_OTHER(many, 4000), 1);
    MAKE(tensord_clone, data);
}

static void gathers_on_workers(void) {
    tensord_value *data = stored("data", large_rows());
    static int64_t rows[2 * LARGE_ROWS] = {5, 6, 7};
    MAKE(tensord_take, data, &EVERY_OTHER(rows, LARGE_ROWS), 1);
    MAKE(tensord_take, data, &TENSORD_ROWS(rows, LARGE_ROWS), 1);
}

static void stacks(void) {
    tensord_value *parts[] = {stored(NULL, small_rows(0, 2)), small_rows(7, 2)};
    if (device) parts[1] = stored(NULL, parts[1]);
    MAKE(tensord_stack, parts, 2, 1);
    MAKE(tensord_cat, parts, 2, 0);
    MAKE(tensord_maybe_dense_stack, parts, 2, 0);
    tensord_value *rows[] = {GIVEN(tensord_take, parts[0], &TENSORD_AT(0), 1),
                             GIVEN(tensord_take, parts[0], &TENSORD_AT(1), 1)};
    MAKE(tensord_stack, rows, 2, 0);
}

static tensord_value *uneven_stack(void) {
    tensord_value *parts[] = {stored(NULL, small_rows(0, 2)), stored(NULL, small_rows(7, 2))};
    MUST(tensord_remove(parts[1], KEY("x")));
    return MAKE(tensord_lazy_stack, parts, 2, 0);
}

static void lazy_stacks(void) {
    tensord_value *stack = uneven_stack();
    MAKE(tensord_take, stack, &TENSORD_AT(1), 1);
    MAKE(tensord_take, stack, &TENSORD_ROWS(INTS(1, 0), 2), 1);
    MAKE(tensord_entry, stack, ID);
    MAKE(tensord_transpose, stack, 0, 1);
    MAKE(tensord_cat, (tensord_value *[]){stack, stack}, 2, 1);
    MAKE(tensord_flatten, stack, 0, 1);
}

static void lazy_stack_edits(void) {
    tensord_value *stack = uneven_stack();
    tensord_value *common = MAKE(tensord_exclude, stack, (tensord_key[]){KEY("x")}, 1);
    tensord_value *dense = MAKE(tensord_contiguous, common);
    MAKE(tensord_flatten_keys, common, ".");
    STEP(tensord_rename(stack, ID, KEY("number"), true));
    STEP(tensord_update(stack, dense, TENSORD_SET_DEFAULT));
    STEP(tensord_update(dense, common, TENSORD_SET_REPLACE));
    STEP(tensord_assign(common, &TENSORD_ROWS(INTS(1, 0), 2), 1, dense));
    SPLIT(tensord_unbind, stack, 0);
}

// Each block is a hold, and the daemon's table of them must grow.
static void many_blocks(void) {
    enum { PARTS = 20 };
    tensord_value *row = GIVEN(tensord_select, small_rows(0, 1), (tensord_key[]){ID}, 1, true);
    tensord_value *parts[PARTS];
    for (int at = 0; at < PARTS; at++) parts[at] = stored(NULL, row);
    tensord_value *stack = GIVEN(tensord_lazy_stack, parts, PARTS, 0);
    MAKE(tensord_name, store, "stack", NULL, stack);
}

static void edit_keys(tensord_value *data) {
    tensord_value *other = small_rows(9, ROWS);
    tensord_value *nested = NULL;
    MUST(tensord_entry(data, KEY("next"), &nested));
    own(nested, (void (*)(void *))tensord_free);
    static int64_t numbers[ROWS] = {8, 9};
    STEP(tensord_set_array(nested, KEY("a", "b"), &VECTOR(TENSORD_INT64, ROWS, numbers)));
    STEP(tensord_set_array(nested, KEY("c", "d"), &VECTOR(TENSORD_INT64, ROWS, numbers)));
    STEP(tensord_rename(data, KEY("x"), KEY("y", "z"), false));
    STEP(tensord_update(data, other, TENSORD_SET_REPLACE));
    STEP(tensord_remove(data, KEY("next", "a", "b")));
    STEP(tensord_set_batch_size(data, 0, NULL));
    STEP(tensord_auto_batch_size(data, 1));
    STEP(tensord_replace(data, other));
}

static void key_edits(void) { edit_keys(stored(NULL, small_rows(0, ROWS))); }

static void key_edits_attached(void) {
    tensord_value *data = stored("data", small_rows(0, ROWS));
    tensord_value *follower = GIVEN(tensord_get, store, "data", &(tensord_get_options){true});
    edit_keys(data);
    MAKE(tensord_select, follower, (tensord_key[]){KEY("next", "done"), ID}, 2, true);
}

static void regrouping(void) {
    tensord_value *data = stored(NULL, small_rows(0, ROWS));
    MAKE(tensord_exclude, data, (tensord_key[]){KEY("next", "done")}, 1);
    tensord_value *flat = MAKE(tensord_flatten_keys, data, ".");
    MAKE(tensord_unflatten_keys, flat, ".");
}

static void assign_to(tensord_value *data) {
    tensord_value *rows = small_rows(20, 3);
    tensord_value *row = GIVEN(tensord_take, rows, &TENSORD_AT(1), 1);
    tensord_value *front = GIVEN(tensord_take, data, &TENSORD_SLICE(0, 3, 1), 1);
    tensord_value *ids = GIVEN(tensord_entry, rows, ID);
    STEP(tensord_assign(data, &TENSORD_ROWS(INTS(4, 0, 2), 3), 1, rows));
    STEP(tensord_assign(data, &TENSORD_SLICE(!device, 3 + !device, 1), 1, front)); // they overlap
    if (!device) STEP(tensord_write_row(data, 5, row));
    STEP(tensord_assign_entry(front, ID, ids));
    STEP(tensord_fill_entry(data, KEY("x"), &NUMBER(3)));
}

static void assignments_private(void) { assign_to(stored(NULL, small_rows(0, ROWS))); }

static void assignments(void) { assign_to(stored("data", small_rows(0, ROWS))); }

static void assignment_of_new_keys(void) {
    tensord_value *rows = small_rows(20, 2);
    tensord_value *data =
        stored("data", GIVEN(tensord_select, small_rows(0, ROWS), (tensord_key[]){ID}, 1, true));
    STEP(tensord_assign(data, &TENSORD_SLICE(1, 3, 1), 1, rows));
}

static void assignments_on_workers(void) {
    tensord_value *rows = large_rows();
    tensord_value *data = stored("data", rows);
    STEP(tensord_fill_entry(data, KEY("image"), &NUMBER(3)));
    STEP(tensord_assign(data, NULL, 0, rows));
    static int64_t repeated[4 * LARGE_ROWS]; // more than the loop thread takes on
    tensord_value *row = GIVEN(tensord_take, rows, &TENSORD_AT(1), 1);
    STEP(tensord_assign(data, &TENSORD_ROWS(repeated, 4 * LARGE_ROWS), 1, row));
}

enum { HANDLES = 1500 }; // whose releases are more than the lane holds
static tensord_value *handles[HANDLES];

static void free_handles(void *unused) {
    (void)unused;
    kill(tensord_store_pid(store), SIGSTOP);
    for (int at = 0; at < HANDLES; at++) tensord_free(handles[at]);
    kill(tensord_store_pid(store), SIGCONT);
}

static void releases_pile_up(void) {
    stored("data", GIVEN(tensord_new, 0, NULL));
    for (int at = 0; at < HANDLES; at++) MUST(tensord_get(store, "data", NULL, &handles[at]));
    own(handles, free_handles);
}

static void moving(void) {
    tensord_value *rows = small_rows(0, ROWS);
    tensord_value *there = MAKE(tensord_copy_to, store, rows, device);
    tensord_value *back = MAKE(tensord_to, there, TENSORD_CPU);
    MAKE(tensord_pin_memory, back, device);
    MAKE(tensord_zeros, store, rows, 1, INTS(2), device);
    MAKE(tensord_name, store, "data", NULL, there);
}

static void mixed_devices(void) {
    tensord_value *data = GIVEN(tensord_copy_in, store, small_rows(0, ROWS));
    MUST(tensord_set(data, KEY("far"), stored(NULL, small_rows(3, ROWS)), TENSORD_SET_REPLACE));
    static int64_t many[1000]; // too many for the kernel's argument
    MAKE(tensord_take, data, &TENSORD_ROWS(many, 1000), 1);
}

const struct scenario value_scenarios[] = {
    SCENARIO(describing),
    SCENARIO(naming, FAILS_SOCKETS),
    SCENARIO(naming_wide),
    SCENARIO(statistics),
    SCENARIO(reading),
    SCENARIO(views),
    SCENARIO(splits),
    SCENARIO(gathers),
    SCENARIO(gathers_on_workers),
    SCENARIO(stacks),
    SCENARIO(lazy_stacks),
    SCENARIO(lazy_stack_edits),
    SCENARIO(many_blocks),
    SCENARIO(key_edits),
    SCENARIO(key_edits_attached),
    SCENARIO(regrouping),
    SCENARIO(assignments_private),
    SCENARIO(assignments),
    SCENARIO(assignment_of_new_keys),
    SCENARIO(assignments_on_workers),
    SCENARIO(releases_pile_up),
    ON_GPU(moving),
    ON_GPU(mixed_devices),
    ON_GPU(reading),
    ON_GPU(gathers),
    ON_GPU(stacks),
    ON_GPU(assignments),
    {0},
};
