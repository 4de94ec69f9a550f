// Replay buffers.
#include "tests/faults/data.h"
#include "tests/faults/run.h"

enum { CAPACITY = 8, STEPS = 64 };
static const uint64_t seed = 5;

// Step n has the frames n and n + 1, so that it shares one with the next. Each fourth ends an
// episode.
static tensord_value *steps_from(int first, int count) {
    static int64_t frames[STEPS];
    static double rewards[STEPS];
    static bool dones[STEPS];
    for (int at = 0; at < STEPS; at++) rewards[at] = at;
    for (int at = 0; at < STEPS; at++) dones[at] = (frames[at] = at) % 4 == 3;
    tensord_value *steps = GIVEN(tensord_new, 1, INTS(count));
    tensord_array stack = {frames + first, TENSORD_INT64, 2, INTS(count, 2), INTS(1, 1)};
    MUST(tensord_set_array(steps, KEY("obs"), &stack));
    stack.data = frames + first + 1;
    MUST(tensord_set_array(steps, KEY("next", "obs"), &stack));
    MUST(tensord_set_array(steps, KEY("reward"), &VECTOR(TENSORD_FLOAT64, count, rewards + first)));
    MUST(tensord_set_array(steps, KEY("done"), &VECTOR(TENSORD_BOOL, count, dones + first)));
    return steps;
}

static tensord_value *one_step(int number) {
    return GIVEN(tensord_take, steps_from(number, 1), &TENSORD_AT(0), 1);
}

static tensord_replay_options options_for(tensord_sampler sampler) {
    static const char *const obs[] = {"obs", NULL};
    static const char *const next_obs[] = {"next", "obs", NULL};
    static const tensord_key_rule rules[] = {{TENSORD_RULE_STACK, obs, NULL, 2},
                                             {TENSORD_RULE_NEXT, next_obs, obs}};
    tensord_replay_options options = TENSORD_REPLAY_OPTIONS;
    options.settings.capacity = CAPACITY;
    options.settings.sampler = sampler;
    options.rules = rules;
    options.rule_count = 2;
    options.seed = &seed;
    options.device = device;
    return options;
}

static tensord_replay *replay_of(tensord_value *value) {
    return OPEN(tensord_replay, tensord_replay_close, tensord_replay_open, value);
}

static tensord_writer *writer_of(tensord_replay *replay, int64_t environments) {
    return OPEN(tensord_writer, tensord_writer_close, tensord_writer_open, replay, environments);
}

// Gives a handle that has yet to learn of the buffer's rows.
static tensord_replay *filled(tensord_replay_options options, tensord_value *steps) {
    tensord_value *value = GIVEN(tensord_replay_new, store, "replay", &options);
    tensord_replay *replay = NULL;
    tensord_writer *writer = NULL;
    MUST(tensord_replay_open(value, &replay));
    MUST(tensord_writer_open(replay, 0, &writer));
    MUST(tensord_writer_extend(writer, steps, NULL, NULL));
    tensord_writer_close(writer);
    tensord_replay_close(replay);
    return replay_of(value);
}

static void making_a_buffer(void) {
    tensord_replay_options options = options_for(TENSORD_SAMPLE_PRIORITIZED);
    options.settings.remover = TENSORD_REMOVE_LOWEST;
    options.like = one_step(0);
    tensord_replay *replay = replay_of(MAKE(tensord_replay_new, store, "replay", &options));
    options.exist_ok = true;
    MAKE(tensord_replay_new, store, "replay", &options);
    MAKE(tensord_replay_model, replay);
    tensord_replay_settings settings;
    tensord_replay_stats stats;
    int its_device = 0;
    STEP(tensord_replay_describe(replay, &settings, &its_device));
    STEP(tensord_replay_set_limits(replay, &(tensord_replay_limits){2}));
    STEP(tensord_replay_get_stats(replay, &stats));
    CHECK(settings.capacity == CAPACITY && its_device == device && stats.limits.min_size == 2);
}

