// What libtensord gives a dataset or a replay buffer that is one shard among several.
#include <math.h>
#include <tensord.h>

#include "tensor/epoch.h"
#include "tests/c/harness.h"

enum { ROWS = 23, LONGEST = 1500 };

static tensord_store *store;
static tensord_value *data;
static int64_t numbers[LONGEST];

static int set_up(void **state) {
    remember_resources(state);
    tensord_array array = {numbers, TENSORD_INT64, 1, (int64_t[]){ROWS}};
    tensord_value *own = NULL;
    assert_ok(tensord_launch(&(tensord_options){.memory = "64MiB"}, &store));
    assert_ok(tensord_new(1, array.shape, &own));
    assert_ok(tensord_set_array(own, TENSORD_KEY("x"), &array));
    assert_ok(tensord_copy_to(store, own, TENSORD_CPU, &data));
    tensord_free(own);
    return 0;
}

static int tear_down(void **state) {
    tensord_free(data);
    await_empty(store);
    tensord_close(store);
    return compare_resources(state);
}

static void check_paced_epoch(const struct sharing *sharing, int64_t length) {
    int64_t whole = sharing->batch_size * sharing->world_size;
    int64_t least = sharing->drops_last ? whole : sharing->world_size;
    bool can =
        sharing->pace * least <= length && (sharing->drops_last || length <= sharing->pace * whole);
    assert_int_equal(sharing_check_pace(sharing, length) == TENSORD_OK, can);
    if (!can) return;
    struct sharing alone = {sharing->batch_size, sharing->world_size, sharing->drops_last};
    int64_t rows = 0;
    for (int64_t step = 0; step < sharing->pace; step++) {
        assert_int_equal(sharing_paced(sharing, length, step), rows);
        int64_t next = sharing_next(sharing, length, rows, step);
        assert_true(next >= least && next <= whole);
        if (sharing_steps(&alone, length) == sharing->pace)
            assert_int_equal(next, sharing_next(&alone, length, rows, step));
        rows += next;
    }
    assert_int_equal(rows, sharing->drops_last ? sharing->pace * whole : length);
}

static void every_pace_that_can_be_kept_is(void **state) {
    (void)state;
    for (int64_t length = 0; length < 60; length++)
        for (int64_t pace = 1; pace < 20; pace++)
            for (int kind = 0; kind < 32; kind++)
                check_paced_epoch(
                    &(struct sharing){1 + kind % 4, 1 + kind / 4 % 4, kind / 16, pace}, length);
}

static void a_paced_loader_seeks_by_the_step(void **state) {
    (void)state;
    tensord_loader *loader = NULL;
    tensord_stream *stream = NULL;
    tensord_value *batch = NULL;
    assert_fails(
        tensord_loader_new(store, NULL, data, &(tensord_loader_options){10, .steps = 2}, &loader),
        TENSORD_E_VALUE, "23 rows cannot give each of 1 ranks 2 batches of 1 to 10 rows");
    assert_ok(
        tensord_loader_new(store, NULL, data, &(tensord_loader_options){10, .steps = 5}, &loader));
    assert_fails(tensord_loader_seek(loader, &(tensord_position){.step = 6}), TENSORD_E_VALUE,
                 "no step 6");
    assert_ok(tensord_loader_seek(loader, &(tensord_position){.step = 4, .rows = 999}));
    assert_int_equal(tensord_loader_tell(loader).rows, 18);
    assert_ok(tensord_loader_pass(loader, NULL, &stream));
    assert_ok(tensord_next(stream, &batch));
    tensord_info info;
    assert_ok(tensord_describe(batch, NULL, &info));
    assert_int_equal(info.shape[0], 5);
    tensord_free(batch);
    assert_ok(tensord_next(stream, &batch));
    assert_null(batch);
    assert_int_equal(tensord_loader_tell(loader).epoch, 1);
    tensord_stream_free(stream);
    tensord_loader_free(loader);
}

