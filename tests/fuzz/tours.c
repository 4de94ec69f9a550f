#include "tests/fuzz/tours.h"

#include <string.h>

#include "client/c/value.h"
#include "tests/fuzz/fuzz.h"

enum { ROWS = 4 };

char saved_file[64];
static volatile size_t seen;

// The first and the last element, since a lying reply can make a leaf huge at no cost.
static void read_array(tensord_array *array) {
    int64_t last = 0;
    bool is_empty = false;
    for (int dim = 0; dim < array->ndim; dim++) is_empty |= !array->shape[dim];
    for (int dim = 0; dim < array->ndim && !is_empty; dim++)
        last += (array->shape[dim] - 1) * array->strides[dim];
    const uint8_t *bytes = array->data;
    if (!is_empty) seen += bytes[0] + bytes[(last + 1) * tensord_dtype_size(array->dtype) - 1];
    tensord_array_release(array);
}

// Frees the value.
static void look_at(tensord_value *value) {
    static const char *const extras[] = {"ids", "weights", "mask", "priorities", "previous"};
    tensord_entries entries;
    tensord_array array;
    if (!value) return;
    tensord_describe(value, NULL, &(tensord_info){0});
    for (size_t at = 0; at < COUNT_OF(extras); at++)
        if (!tensord_extra(value, extras[at], &array)) read_array(&array);
    if (!tensord_entries_open(value, &entries)) {
        for (int at = 0; at < entries.count; at++)
            if (tensord_entries_leaf(&entries, at, &array)) read_array(&array);
        tensord_entries_close(&entries);
    }
    tensord_free(value);
}

// For a call whose last argument is its result.
#define LOOK_AT(function, ...)                                                                     \
    do {                                                                                           \
        tensord_value *result = NULL;                                                              \
        TRY(function(__VA_ARGS__, &result));                                                       \
        look_at(result);                                                                           \
    } while (0)

static tensord_status make_rows(void *context, tensord_value **rows) {
    (void)context;
    static float observations[ROWS * 2];
    static float rewards[ROWS];
    static bool done[ROWS] = {[ROWS - 1] = true};
    const int64_t *shape = (int64_t[]){ROWS, 2};
    CHECK_OK(tensord_new(1, shape, rows));
    CHECK_OK(tensord_set_array(*rows, TENSORD_KEY("obs"),
                               &(tensord_array){observations, TENSORD_FLOAT32, 2, shape}));
    CHECK_OK(tensord_set_array(*rows, TENSORD_KEY("next", "reward"),
                               &(tensord_array){rewards, TENSORD_FLOAT32, 1, shape}));
    return tensord_set_array(*rows, TENSORD_KEY("done"),
                             &(tensord_array){done, TENSORD_BOOL, 1, shape});
}

static tensord_status put_rows(tensord_store *store, tensord_value **stored) {
    AUTO_VALUE tensord_value *rows = NULL;
    TRY(make_rows(NULL, &rows));
    return tensord_put(store, "a", rows, stored);
}

static tensord_status use_names(tensord_store *store) {
    AUTO_VALUE tensord_value *value = NULL;
    AUTO_VALUE tensord_value *other = NULL;
    AUTO_FREE char **names = NULL;
    tensord_array array;
    TRY(tensord_get_or_create(store, "a", "tag", make_rows, NULL, &value));
    TRY(tensord_get(store, "a", &(tensord_get_options){.readonly = true}, &other));
    TRY(tensord_rename(value, TENSORD_KEY("done"), TENSORD_KEY("over"), true));
    TRY(tensord_leaf(other, TENSORD_KEY("obs"), &array));
    tensord_status status = tensord_array_isolate(&array);
    read_array(&array);
    TRY(status);
    TRY(tensord_contains(store, "a", &(bool){false}));
    TRY(tensord_names(store, &names));
    for (char **name = names; *name; name++) seen += strlen(*name);
    return tensord_delete(store, "a");
}

static tensord_status derive(tensord_store *store) {
    AUTO_VALUE tensord_value *value = NULL;
    AUTO_VALUE tensord_value *lazy = NULL;
    AUTO_VALUE tensord_value *copy = NULL;
    const tensord_index *rows = &TENSORD_ROWS(((int64_t[]){3, 0, 1, 1}), ROWS);
    tensord_array array;
    TRY(put_rows(store, &value));
    TRY(tensord_clone(value, &copy));
    TRY(tensord_assign(copy, rows, 1, value));
    TRY(tensord_assign(value, rows, 1, copy));
    TRY(tensord_lazy_stack((tensord_value *[]){value, copy}, 2, 1, &lazy));
    LOOK_AT(tensord_take, lazy, rows, 1);
    LOOK_AT(tensord_take, lazy, rows, 1);
    LOOK_AT(tensord_cat, ((tensord_value *[]){value, copy}), 2, 0);
    TRY(tensord_leaf(lazy, TENSORD_KEY("obs"), &array));
    read_array(&array);
    return TENSORD_OK;
}

static tensord_status use_tickets(tensord_store *store) {
    AUTO_VALUE tensord_value *value = NULL;
    AUTO_VALUE tensord_value *nested = NULL;
    AUTO_VALUE tensord_value *view = NULL;
    TRY(put_rows(store, &value));
    TRY(tensord_entry(value, TENSORD_KEY("next"), &nested));
    TRY(tensord_take(value, &TENSORD_AT(1), 1, &view));
    for (int at = 0; at < 2; at++) {
        AUTO_FREE void *ticket = NULL;
        size_t length = 0;
        TRY(tensord_ticket(at ? view : nested, &ticket, &length));
        LOOK_AT(tensord_redeem, store, ticket, length);
    }
    return TENSORD_OK;
}

