// Replay buffers through libtensord, against a real daemon.
#include <math.h>
#include <pthread.h>
#include <tensord.h>
#include <unistd.h>

#include "client/c/replay/writer.h"
#include "tests/c/harness.h"

enum { CAPACITY = 16, THREADS = 3, STEPS = 2000 };

static tensord_store *store;
#define OBS TENSORD_KEY("obs")
#define REWARD TENSORD_KEY("reward")
#define VECTOR(dtype, count, values) ((tensord_array){values, dtype, 1, (int64_t[]){count}})

static int set_up(void **state) {
    remember_resources(state);
    assert_ok(tensord_launch(&(tensord_options){.memory = "64MiB"}, &store));
    return 0;
}

// A thread that collects the replies to batches drawn ahead may be the last to let go.
static void await_resources(int count) {
    for (int tries = 0; count_resources() > count && tries < 30000; tries++) usleep(1000);
}

static int tear_down(void **state) {
    await_empty(store);
    tensord_close(store);
    return compare_resources(state);
}

static tensord_value *tree_of(const tensord_array *obs, const tensord_array *reward) {
    tensord_value *tree = NULL;
    assert_ok(tensord_new(0, NULL, &tree));
    assert_ok(tensord_set_array(tree, OBS, obs));
    assert_ok(tensord_set_array(tree, REWARD, reward));
    return tree;
}

// Its rows have "obs", a stack of two int64 frames, and a float64 "reward".
static tensord_replay *replay_with(tensord_sampler sampler, int64_t n_step) {
    tensord_replay_options options = TENSORD_REPLAY_OPTIONS;
    int64_t frames[2] = {0};
    double reward = 0;
    options.settings.capacity = CAPACITY;
    options.settings.sampler = sampler;
    options.settings.n_step = n_step;
    options.settings.gamma = options.settings.alpha = 1;
    options.like =
        tree_of(&VECTOR(TENSORD_INT64, 2, frames), &(tensord_array){&reward, TENSORD_FLOAT64});
    tensord_key_rule rule = {TENSORD_RULE_STACK, OBS, NULL, 2};
    options.rules = &rule;
    options.rule_count = 1;
    tensord_value *value = NULL;
    tensord_replay *replay = NULL;
    assert_ok(tensord_replay_new(store, NULL, &options, &value));
    assert_ok(tensord_replay_open(value, &replay));
    tensord_free(value);
    tensord_free(options.like);
    return replay;
}

static tensord_writer *writer_of(tensord_replay *replay, int64_t environments) {
    tensord_writer *writer = NULL;
    assert_ok(tensord_writer_open(replay, environments, &writer));
    return writer;
}

// The row whose frames are `step` and the next number, and whose reward is `step`.
static tensord_status add_step(tensord_writer *writer, int64_t step) {
    int64_t frames[] = {step, step + 1};
    tensord_array leaves[] = {VECTOR(TENSORD_INT64, 2, frames), {&step, TENSORD_INT64}};
    return tensord_writer_add_leaves(writer, leaves, 2, NULL, NULL);
}

static void add_steps(tensord_writer *writer, int64_t first, int64_t end) {
    for (int64_t step = first; step < end; step++) assert_ok(add_step(writer, step));
}

static tensord_replay_stats stats_of(tensord_replay *replay) {
    tensord_replay_stats stats;
    assert_ok(tensord_replay_get_stats(replay, &stats));
    return stats;
}

// Of a leaf, or else of an extra.
static void assert_holds(tensord_value *batch, const char *name, const void *values, size_t bytes) {
    tensord_array array;
    if (tensord_leaf(batch, TENSORD_KEY(name), &array))
        assert_ok(tensord_extra(batch, name, &array));
    assert_int_equal(shape_numel(array.ndim, array.shape) * dtype_size(array.dtype), bytes);
    assert_memory_equal(array.data, values, bytes);
    tensord_array_release(&array);
}
#define ASSERT_HOLDS(batch, name, type, ...)                                                       \
    assert_holds(batch, name, (type[]){__VA_ARGS__}, sizeof((type[]){__VA_ARGS__}))