static void adding(void) {
    tensord_replay_options options = options_for(TENSORD_SAMPLE_PRIORITIZED);
    options.limits = (tensord_replay_limits){1, 1, 100};
    tensord_replay *replay = replay_of(GIVEN(tensord_replay_new, store, "replay", &options));
    tensord_value *step = one_step(0);
    tensord_value *steps = steps_from(2, 2);
    tensord_array leaves[] = {VECTOR(TENSORD_INT64, 2, INTS(1, 2)),
                              VECTOR(TENSORD_INT64, 2, INTS(2, 3)),
                              NUMBER(1),
                              {&(bool){false}, TENSORD_BOOL}};
    tensord_array mask = VECTOR(TENSORD_BOOL, 2, ((bool[]){true, false}));
    tensord_writer *writer = writer_of(replay, 0);
    STEP(tensord_writer_add(writer, step, NULL, &NUMBER(2)));
    STEP(tensord_writer_add_leaves(writer, leaves, 4, NULL, NULL));
    STEP(tensord_writer_extend(writer, steps, NULL, NULL));
    STEP(tensord_writer_end_episode(writer, NULL));
    writer = writer_of(replay, 2);
    STEP(tensord_writer_add(writer, steps, &mask, NULL));
    STEP(tensord_writer_end_episode(writer, &mask));
}

// Each environment keeps its latest frames, so the buffer must get more cells.
static void growing(void) {
    tensord_replay *replay = filled(options_for(TENSORD_SAMPLE_UNIFORM), steps_from(0, 3));
    tensord_value *steps = steps_from(9, 8);
    tensord_writer *writer = writer_of(replay, 8);
    STEP(tensord_writer_add(writer, steps, NULL, NULL));
}

// The writer asks for cells to fill, and the buffer grows to lend them. Its ring does without.
static void adding_large_rows(void) {
    tensord_replay_options options = options_for(TENSORD_SAMPLE_PRIORITIZED);
    options.settings.capacity = LARGE_ROWS;
    options.rule_count = 0;
    options.like = GIVEN(tensord_take, large_rows(), &TENSORD_AT(0), 1);
    tensord_replay *replay = replay_of(GIVEN(tensord_replay_new, store, "replay", &options));
    tensord_writer *writer = writer_of(replay, 0);
    for (int at = 0; at < 2; at++) STEP(tensord_writer_add(writer, options.like, NULL, NULL));
}

static tensord_value *sample(tensord_replay *replay, enum promise promise,
                             tensord_sample_options options) {
    return own_value(RESULT(tensord_value, promise, tensord_replay_sample, replay, &options));
}

static void sampling_windows(void) {
    tensord_replay *replay = filled(options_for(TENSORD_SAMPLE_UNIFORM), steps_from(0, 10));
    sample(replay, CHANGES_NOTHING, (tensord_sample_options){3, 2, .seed = &seed});
    sample(replay, CHANGES_NOTHING, (tensord_sample_options){3, 3, true, .seed = &seed});
    MAKE(tensord_replay_take, replay, &VECTOR(TENSORD_INT64, 2, INTS(9, 4)));
    MAKE(tensord_replay_rows, replay, 5, 3);
    STEP(tensord_replay_empty(replay));
}

static void sampling_by_priority(void) {
    tensord_replay_options options = options_for(TENSORD_SAMPLE_PRIORITIZED);
    options.settings.n_step = 2;
    tensord_replay *replay = filled(options, steps_from(0, 8));
    sample(replay, CHANGES_NOTHING, (tensord_sample_options){3, .beta = 1, .seed = &seed});
    STEP(tensord_replay_prioritize(replay, &VECTOR(TENSORD_INT64, 2, INTS(1, 2)),
                                   &VECTOR(TENSORD_INT64, 2, INTS(7, 9))));
    sample(replay, CHANGES_NOTHING, (tensord_sample_options){3, 2, .beta = 1, .seed = &seed});
}

