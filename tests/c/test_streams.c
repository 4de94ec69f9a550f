// Loaders and queues through libtensord, against a real daemon.
#include <pthread.h>
#include <tensord.h>

#include "tests/c/harness.h"

enum { ROWS = 103, BATCH = 10, THREADS = 3, ITEMS = 100 };

static tensord_store *store;
#define ID TENSORD_KEY("id")

static int set_up(void **state) {
    int64_t ids[ROWS];
    for (int row = 0; row < ROWS; row++) ids[row] = row;
    tensord_array array = {ids, TENSORD_INT64, 1, (int64_t[]){ROWS}};
    remember_resources(state);
    tensord_value *data = NULL;
    tensord_value *stored = NULL;
    assert_ok(tensord_launch(&(tensord_options){.memory = "64MiB"}, &store));
    assert_ok(tensord_new(1, array.shape, &data));
    assert_ok(tensord_set_array(data, ID, &array));
    assert_ok(tensord_set_array(data, TENSORD_KEY("other"), &array));
    assert_ok(tensord_put(store, "data", data, &stored));
    tensord_free(data);
    tensord_free(stored);
    return 0;
}

static int tear_down(void **state) {
    assert_ok(tensord_delete(store, "data"));
    await_empty(store);
    tensord_close(store);
    return compare_resources(state);
}

static tensord_loader *loader_with(tensord_loader_options options) {
    tensord_loader *loader = NULL;
    assert_ok(tensord_loader_new(store, "data", NULL, &options, &loader));
    return loader;
}

static tensord_stream *pass_of(tensord_loader *loader, const tensord_maker *maker) {
    tensord_stream *stream = NULL;
    assert_ok(tensord_loader_pass(loader, maker, &stream));
    return stream;
}

// Counts the rows of up to `steps` batches in `seen`, frees the stream, and returns the steps.
static int tally(tensord_stream *stream, int steps, int *seen) {
    int step = 0;
    for (tensord_value *batch = NULL; step < steps; step++) {
        assert_ok(tensord_next(stream, &batch));
        if (!batch) break;
        tensord_array ids;
        tensord_array rows;
        assert_ok(tensord_extra(batch, "ids", &ids));
        assert_ok(tensord_leaf(batch, ID, &rows));
        tensord_free(batch);
        assert_int_equal(ids.shape[0], rows.shape[0]);
        assert_memory_equal(ids.data, rows.data, (size_t)ids.shape[0] * sizeof(int64_t));
        for (int64_t at = 0; at < ids.shape[0]; at++) seen[((int64_t *)ids.data)[at]]++;
        tensord_array_release(&ids);
        tensord_array_release(&rows);
    }
    tensord_stream_free(stream);
    return step;
}

static void ranks_share_what_is_left_of_an_epoch(void **state) {
    (void)state;
    int seen[ROWS] = {0};
    tensord_loader *alone = loader_with((tensord_loader_options){BATCH, true, .seed = 5});
    assert_ok(tensord_loader_set_epoch(alone, 7));
    assert_int_equal(tally(pass_of(alone, NULL), 4, seen), 4);
    tensord_position position = tensord_loader_tell(alone);
    tensord_loader_free(alone);
    assert_true(position.epoch == 7 && position.step == 4 && position.rows == 40);

    for (int rank = 0; rank < 3; rank++) {
        tensord_loader *loader =
            loader_with((tensord_loader_options){BATCH, true, .rank = rank, .world_size = 3});
        int64_t steps = 0;
        assert_ok(tensord_loader_length(loader, &steps));
        assert_int_equal(steps, 4);
        assert_ok(tensord_loader_seek(loader, &position));
        tensord_stream *stream = pass_of(loader, NULL);
        tensord_loader_free(loader);
        assert_int_equal(tally(stream, ROWS, seen), 3);
    }
    for (int row = 0; row < ROWS; row++) assert_int_equal(seen[row], 1);
}