static bool is_whole(tensord_value *batch) {
    tensord_array obs;
    tensord_array rewards;
    if (tensord_leaf(batch, OBS, &obs) || tensord_leaf(batch, REWARD, &rewards)) return false;
    const int64_t *frames = obs.data;
    int64_t at = 0;
    while (at < obs.shape[0] && frames[2 * at + 1] == frames[2 * at] + 1 &&
           (double)frames[2 * at] == ((double *)rewards.data)[at])
        at++;
    bool all = at == obs.shape[0];
    tensord_array_release(&obs);
    tensord_array_release(&rewards);
    return all;
}

static void steps_come_back_summed_and_in_order(void **state) {
    (void)state;
    tensord_replay *replay = replay_with(TENSORD_SAMPLE_OLDEST, 2);
    tensord_writer *writer = writer_of(replay, 0);
    add_steps(writer, 1, 4);
    assert_ok(tensord_writer_end_episode(writer, NULL));
    add_steps(writer, 4, 6);
    tensord_writer_close(writer);

    tensord_value *batch = NULL;
    assert_ok(tensord_replay_rows(replay, 2, 9, &batch));
    ASSERT_HOLDS(batch, "obs", int64_t, 3, 4, 4, 5, 5, 6);
    ASSERT_HOLDS(batch, "previous", int64_t, 1, -1, 3);
    tensord_free(batch);
    assert_ok(tensord_replay_sample(replay, &(tensord_sample_options){4}, &batch));
    ASSERT_HOLDS(batch, "ids", int64_t, 0, 1, 2, 3);
    ASSERT_HOLDS(batch, "reward", double, 3, 5, 3, 9);
    tensord_free(batch);
    assert_int_equal(stats_of(replay).length, 1);
    tensord_replay_close(replay);
}

static void a_vector_writer_takes_strides_masks_and_priorities(void **state) {
    (void)state;
    tensord_replay *replay = replay_with(TENSORD_SAMPLE_PRIORITIZED, 1);
    tensord_writer *writer = writer_of(replay, 2);
    int64_t numbers[] = {0, 1, 2, 3, 4};
    int64_t shape[] = {2, 2, 2};
    bool wanted[] = {true, false, true, true};
    float priorities[] = {1, NAN, 3, 4};
    tensord_value *batch =
        tree_of(&(tensord_array){numbers, TENSORD_INT64, 3, shape, (int64_t[]){2, 1, 1}},
                &(tensord_array){numbers, TENSORD_INT64, 2, shape});
    tensord_array given = {priorities, TENSORD_FLOAT32, 2, shape};
    assert_fails(tensord_writer_extend(writer, batch, NULL, &given), TENSORD_E_VALUE, "finite");
    assert_ok(tensord_writer_extend(writer, batch, &(tensord_array){wanted, TENSORD_BOOL, 2, shape},
                                    &given));
    assert_ok(tensord_writer_end_episode(writer, NULL));
    tensord_free(batch);

    assert_ok(tensord_replay_prioritize(replay, &VECTOR(TENSORD_INT64, 1, numbers + 1),
                                        &(tensord_array){numbers, TENSORD_INT64}));
    assert_ok(tensord_replay_take(replay, &VECTOR(TENSORD_INT64, 3, numbers), &batch));
    ASSERT_HOLDS(batch, "obs", int64_t, 0, 1, 2, 3, 3, 4);
    ASSERT_HOLDS(batch, "priorities", double, 1, 0, 4);
    tensord_free(batch);
    assert_ok(tensord_replay_sample(replay, &(tensord_sample_options){1, 2, .beta = 1}, &batch));
    ASSERT_HOLDS(batch, "reward", double, 0, 2);
    ASSERT_HOLDS(batch, "weights", float, 1);
    tensord_free(batch);
    tensord_writer_close(writer);
    tensord_replay_close(replay);
}

