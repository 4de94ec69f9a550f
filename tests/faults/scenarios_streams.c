// Loaders and queues.
#include "tests/faults/data.h"
#include "tests/faults/run.h"
#include "tests/faults/world.h"

static tensord_loader *loader_with(const char *name, tensord_value *data,
                                   tensord_loader_options options) {
    options.batch_size = 2;
    options.seed = 7;
    return OPEN(tensord_loader, tensord_loader_free, tensord_loader_new, store, name, data,
                &options);
}

static tensord_stream *pass_of(tensord_loader *loader, const tensord_maker *maker) {
    return OPEN(tensord_stream, tensord_stream_free, tensord_loader_pass, loader, maker);
}

static void take_all(tensord_stream *stream, int batches) {
    while (batches--) CHECK(MAKE(tensord_next, stream));
    CHECK(!MAKE(tensord_next, stream));
}

static void loading(void) {
    tensord_value *data = stored("data", small_rows(0, ROWS));
    tensord_loader *loader = loader_with("data", NULL, (tensord_loader_options){.shuffle = true});
    int64_t steps = 0;
    STEP(tensord_loader_length(loader, &steps));
    STEP(tensord_loader_set_epoch(loader, 3));
    tensord_stream *stream = pass_of(loader, NULL);
    tensord_value *batch = MAKE(tensord_next, stream);
    STEP(tensord_set_extra(batch, "ids", &NUMBER(5)));
    MUST(tensord_fill_entry(data, KEY("x"), &NUMBER(1))); // so that what is ahead is dropped
    take_all(stream, (int)steps - 1);
    tensord_position position = tensord_loader_tell(loader);
    OBSERVE(position);
    STEP(tensord_loader_seek(loader, &position));
}

static void loading_weighted(void) {
    tensord_value *data = stored(NULL, small_rows(0, ROWS));
    MUST(tensord_set_array(data, KEY("scale"),
                           &(tensord_array){INTS(4), TENSORD_INT64, .flags = TENSORD_UNBATCHED}));
    tensord_loader *loader = loader_with(
        NULL, data,
        (tensord_loader_options){.keys = (tensord_key[]){KEY("id"), KEY("scale")},
                                 .key_count = 2,
                                 .weights = &VECTOR(TENSORD_INT64, ROWS, INTS(1, 2, 3, 0, 1, 2))});
    tensord_stream *stream = pass_of(loader, NULL);
    MAKE(tensord_next, stream);
}

static struct {
    tensord_value *source;
    int64_t rows[64][2]; // by serial number
} ordered;

static tensord_status order(void *context, int64_t serial, tensord_value *source,
                            const tensord_array *rows, const tensord_position *position) {
    (void)context, (void)position;
    ordered.source = source;
    for (int at = 0; at < 2; at++) ordered.rows[serial][at] = ((int64_t *)rows->data)[at];
    return TENSORD_OK;
}

static tensord_status collect(void *context, int64_t serial, bool waits, tensord_value **batch) {
    (void)context, (void)waits;
    return tensord_take(ordered.source, &TENSORD_ROWS(ordered.rows[serial], 2), 1, batch);
}

static void loading_transformed(void) {
    tensord_loader *loader =
        loader_with(NULL, stored(NULL, small_rows(0, 4)), (tensord_loader_options){0});
    take_all(pass_of(loader, &(tensord_maker){NULL, 2, order, collect}), 2);
}

static void uploading(void) {
    tensord_value *data = GIVEN(tensord_copy_in, store, small_rows(0, 4));
    tensord_loader *loader =
        loader_with(NULL, data, (tensord_loader_options){.moves = true, .device = device});
    take_all(pass_of(loader, NULL), 2);
}

// Enough batches for their pinned memory to go round.
static void uploading_large(void) {
    static uint8_t row[1 << 19];
    tensord_value *one = GIVEN(tensord_new, 0, NULL);
    MUST(tensord_set_array(one, KEY("x"), &VECTOR(TENSORD_UINT8, sizeof row, row)));
    tensord_value *kept = GIVEN(tensord_copy_in, store, one);
    tensord_value *data = GIVEN(tensord_expand, kept, INTS(10), 1);
    tensord_loader *loader =
        loader_with(NULL, data, (tensord_loader_options){.moves = true, .device = device});
    take_all(pass_of(loader, NULL), 5);
}

static tensord_queue *end_of(tensord_value *queue) {
    return OPEN(tensord_queue, tensord_queue_close, tensord_queue_open, queue);
}

static void queues(void) {
    tensord_value *first = small_rows(0, 2);
    tensord_value *second = stored(NULL, small_rows(5, 3));
    tensord_queue *queue = end_of(MAKE(tensord_queue_new, store, "queue", NULL));
    int64_t length = 0;
    STEP(tensord_queue_put(queue, first));
    STEP(tensord_queue_put(queue, second));
    STEP(tensord_queue_finish(queue));
    STEP(tensord_queue_length(queue, &length));
    for (; length; length--) CHECK(MAKE(tensord_queue_get, queue));
    CHECK(!MAKE(tensord_queue_get, queue));
}

// From another connection, so that the consumer has yet to map the item's memory.
static void queue_of_wide_item(void) {
    tensord_queue *producer = NULL;
    MUST(tensord_queue_open(GIVEN(tensord_queue_new, observer, "queue", NULL), &producer));
    MUST(tensord_queue_put(producer, wide_rows()));
    MUST(tensord_queue_finish(producer));
    tensord_queue_close(producer);
    tensord_queue *queue = end_of(GIVEN(tensord_get, store, "queue", NULL));
    CHECK(own_value(RESULT(tensord_value, KEEPS_RESULT, tensord_queue_get, queue)));
    CHECK(!MAKE(tensord_queue_get, queue));
}

static void broadcast(void) {
    tensord_value *rows = small_rows(0, 2);
    tensord_value *queue =
        MAKE(tensord_queue_new, store, "queue", &(tensord_queue_options){.subscribers = 2});
    tensord_queue *ends[] = {end_of(queue), end_of(queue)};
    STEP(tensord_queue_put(ends[0], rows));
    for (int at = 0; at < 2; at++) CHECK(MAKE(tensord_queue_get, ends[at]));
}

static void queue_snapshots(void) {
    tensord_value *value = GIVEN(tensord_queue_new, store, "queue", NULL);
    tensord_queue *queue = end_of(value);
    for (int at = 0; at < 2; at++) MUST(tensord_queue_put(queue, stored(NULL, small_rows(at, 2))));
    STEP(tensord_save(value, "file"));
    queue = end_of(MAKE(tensord_load, store, "copy", "file", NULL));
    for (int at = 0; at < 2; at++) GIVEN(tensord_queue_get, queue);
}

const struct scenario stream_scenarios[] = {
    SCENARIO(loading),
    SCENARIO(loading_weighted),
    SCENARIO(loading_transformed),
    SCENARIO(queues),
    SCENARIO(queue_of_wide_item),
    SCENARIO(broadcast),
    SCENARIO(queue_snapshots),
    ON_GPU(uploading),
    ON_GPU(uploading_large),
    ON_GPU(loading),
    ON_GPU(queue_snapshots),
    {0},
};