static void keys_and_weights_choose(void **state) {
    (void)state;
    int seen[ROWS] = {0};
    float weights[ROWS] = {[42] = 0.5F};
    tensord_array array = {weights, TENSORD_FLOAT32, 1, (int64_t[]){ROWS}};
    tensord_loader *loader = loader_with((tensord_loader_options){
        BATCH, .keys = (tensord_key[]){ID}, .key_count = 1, .weights = &array});
    tensord_stream *stream = pass_of(loader, NULL);
    tensord_value *batch = NULL;
    assert_ok(tensord_next(stream, &batch));
    assert_fails(tensord_leaf(batch, TENSORD_KEY("other"), &array), TENSORD_E_KEY, "\"other\"");
    assert_fails(tensord_extra(batch, "mask", &array), TENSORD_E_KEY, "\"mask\"");
    tensord_free(batch);
    tally(stream, ROWS, seen);
    assert_int_equal(seen[42], ROWS - BATCH);
    tensord_loader_free(loader);
}

static void a_refused_loader_sets_and_keeps_nothing(void **state) {
    (void)state;
    tensord_loader *loader = NULL;
    tensord_loader_options options = {1, .world_size = 2, .keys = (tensord_key[]){ID}, 1};
    assert_fails(tensord_loader_new(store, "data", NULL, &options, &loader), TENSORD_E_VALUE,
                 "drop_last");
    assert_fails(tensord_loader_new(store, NULL, NULL, &options, &loader), TENSORD_E_TYPE, "name");
    options.weights = &(tensord_array){(double[]){1, -1}, TENSORD_FLOAT64, 1, (int64_t[]){2}};
    assert_fails(tensord_loader_new(store, "data", NULL, &options, &loader), TENSORD_E_VALUE,
                 "row 1");
    assert_null(loader);
}

struct workshop {
    tensord_value *made[4 * ROWS]; // by serial number
    bool fails;
};

static tensord_status order(void *context, int64_t serial, tensord_value *source,
                            const tensord_array *rows, const tensord_position *position) {
    assert_int_equal(*(int64_t *)rows->data, position->step * BATCH);
    return tensord_take(source, &(tensord_index){TENSORD_INDEX_ARRAY, .array = *rows}, 1,
                        &((struct workshop *)context)->made[serial]);
}

static tensord_status collect(void *context, int64_t serial, bool waits, tensord_value **batch) {
    (void)waits;
    struct workshop *workshop = context;
    if (workshop->fails) return FAIL(TENSORD_E_VALUE, "out of order");
    *batch = workshop->made[serial];
    workshop->made[serial] = NULL;
    return TENSORD_OK;
}

static void a_maker_may_fail_and_be_asked_again(void **state) {
    (void)state;
    int seen[ROWS] = {0};
    struct workshop workshop = {.fails = true};
    tensord_loader *loader = loader_with((tensord_loader_options){BATCH});
    tensord_stream *stream = pass_of(loader, &(tensord_maker){&workshop, 1000, order, collect});
    tensord_value *batch = NULL;
    assert_fails(tensord_next(stream, &batch), TENSORD_E_VALUE, "out of order");
    assert_null(batch);
    workshop.fails = false;
    assert_int_equal(tally(stream, ROWS, seen), 11);
    for (int row = 0; row < ROWS; row++) assert_int_equal(seen[row], 1);
    for (int serial = 0; serial < 4 * ROWS; serial++) tensord_free(workshop.made[serial]);
    tensord_loader_free(loader);
}

static tensord_queue *queue_with(const tensord_queue_options *options) {
    tensord_value *value = NULL;
    tensord_queue *queue = NULL;
    assert_ok(tensord_queue_new(store, NULL, options, &value));
    assert_ok(tensord_queue_open(value, &queue));
    tensord_free(value);
    return queue;
}

static tensord_status put_number(tensord_queue *queue, int64_t number) {
    tensord_value *item = NULL;
    tensord_status status = tensord_new(0, NULL, &item);
    if (!status) status = tensord_set_array(item, ID, &(tensord_array){&number, TENSORD_INT64});
    if (!status) status = tensord_queue_put(queue, item);
    tensord_free(item);
    return status;
}