static void what_is_refused_sets_and_adds_nothing(void **state) {
    (void)state;
    tensord_replay *replay = replay_with(TENSORD_SAMPLE_UNIFORM, 1);
    tensord_writer *writer = NULL;
    tensord_value *value = NULL;
    tensord_replay_options options = TENSORD_REPLAY_OPTIONS;
    options.settings.capacity = 0;
    assert_fails(tensord_replay_new(store, "replay", &options, &value), TENSORD_E_VALUE,
                 "capacity");
    assert_fails(tensord_writer_open(replay, -1, &writer), TENSORD_E_VALUE, "environments");
    assert_fails(tensord_replay_sample(replay, &(tensord_sample_options){1}, &value),
                 TENSORD_E_VALUE, "empty");
    assert_true(!value && !writer);

    writer = writer_of(replay, 0);
    double numbers[] = {1, 2.5};
    tensord_array leaves[] = {VECTOR(TENSORD_FLOAT64, 2, numbers), {NULL, TENSORD_FLOAT64}};
    assert_fails(tensord_writer_add_leaves(writer, leaves, 1, NULL, NULL), TENSORD_E_MISMATCH,
                 "has 2");
    assert_fails(tensord_writer_add_leaves(writer, leaves, 2, NULL, NULL), TENSORD_E_MISMATCH,
                 "obs");
    numbers[1] = 2;
    assert_fails(tensord_writer_add_leaves(writer, leaves, 2, NULL, NULL), TENSORD_E_VALUE, "NULL");
    assert_int_equal(stats_of(replay).added, 0);

    assert_ok(tensord_replay_model(replay, &value));
    tensord_replay *other = NULL;
    assert_fails(tensord_replay_open(value, &other), TENSORD_E_TYPE, "not a replay buffer");
    tensord_free(value);
    tensord_writer_close(writer);
    tensord_replay_close(replay);
}

static void *write_and_sample(void *shared) {
    tensord_writer *writer = shared;
    bool is_sound = true;
    for (int step = 0; step < STEPS && is_sound; step++) {
        tensord_value *batch = NULL;
        is_sound = !add_step(writer, step);
        if (!is_sound || step % 8) continue;
        is_sound = !tensord_replay_sample(writer->replay, &(tensord_sample_options){8}, &batch) &&
                   is_whole(batch);
        tensord_free(batch);
    }
    return is_sound ? shared : NULL;
}

static void threads_share_a_writer_under_a_limit(void **state) {
    (void)state;
    tensord_replay *replay = replay_with(TENSORD_SAMPLE_PRIORITIZED, 1);
    tensord_writer *writer = writer_of(replay, 0);
    add_steps(writer, 0, 1);
    assert_ok(tensord_replay_set_limits(replay, &(tensord_replay_limits){1, 8, 1 << 20}));
    pthread_t threads[THREADS];
    for (int at = 0; at < THREADS; at++)
        assert_int_equal(pthread_create(&threads[at], NULL, write_and_sample, writer), 0);
    for (int at = 0; at < THREADS; at++) {
        void *result = NULL;
        pthread_join(threads[at], &result);
        assert_non_null(result);
    }
    assert_int_equal(stats_of(replay).added, 1 + THREADS * STEPS);
    tensord_writer_close(writer);
    tensord_replay_close(replay);
}

enum { WIDE_ROWS = 24, WIDE_WORDS = 1 << 13, WIDE_ROUNDS = 6 };