static void a_shuffle_is_undone(void **state) {
    (void)state;
    for (int64_t length = 1; length <= LONGEST; length += 1 + length / 3) {
        int64_t moved = 0;
        for (int64_t at = 0; at < length; at++) numbers[at] = at;
        assert_ok(tensord_shuffle((uint64_t)length, false, length, length, numbers));
        for (int64_t at = 0; at < length; at++) moved += numbers[at] != at;
        assert_true(moved >= length - 8);
        assert_ok(tensord_shuffle((uint64_t)length, true, length, length, numbers));
        for (int64_t at = 0; at < length; at++) assert_int_equal(numbers[at], at);
    }
    int64_t length = INT64_C(1) << 50;
    int64_t last = length - 1;
    assert_ok(tensord_shuffle(1, false, length, 1, &last));
    assert_ok(tensord_shuffle(1, true, length, 1, &last));
    assert_int_equal(last, length - 1);
    assert_fails(tensord_shuffle(1, false, last, 1, &last), TENSORD_E_INDEX, "there is no row");
}

// Row n has the priority `first + n * rise`.
static void check_odds(tensord_sampler sampler, int64_t length, double first, double rise,
                       double summed, double least) {
    tensord_replay_options options = TENSORD_REPLAY_OPTIONS;
    options.settings.sampler = sampler;
    options.settings.capacity = ROWS;
    options.settings.alpha = 1;
    options.settings.eps = 0;
    tensord_value *value = NULL;
    tensord_value *batch = NULL;
    tensord_replay *replay = NULL;
    tensord_writer *writer = NULL;
    double priorities[ROWS];
    for (int row = 0; row < ROWS; row++) priorities[row] = first + row * rise;
    assert_ok(tensord_replay_new(store, NULL, &options, &value));
    assert_ok(tensord_replay_open(value, &replay));
    assert_ok(tensord_writer_open(replay, 0, &writer));
    assert_ok(tensord_writer_extend(
        writer, data, NULL, &(tensord_array){priorities, TENSORD_FLOAT64, 1, (int64_t[]){ROWS}}));
    assert_ok(tensord_writer_end_episode(writer, NULL));
    assert_ok(tensord_replay_sample(
        replay, &(tensord_sample_options){4, length, .tells_odds = true}, &batch));
    tensord_array odds;
    assert_ok(tensord_extra(batch, "odds", &odds));
    const double *told = odds.data;
    assert_true(fabs(told[0] - summed) < 1e-9);
    assert_true(told[1] == least);
    tensord_array_release(&odds);
    tensord_free(batch);
    tensord_writer_close(writer);
    tensord_replay_close(replay);
    tensord_free(value);
}

static void a_sample_tells_its_odds(void **state) {
    (void)state;
    check_odds(TENSORD_SAMPLE_UNIFORM, 0, 2, 1, ROWS, 1);
    check_odds(TENSORD_SAMPLE_UNIFORM, 20, 2, 1, 4, 1);
    check_odds(TENSORD_SAMPLE_PRIORITIZED, 0, 2, 1, 299, 2);
    check_odds(TENSORD_SAMPLE_PRIORITIZED, 22, 33, -1, 65, 32);
    check_odds(TENSORD_SAMPLE_PRIORITIZED, 0, 0, 0, 0, INFINITY);
}

static void a_ticket_can_be_for_reading_only(void **state) {
    (void)state;
    void *ticket = NULL;
    size_t length = 0;
    tensord_store *other = NULL;
    tensord_value *opened = NULL;
    tensord_array leaf;
    assert_ok(tensord_connect(&(tensord_options){.socket = tensord_store_socket(store)}, &other));
    assert_true(tensord_store_instance(other) == tensord_store_instance(store));
    assert_ok(tensord_ticket_readonly(data, &ticket, &length));
    assert_ok(tensord_redeem(other, ticket, length, &opened));
    assert_ok(tensord_leaf(opened, TENSORD_KEY("x"), &leaf));
    assert_true(leaf.flags & TENSORD_READONLY);
    tensord_array_release(&leaf);
    tensord_free(opened);
    tensord_close(other);
    free(ticket);
}

#define WITH_STORE(function) cmocka_unit_test_setup_teardown(function, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(every_pace_that_can_be_kept_is),
        WITH_STORE(a_paced_loader_seeks_by_the_step),
        TEST(a_shuffle_is_undone),
        WITH_STORE(a_sample_tells_its_odds),
        WITH_STORE(a_ticket_can_be_for_reading_only),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