// -1 at the end, and -2 on a failure.
static int64_t get_number(tensord_queue *queue) {
    tensord_value *item = NULL;
    tensord_array array = {0};
    if (tensord_queue_get(queue, &item)) return -2;
    int64_t number = !item ? -1 : tensord_leaf(item, ID, &array) ? -2 : *(int64_t *)array.data;
    tensord_array_release(&array);
    tensord_free(item);
    return number;
}

static void a_queue_is_bounded_and_ends(void **state) {
    (void)state;
    tensord_queue *queue = queue_with(NULL);
    int64_t length = 0;
    for (int at = 0; at < TENSORD_QUEUE_SIZE; at++) assert_ok(put_number(queue, at));
    double timeout = tensord_set_timeout(0.05);
    assert_int_equal(put_number(queue, 99), TENSORD_E_TIMEOUT);
    tensord_set_timeout(timeout);
    assert_ok(tensord_queue_length(queue, &length));
    assert_int_equal(length, TENSORD_QUEUE_SIZE);
    assert_ok(tensord_queue_finish(queue));
    assert_fails(put_number(queue, 99), TENSORD_E_FINISHED, "ended");
    for (int at = 0; at < TENSORD_QUEUE_SIZE; at++) assert_int_equal(get_number(queue), at);
    assert_int_equal(get_number(queue), -1);
    tensord_queue_close(queue);

    tensord_value *value = NULL;
    assert_fails(tensord_queue_new(store, NULL, &(tensord_queue_options){-1}, &value),
                 TENSORD_E_VALUE, "negative");
    assert_ok(tensord_get(store, "data", NULL, &value));
    assert_fails(tensord_queue_open(value, &queue), TENSORD_E_TYPE, "not a queue");
    tensord_free(value);
}

static _Atomic int times_got[ITEMS];

static void *produce(void *queue) {
    for (int at = 0; at < ITEMS; at++)
        if (put_number(queue, at)) break;
    return tensord_queue_finish(queue) ? NULL : queue;
}

static void *consume(void *queue) {
    int64_t number = 0;
    while ((number = get_number(queue)) >= 0) times_got[number]++;
    return number == -1 ? queue : NULL;
}

// As one subscriber, so that a second lease would be refused.
static void threads_share_an_end(void **state) {
    (void)state;
    tensord_queue *queue = queue_with(&(tensord_queue_options){2, THREADS, 1});
    pthread_t threads[2 * THREADS];
    for (int at = 0; at < 2 * THREADS; at++)
        assert_int_equal(pthread_create(&threads[at], NULL, at % 2 ? produce : consume, queue), 0);
    for (int at = 0; at < 2 * THREADS; at++) {
        void *result = NULL;
        assert_int_equal(pthread_join(threads[at], &result), 0);
        assert_non_null(result);
    }
    for (int at = 0; at < ITEMS; at++) assert_int_equal(times_got[at], THREADS);
    tensord_queue_close(queue);
}

static void ends_and_streams_may_be_freed_after_their_store(void **state) {
    set_up(state);
    tensord_loader *loader = loader_with((tensord_loader_options){BATCH});
    tensord_stream *stream = pass_of(loader, NULL);
    tensord_queue *queue = queue_with(NULL);
    tensord_value *batch = NULL;
    assert_ok(put_number(queue, 1));
    assert_int_equal(get_number(queue), 1);
    assert_ok(tensord_next(stream, &batch));
    tensord_free(batch);
    tensord_close(store);
    assert_fails(tensord_next(stream, &batch), TENSORD_E_DISCONNECTED, "closed");
    assert_fails(tensord_queue_get(queue, &batch), TENSORD_E_DISCONNECTED, "closed");
    tensord_queue_close(queue);
    tensord_loader_free(loader);
    tensord_stream_free(stream);
}

#define WITH_STORE(function) cmocka_unit_test_setup_teardown(function, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        WITH_STORE(ranks_share_what_is_left_of_an_epoch),
        WITH_STORE(keys_and_weights_choose),
        WITH_STORE(a_refused_loader_sets_and_keeps_nothing),
        WITH_STORE(a_maker_may_fail_and_be_asked_again),
        WITH_STORE(a_queue_is_bounded_and_ends),
        WITH_STORE(threads_share_an_end),
        TEST(ends_and_streams_may_be_freed_after_their_store),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