// Each row has its number in every word.
static void *extend_by_wide_rows(void *writer) {
    int64_t *words = malloc(sizeof *words * WIDE_ROWS * WIDE_WORDS);
    for (int64_t at = 0; at < (int64_t)WIDE_ROWS * WIDE_WORDS; at++) words[at] = at / WIDE_WORDS;
    tensord_value *rows = NULL;
    tensord_array array = {words, TENSORD_INT64, 2, (int64_t[]){WIDE_ROWS, WIDE_WORDS}};
    tensord_status status = tensord_new(1, array.shape, &rows);
    if (!status) status = tensord_set_array(rows, OBS, &array);
    for (int round = 0; round < WIDE_ROUNDS && !status; round++)
        status = tensord_writer_extend(writer, rows, NULL, NULL);
    tensord_free(rows);
    free(words);
    return status ? NULL : writer;
}

static void threads_share_a_writer_that_fills_cells_itself(void **state) {
    (void)state;
    tensord_replay_options options = TENSORD_REPLAY_OPTIONS;
    options.settings.capacity = (int64_t)8 * WIDE_ROWS;
    tensord_value *value = NULL;
    tensord_replay *replay = NULL;
    assert_ok(tensord_replay_new(store, NULL, &options, &value));
    assert_ok(tensord_replay_open(value, &replay));
    tensord_writer *writer = writer_of(replay, 0);
    pthread_t threads[THREADS];
    for (int at = 0; at < THREADS; at++)
        assert_int_equal(pthread_create(&threads[at], NULL, extend_by_wide_rows, writer), 0);
    for (int at = 0; at < THREADS; at++) {
        void *result = NULL;
        pthread_join(threads[at], &result);
        assert_non_null(result);
    }
    assert_non_null(writer->stock.extras);
    assert_int_equal(stats_of(replay).added, THREADS * WIDE_ROUNDS * WIDE_ROWS);
    tensord_value *rows = NULL;
    tensord_array array;
    assert_ok(tensord_replay_rows(replay, 0, options.settings.capacity, &rows));
    assert_ok(tensord_leaf(rows, OBS, &array));
    const int64_t *words = array.data;
    int64_t wrong = 0;
    for (int64_t at = 0; at < options.settings.capacity * WIDE_WORDS; at++)
        wrong += words[at] != at / WIDE_WORDS % WIDE_ROWS;
    assert_int_equal(wrong, 0);
    tensord_array_release(&array);
    tensord_free(rows);
    tensord_free(value);
    tensord_writer_close(writer);
    tensord_replay_close(replay);
}

// Mostly small numbers, so that many entries get past the first checks.
static void scribble(tensord_writer *writer) {
    const struct ring_geometry *geometry = &writer->packer.geometry;
    for (int at = 0; at < CAPACITY; at++) {
        struct entry *entry = writer_entry(writer, at);
        *entry = (struct entry){random_below(INT64_MAX), random_below(20) ? -1 : NAN,
                                random_below(20) ? 0 : UINT32_MAX, (uint16_t)random_below(32),
                                (uint16_t)random_below(3)};
        frame_code *codes = (frame_code *)((char *)entry + geometry->codes);
        for (int frame = 0; frame < 2; frame++)
            codes[frame] = (frame_code)random_below(random_below(9) ? 3 : 1 << 16);
    }
    writer->ring->positions.read = (uint64_t)random_below(INT64_MAX);
    writer->ring->positions.written = random_below(5) ? CAPACITY : (uint64_t)-random_below(3);
}

static void a_ring_that_is_scribbled_on_harms_no_other(void **state) {
    (void)state;
    tensord_replay *replay = replay_with(TENSORD_SAMPLE_PRIORITIZED, 1);
    tensord_writer *sound = writer_of(replay, 0);
    for (int64_t round = 0; round < 300; round++) {
        tensord_writer *writer = writer_of(replay, 0);
        add_steps(writer, 0, 1);
        assert_int_not_equal(stats_of(replay).length, 0);
        scribble(writer);
        int64_t added = stats_of(replay).added;
        add_steps(sound, round, round + CAPACITY);
        tensord_value *batch = NULL;
        assert_ok(tensord_replay_sample(replay, &(tensord_sample_options){99}, &batch));
        assert_true(is_whole(batch));
        assert_int_equal(stats_of(replay).added, added + CAPACITY);
        tensord_free(batch);
        tensord_writer_close(writer);
    }
    assert_int_equal(stats_of(replay).writers, 1);
    tensord_writer_close(sound);
    tensord_replay_close(replay);
}