static void sampling_without_replacement(void) {
    tensord_replay *replay =
        filled(options_for(TENSORD_SAMPLE_WITHOUT_REPLACEMENT), steps_from(0, 8));
    for (int at = 0; at < 2; at++) sample(replay, CHANGES_NOTHING, (tensord_sample_options){4});
}

static tensord_stream *batches_of(tensord_replay *replay, tensord_sample_options options) {
    return OPEN(tensord_stream, tensord_stream_free, tensord_replay_batches, replay, &options);
}

static void sampling_oldest(void) {
    tensord_replay *replay = filled(options_for(TENSORD_SAMPLE_OLDEST), steps_from(0, 8));
    sample(replay, KEEPS_RESULT, (tensord_sample_options){2});
    tensord_stream *stream = batches_of(replay, (tensord_sample_options){2});
    own_value(RESULT(tensord_value, KEEPS_RESULT, tensord_next, stream));
    sample(replay, KEEPS_RESULT, (tensord_sample_options){2});
}

static void sampling_wide(void) {
    tensord_replay_options options = options_for(TENSORD_SAMPLE_OLDEST);
    options.rule_count = 0;
    tensord_replay *replay = filled(options, wide_rows());
    tensord_value *model = NULL;
    MUST(tensord_replay_model(replay, &model));
    tensord_free(model);
    sample(replay, KEEPS_RESULT, (tensord_sample_options){2});
}

static void sampling_on_workers(void) {
    tensord_replay_options options = options_for(TENSORD_SAMPLE_OLDEST);
    options.settings.capacity = LARGE_ROWS;
    options.rule_count = 0;
    tensord_replay *replay = filled(options, large_rows());
    sample(replay, KEEPS_RESULT, (tensord_sample_options){LARGE_ROWS});
}

static void sampling_ahead(void) {
    tensord_replay *replay = filled(options_for(TENSORD_SAMPLE_PRIORITIZED), steps_from(0, 8));
    tensord_stream *stream = batches_of(replay, (tensord_sample_options){2, .seed = &seed});
    STEP(tensord_stream_set_beta(stream, 1));
    for (int at = 0; at < 3; at++) MAKE(tensord_next, stream);
}

static void sampling_and_uploading(void) {
    tensord_replay_options options = options_for(TENSORD_SAMPLE_OLDEST);
    options.device = TENSORD_CPU;
    tensord_replay *replay = filled(options, steps_from(0, 8));
    tensord_sample_options moved = {2, .moves = true, .device = device};
    sample(replay, KEEPS_RESULT, moved);
    tensord_stream *stream = batches_of(replay, moved);
    own_value(RESULT(tensord_value, KEEPS_RESULT, tensord_next, stream));
}

static void buffer_snapshots(void) {
    filled(options_for(TENSORD_SAMPLE_PRIORITIZED), steps_from(0, 10));
    tensord_value *value = GIVEN(tensord_get, store, "replay", NULL);
    STEP(tensord_save(value, "file"));
    MAKE(tensord_load, store, "copy", "file", NULL);
}

const struct scenario replay_scenarios[] = {
    SCENARIO(making_a_buffer),
    SCENARIO(adding, FAILS_SOCKETS),
    SCENARIO(growing),
    SCENARIO(adding_large_rows),
    SCENARIO(sampling_windows),
    SCENARIO(sampling_by_priority),
    SCENARIO(sampling_without_replacement),
    SCENARIO(sampling_oldest),
    SCENARIO(sampling_wide),
    SCENARIO(sampling_on_workers),
    SCENARIO(sampling_ahead),
    SCENARIO(buffer_snapshots),
    ON_GPU(adding),
    ON_GPU(sampling_by_priority),
    ON_GPU(sampling_oldest),
    ON_GPU(sampling_and_uploading),
    ON_GPU(buffer_snapshots),
    {0},
};