static tensord_status watch(tensord_store *store) {
    AUTO_FREE tensord_stats *stats = NULL;
    AUTO_FREE tensord_name_stats *names = NULL;
    size_t count = 0;
    TRY(put_rows(store, NULL));
    TRY(tensord_get_stats(store, &stats));
    for (size_t at = 0; at < stats->operation_count; at++)
        seen += strlen(stats->operations[at].name);
    TRY(tensord_list(store, NULL, &names, &count));
    while (count--) seen += strlen(names[count].name);
    return tensord_stop(store, true);
}

static tensord_status drain(tensord_stream *stream) {
    tensord_status status = TENSORD_OK;
    for (int step = 0; step < 3 && !status; step++) {
        tensord_value *batch = NULL;
        status = tensord_next(stream, &batch);
        look_at(batch);
    }
    tensord_stream_free(stream);
    return status;
}

static tensord_status load_batches(tensord_store *store) {
    tensord_loader *loader = NULL;
    tensord_stream *stream = NULL;
    TRY(put_rows(store, NULL));
    TRY(tensord_loader_new(store, "a", NULL, &(tensord_loader_options){2, true}, &loader));
    tensord_status status = tensord_loader_pass(loader, NULL, &stream);
    tensord_loader_free(loader);
    return status ? status : drain(stream);
}

static void queue_drop(tensord_queue **queue) { tensord_queue_close(*queue); }

static tensord_status use_queue(tensord_store *store) {
    AUTO_VALUE tensord_value *value = NULL;
    AUTO_VALUE tensord_value *rows = NULL;
    CLEANUP(queue_drop) tensord_queue *queue = NULL;
    TRY(make_rows(NULL, &rows));
    TRY(tensord_queue_new(store, "q", NULL, &value));
    TRY(tensord_queue_open(value, &queue));
    TRY(tensord_queue_put(queue, rows));
    TRY(tensord_queue_length(queue, &(int64_t){0}));
    TRY(tensord_queue_finish(queue));
    LOOK_AT(tensord_queue_get, queue);
    LOOK_AT(tensord_queue_get, queue);
    return TENSORD_OK;
}

static tensord_status use_files(tensord_store *store) {
    AUTO_VALUE tensord_value *value = NULL;
    TRY(tensord_load(store, "b", "tests/data/tensordict-v1.tensord", NULL, &value));
    LOOK_AT(tensord_load, store, NULL, "tests/data/replay-v1.tensord", NULL);
    return tensord_save(value, saved_file);
}

static void replay_drop(tensord_replay **replay) { tensord_replay_close(*replay); }
static void writer_drop(tensord_writer **writer) { tensord_writer_close(*writer); }

static tensord_status fill_buffer(tensord_store *store, const tensord_replay_options *options,
                                  tensord_replay **replay) {
    AUTO_VALUE tensord_value *value = NULL;
    AUTO_VALUE tensord_value *rows = NULL;
    AUTO_VALUE tensord_value *row = NULL;
    CLEANUP(writer_drop) tensord_writer *writer = NULL;
    TRY(make_rows(NULL, &rows));
    TRY(tensord_take(rows, &TENSORD_AT(0), 1, &row));
    TRY(tensord_replay_new(store, "r", options, &value));
    TRY(tensord_replay_open(value, replay));
    TRY(tensord_writer_open(*replay, 0, &writer));
    TRY(tensord_writer_extend(writer, rows, NULL, NULL));
    TRY(tensord_writer_add(writer, row, NULL, NULL));
    return tensord_writer_end_episode(writer, NULL);
}

static tensord_status sample_windows(tensord_store *store) {
    CLEANUP(replay_drop) tensord_replay *replay = NULL;
    tensord_replay_options options = TENSORD_REPLAY_OPTIONS;
    options.settings = (tensord_replay_settings){8, TENSORD_SAMPLE_PRIORITIZED, .n_step = 2};
    options.rules = &(tensord_key_rule){TENSORD_RULE_STACK, TENSORD_KEY("obs"), .frames = 2};
    options.rule_count = 1;
    TRY(fill_buffer(store, &options, &replay));
    LOOK_AT(tensord_replay_sample, replay, &(tensord_sample_options){2, 3, true, 0.5});
    tensord_stream *stream = NULL;
    TRY(tensord_replay_batches(replay, &(tensord_sample_options){2}, &stream));
    return drain(stream);
}

static tensord_status manage_buffer(tensord_store *store) {
    CLEANUP(replay_drop) tensord_replay *replay = NULL;
    tensord_replay_options options = TENSORD_REPLAY_OPTIONS;
    const tensord_array ids = {(int64_t[]){1}, TENSORD_INT64, 1, (int64_t[]){1}};
    options.settings.capacity = 8;
    TRY(fill_buffer(store, &options, &replay));
    LOOK_AT(tensord_replay_model, replay);
    LOOK_AT(tensord_replay_rows, replay, 0, 3);
    LOOK_AT(tensord_replay_take, replay, &ids);
    TRY(tensord_replay_prioritize(replay, &ids, &ids));
    TRY(tensord_replay_get_stats(replay, &(tensord_replay_stats){0}));
    TRY(tensord_replay_set_limits(replay, &(tensord_replay_limits){0}));
    return tensord_replay_empty(replay);
}

tour *const tours[] = {use_names, derive,    use_tickets,    watch,        load_batches,
                       use_queue, use_files, sample_windows, manage_buffer};
const size_t tour_count = COUNT_OF(tours);