static void writers_and_streams_outlive_their_buffer_and_store(void **state) {
    int resources = count_resources();
    set_up(state);
    tensord_replay *replay = replay_with(TENSORD_SAMPLE_UNIFORM, 1);
    tensord_writer *writer = writer_of(replay, 0);
    tensord_stream *stream = NULL;
    tensord_value *batch = NULL;
    assert_ok(tensord_replay_batches(replay, &(tensord_sample_options){2}, &stream));
    tensord_replay_close(replay);
    add_steps(writer, 7, 8);
    assert_fails(tensord_stream_set_beta(stream, -1), TENSORD_E_VALUE, "beta");
    for (int step = 0; step < 5; step++) {
        assert_ok(tensord_next(stream, &batch));
        ASSERT_HOLDS(batch, "reward", double, 7, 7);
        tensord_free(batch);
    }
    tensord_close(store);
    assert_fails(add_step(writer, 8), TENSORD_E_DISCONNECTED, "closed");
    assert_fails(tensord_next(stream, &batch), TENSORD_E_DISCONNECTED, "closed");
    tensord_writer_close(writer);
    tensord_stream_free(stream);
    await_resources(resources);
}

static void a_sample_outlasts_emptying_and_its_clone_can_be_made_one(void **state) {
    (void)state;
    tensord_replay *replay = replay_with(TENSORD_SAMPLE_OLDEST, 1);
    tensord_writer *writer = writer_of(replay, 0);
    tensord_replay_settings settings;
    int device = -1;
    assert_ok(tensord_replay_describe(replay, &settings, &device));
    assert_true(settings.capacity == CAPACITY && settings.max_samples == 1);
    assert_int_equal(device, TENSORD_CPU);

    tensord_value *batch = NULL;
    tensord_value *clone = NULL;
    add_steps(writer, 5, 10);
    assert_ok(tensord_replay_sample(replay, &(tensord_sample_options){2}, &batch));
    assert_ok(tensord_replay_empty(replay));
    assert_int_equal(stats_of(replay).length, 0);
    ASSERT_HOLDS(batch, "reward", double, 5, 6);

    int64_t ids[] = {7, 9};
    assert_ok(tensord_clone(batch, &clone));
    assert_true(tensord_is_sample(batch) && !tensord_is_sample(clone));
    assert_ok(tensord_set_extra(clone, "ids", &VECTOR(TENSORD_INT64, 2, ids)));
    tensord_mark_sample(clone);
    ids[0] = 0;
    assert_true(tensord_is_sample(clone));
    ASSERT_HOLDS(clone, "ids", int64_t, 7, 9);
    tensord_free(clone);
    tensord_free(batch);
    tensord_writer_close(writer);
    tensord_replay_close(replay);
}

#define WITH_STORE(function) cmocka_unit_test_setup_teardown(function, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        WITH_STORE(steps_come_back_summed_and_in_order),
        WITH_STORE(a_vector_writer_takes_strides_masks_and_priorities),
        WITH_STORE(what_is_refused_sets_and_adds_nothing),
        WITH_STORE(threads_share_a_writer_under_a_limit),
        WITH_STORE(threads_share_a_writer_that_fills_cells_itself),
        WITH_STORE(a_ring_that_is_scribbled_on_harms_no_other),
        WITH_STORE(a_sample_outlasts_emptying_and_its_clone_can_be_made_one),
        TEST(writers_and_streams_outlive_their_buffer_and_store),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
