// Saving and loading through libtensord, against a real daemon.
#include <stdio.h>
#include <string.h>
#include <tensord.h>
#include <unistd.h>

#include "tests/c/harness.h"

// Enough for several threads to share the file.
enum { ROWS = 3 << 19, STEPS = 7 };

static tensord_store *store;
static char folder[32], path[64];
#define ID TENSORD_KEY("id")

static int set_up(void **state) {
    remember_resources(state);
    stpcpy(folder, "/tmp/tdXXXXXX");
    assert_non_null(mkdtemp(folder));
    snprintf(path, sizeof path, "%s/saved.tensord", folder);
    assert_ok(tensord_launch(&(tensord_options){.memory = "128MiB"}, &store));
    return 0;
}

static int tear_down(void **state) {
    tensord_close(store);
    unlink(path);
    assert_int_equal(rmdir(folder), 0);
    return compare_resources(state);
}

// Two leaves that count from 0.
static tensord_value *counting(int64_t rows) {
    AUTO_FREE int64_t *ids = malloc((size_t)rows * sizeof *ids);
    assert_non_null(ids);
    for (int64_t row = 0; ids && row < rows; row++) ids[row] = row;
    tensord_array array = {ids, TENSORD_INT64, 1, &rows};
    tensord_value *data = NULL;
    tensord_value *stored = NULL;
    assert_ok(tensord_new(1, &rows, &data));
    assert_ok(tensord_set_array(data, ID, &array));
    assert_ok(tensord_set_array(data, TENSORD_KEY("other"), &array));
    assert_ok(tensord_copy_in(store, data, &stored));
    tensord_free(data);
    return stored;
}

static void assert_counts_and_free(tensord_value *value, int64_t rows) {
    tensord_array ids;
    assert_ok(tensord_leaf(value, ID, &ids));
    tensord_free(value);
    assert_int_equal(ids.shape[0], rows);
    int64_t row = 0;
    while (row < rows && ((int64_t *)ids.data)[row] == row) row++;
    assert_int_equal(row, rows);
    tensord_array_release(&ids);
}

static void save_and_free(tensord_value *value) {
    assert_ok(tensord_save(value, path));
    tensord_free(value);
}

static void a_tensordict_comes_back_with_or_without_a_name(void **state) {
    (void)state;
    tensord_value *loaded = NULL;
    save_and_free(counting(ROWS));
    assert_ok(tensord_load(store, NULL, path, NULL, NULL));
    assert_ok(tensord_load(store, NULL, path, NULL, &loaded));
    assert_counts_and_free(loaded, ROWS);
    assert_ok(tensord_load(store, "data", path, NULL, NULL));
    assert_ok(tensord_get(store, "data", NULL, &loaded));
    assert_counts_and_free(loaded, ROWS);
}

static void options_choose_keys_and_a_batch_size(void **state) {
    (void)state;
    tensord_value *loaded = NULL;
    tensord_info info;
    bool found = true;
    save_and_free(counting(STEPS));
    tensord_load_options options = {true, TENSORD_CPU, (tensord_key[]){ID}, 1, (int64_t[]){0}, 0};
    assert_ok(tensord_load(store, "data", path, &options, &loaded));
    assert_ok(tensord_has(loaded, TENSORD_KEY("other"), &found));
    assert_ok(tensord_describe(loaded, NULL, &info));
    assert_false(found);
    assert_int_equal(info.ndim, 0);
    assert_counts_and_free(loaded, STEPS);
}

static void a_queue_comes_back(void **state) {
    (void)state;
    tensord_value *value = NULL;
    tensord_value *item = counting(STEPS);
    tensord_queue *queue = NULL;
    assert_ok(tensord_queue_new(store, NULL, NULL, &value));
    assert_ok(tensord_queue_open(value, &queue));
    assert_ok(tensord_queue_put(queue, item));
    tensord_free(item);
    tensord_queue_close(queue);
    save_and_free(value);
    assert_ok(tensord_load(store, NULL, path, NULL, &value));
    assert_ok(tensord_queue_open(value, &queue));
    assert_ok(tensord_queue_get(queue, &item));
    assert_counts_and_free(item, STEPS);
    tensord_queue_close(queue);
    tensord_free(value);
}

static void a_buffer_comes_back(void **state) {
    (void)state;
    tensord_value *value = NULL;
    tensord_value *rows = counting(STEPS);
    tensord_replay *replay = NULL;
    tensord_writer *writer = NULL;
    tensord_replay_options options = TENSORD_REPLAY_OPTIONS;
    options.settings.capacity = 2 * (int64_t)STEPS;
    assert_ok(tensord_replay_new(store, "buffer", &options, &value));
    assert_ok(tensord_replay_open(value, &replay));
    assert_ok(tensord_writer_open(replay, 0, &writer));
    assert_ok(tensord_writer_extend(writer, rows, NULL, NULL));
    save_and_free(value);
    tensord_free(rows);
    tensord_writer_close(writer);
    tensord_replay_close(replay);
    assert_ok(tensord_load(store, "buffer", path, NULL, &value));
    assert_ok(tensord_replay_open(value, &replay));
    assert_ok(tensord_replay_rows(replay, 0, INT64_MAX, &rows));
    assert_counts_and_free(rows, STEPS);
    tensord_replay_close(replay);
    tensord_free(value);
}

static void a_failure_names_the_file_and_sets_nothing(void **state) {
    (void)state;
    tensord_value *value = NULL;
    bool found = true;
    assert_fails(tensord_load(store, "data", path, NULL, &value), TENSORD_E_SYSTEM, path);
    save_and_free(counting(ROWS));
    FILE *file = fopen(path, "r+e");
    assert_non_null(file);
    assert_int_equal(fseek(file, 10 * ROWS, SEEK_SET), 0);
    fputs("damage", file);
    fclose(file);
    assert_fails(tensord_load(store, "data", path, NULL, &value), TENSORD_E_DAMAGED, path);
    assert_null(value);
    assert_ok(tensord_contains(store, "data", &found));
    assert_false(found);
    assert_ok(tensord_new(0, NULL, &value));
    assert_fails(tensord_save(value, path), TENSORD_E_VALUE, "in a store");
    tensord_free(value);
}

#define WITH_STORE(function) cmocka_unit_test_setup_teardown(function, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        WITH_STORE(a_tensordict_comes_back_with_or_without_a_name),
        WITH_STORE(options_choose_keys_and_a_batch_size),
        WITH_STORE(a_queue_comes_back),
        WITH_STORE(a_buffer_comes_back),
        WITH_STORE(a_failure_names_the_file_and_sets_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
