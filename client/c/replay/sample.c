// Samples: one at a time, or as a stream.
#include <math.h>

#include "client/c/extras.h"
#include "client/c/local.h"
#include "client/c/replay/buffer.h"
#include "client/c/rows.h"
#include "client/c/stream.h"
#include "tensor/random.h"

// The batches by which a stream may lag behind new rows and priorities.
enum { MOST_LAG = 4 };

// The rows stay pinned until the reaper has seen the kernel end, and lets go of the token.
static tensord_status gather_on_gpu(tensord_replay *replay, struct node *given, bool sums,
                                    struct node **batch) {
    const struct packing *packing = replay->packing;
    const struct node *ids = dict_find(given, "ids");
    struct shape lead = shape_from(ids->ndim, ids->shape);
    TRY(extras_expect(given, "picked", picked_words(packing, node_numel(ids), sums)));
    const struct node *sent = dict_find(given, "picked");
    AUTO_PLAN struct plan plan = local_plan(replay->store);
    // A copy, since a reply that is kept is read again.
    int64_t *words = arena_take(&plan.arena, (size_t)node_numel(sent), sizeof *words);
    if (!words) return FAIL_NOMEM();
    if (node_numel(sent)) memcpy(words, sent->data, (size_t)node_numel(sent) * sizeof *words);
    struct picked picked = picked_over(packing, node_numel(ids), sums, words);
    struct cell_memory memory;
    TRY(replay_translate(given, picked.address_count, picked.rows, &memory));
    TRY(packing_gather(packing, memory, &picked, &lead, &plan, batch));
    TRY(local_place(replay->store, &plan, false));
    return local_run(replay->store, &plan, false);
}

static tensord_status add_weights(const struct node *rarities, double beta, struct node **extras) {
    struct node *weights = NULL;
    TRY(extras_add(extras, "weights", TENSORD_FLOAT32, &(struct shape){1, {rarities->shape[0]}},
                   &weights));
    for (int64_t at = 0; at < rarities->shape[0]; at++) {
        double rarity = ((const double *)rarities->data)[at];
        ((float *)weights->data)[at] =
            rarity > 1e-30 ? powf((float)rarity, (float)beta) : (float)pow(rarity, beta);
    }
    return TENSORD_OK;
}

static tensord_status add_mask(const struct node *ids, struct node **extras) {
    struct node *mask = NULL;
    struct shape shape = shape_from(ids->ndim, ids->shape);
    TRY(extras_add(extras, "mask", TENSORD_BOOL, &shape, &mask));
    for (int64_t at = 0; at < node_numel(ids); at++)
        ((bool *)mask->data)[at] = ((const int64_t *)ids->data)[at] >= 0;
    return TENSORD_OK;
}

// They are copied out, so that keeping a batch's ids keeps none of the store's memory.
static tensord_status keep_extras(struct node *given, const tensord_sample_options *options,
                                  struct node **extras) {
    static const char *const kept[] = {"ids", "priorities", "previous", "rarities"};
    for (size_t at = 0; at < sizeof kept / sizeof *kept - !options->tells_odds; at++) {
        const struct node *leaf = dict_find(given, kept[at]);
        struct node *copy = NULL;
        if (!leaf) continue;
        struct shape shape = shape_from(leaf->ndim, leaf->shape);
        TRY(extras_add(extras, kept[at], leaf->dtype, &shape, &copy));
        memcpy(copy->data, leaf->data, (size_t)leaf_bytes(leaf));
    }
    const struct node *rarities = dict_find(given, "rarities");
    if (rarities) TRY(add_weights(rarities, options->beta, extras));
    return options->pad ? add_mask(dict_find(given, "ids"), extras) : TENSORD_OK;
}

static tensord_status add_odds(struct reader *fields, struct node **extras) {
    struct node *odds = NULL;
    TRY(extras_add(extras, "odds", TENSORD_FLOAT64, &(struct shape){1, {2}}, &odds));
    for (int at = 0; at < 2; at++) ((double *)odds->data)[at] = read_double(fields);
    return read_check(fields, "sample");
}

static tensord_status read_sample(tensord_replay *replay, struct call *call,
                                  const tensord_sample_options *options, bool *may_go_ahead,
                                  tensord_value **batch) {
    const struct packing *packing = NULL;
    TRY(replay_packing(replay, NULL, 0, &packing));
    if (!packing) return FAIL(TENSORD_E_PROTOCOL, "a buffer without keys has given rows");
    struct reader fields = read_list(&call->value);
    *may_go_ahead = read_bool(&fields);
    AUTO_NODE struct node *given = NULL;
    AUTO_NODE struct node *tree = NULL;
    AUTO_NODE struct node *extras = NULL;
    TRY(read_extras(&fields, &call->blocks, &given));
    TRY(extras_expect(given, "ids", -1));
    TRY(replay->device ? gather_on_gpu(replay, given, read_bool(&fields), &tree)
                       : read_tree(&fields, &call->blocks, packing->model, &tree));
    TRY(keep_extras(given, options, &extras));
    if (options->tells_odds) TRY(add_odds(&fields, &extras));
    TRY(value_new(replay->store, node_take(&tree), batch));
    (*batch)->extras = node_take(&extras);
    (*batch)->is_sample = true;
    return TENSORD_OK;
}

static tensord_status check_beta(double beta) {
    if (beta >= 0 && beta < INFINITY) return TENSORD_OK;
    return FAIL(TENSORD_E_VALUE, "beta cannot be %g", beta);
}

static struct destination destination_of(const tensord_sample_options *options) {
    return (struct destination){options->moves, options->pins, options->device};
}

static tensord_status check_options(const tensord_sample_options *options) {
    struct destination destination = destination_of(options);
    if (options->pad && !options->length) return FAIL(TENSORD_E_VALUE, "pad needs a length");
    TRY(check_beta(options->beta));
    return destination_check(&destination);
}

static tensord_status sample_request(tensord_replay *replay, const tensord_sample_options *options,
                                     bool is_ahead, struct call **call) {
    tensord_replay_settings settings = {0};
    int device = 0;
    if (replay->value->readonly) TRY(tensord_replay_describe(replay, &settings, &device));
    if (settings.max_samples)
        return FAIL(TENSORD_E_READONLY,
                    "the handle is read-only, and sampling removes this buffer's rows");
    TRY(service_call(replay->value, OP_SAMPLE, 5, call));
    struct writer *writer = &(*call)->writer;
    write_int(writer, options->batch_size);
    write_int(writer, options->length);
    write_bool(writer, options->pad);
    if (options->seed) write_uint(writer, *options->seed);
    else write_nil(writer);
    write_bool(writer, is_ahead);
    if (!is_ahead) call_resume(&replay->kept, call);
    return TENSORD_OK;
}

// Rows that have been used up, and could not be delivered, go to the next sample like this one.
static void keep_sample(tensord_replay *replay, struct call **call) {
    struct reader fields = *call ? call_reply_fields(*call) : (struct reader){0};
    if (!read_bool(&fields)) call_keep(&replay->kept, call);
}

// A buffer on a GPU gives its samples there, and their weights too.
static struct destination final_destination(const tensord_replay *replay,
                                            const tensord_sample_options *options) {
    if (replay->device && !options->moves) return (struct destination){true, false, replay->device};
    return destination_of(options);
}

static tensord_status deliver(tensord_replay *replay, const tensord_sample_options *options,
                              struct call **call, tensord_value **batch) {
    AUTO_VALUE tensord_value *made = NULL;
    AUTO_VALUE tensord_value *delivered = NULL;
    bool may_go_ahead = false;
    TRY(service_wait(call, "the buffer to have rows to give"));
    TRY(read_sample(replay, *call, options, &may_go_ahead, &made));
    struct destination destination = final_destination(replay, options);
    TRY(destination_send(&destination, made, &delivered));
    TRY(destination_await(&destination));
    *batch = value_ref(delivered);
    return TENSORD_OK;
}

tensord_status tensord_replay_sample(tensord_replay *replay, const tensord_sample_options *options,
                                     tensord_value **batch) {
    AUTO_CALL struct call *call = NULL;
    TRY(check_options(options));
    TRY(sample_request(replay, options, false, &call));
    tensord_status status = deliver(replay, options, &call, batch);
    if (status) keep_sample(replay, &call);
    return status;
}

struct sampler {
    tensord_stream stream;
    tensord_replay *replay;
    tensord_sample_options options;
    _Atomic double beta;
    uint64_t seed;
};

static tensord_status order_sample(tensord_stream *stream, int ahead, struct order *order) {
    struct sampler *sampler = (struct sampler *)stream;
    tensord_sample_options options = sampler->options;
    uint64_t seed = random_at(sampler->seed, (uint64_t)(INT64_MAX - stream->left + ahead));
    if (options.seed) options.seed = &seed;
    TRY(sample_request(sampler->replay, &options, ahead > 0, &order->call));
    return call_start(order->call);
}

static tensord_status add_bytes(struct node *leaf, void *bytes) {
    *(int64_t *)bytes += leaf_bytes(leaf);
    return TENSORD_OK;
}

static tensord_status collect_sample(tensord_stream *stream, struct order *order, bool waits,
                                     tensord_value **batch) {
    struct sampler *sampler = (struct sampler *)stream;
    bool is_there = false;
    bool may_go_ahead = false;
    tensord_status status = order_finish(order, waits, &is_there);
    if (status == TENSORD_E_TIMEOUT && order->call)
        error_set("timed out waiting for the buffer to have rows to give");
    if (status || !is_there) return status;
    sampler->options.beta = sampler->beta;
    TRY(read_sample(sampler->replay, order->call, &sampler->options, &may_go_ahead, batch));
    int64_t bytes = 0;
    tree_visit((*batch)->node, add_bytes, &bytes);
    int depth = stream_depth(bytes) < MOST_LAG ? stream_depth(bytes) : MOST_LAG;
    stream->most_ahead = may_go_ahead ? depth : 0;
    return TENSORD_OK;
}

// Emptying the buffer and changing its limits show on the board. Adding rows does not.
static uint64_t count_changes(tensord_stream *stream) {
    return stream->store->board[((struct sampler *)stream)->replay->value->attachment->slot];
}

static void sampler_destroy(tensord_stream *stream) {
    tensord_replay_close(((struct sampler *)stream)->replay);
    free(stream);
}

static void salvage_sample(tensord_stream *stream, struct call **call) {
    keep_sample(((struct sampler *)stream)->replay, call);
}

static const struct stream_kind sampler_kind = {order_sample, collect_sample, count_changes,
                                                .destroy = sampler_destroy, salvage_sample};

tensord_status tensord_replay_batches(tensord_replay *replay, const tensord_sample_options *options,
                                      tensord_stream **stream) {
    tensord_replay_settings settings;
    int device = 0;
    TRY(check_options(options));
    TRY(tensord_replay_describe(replay, &settings, &device));
    struct sampler *sampler = calloc(1, sizeof *sampler);
    if (!sampler) return FAIL_NOMEM();
    sampler->stream.kind = &sampler_kind;
    sampler->stream.store = store_use(replay->store);
    sampler->stream.destination = final_destination(replay, options);
    sampler->stream.left = INT64_MAX;
    sampler->replay = replay_ref(replay);
    sampler->options = *options;
    sampler->beta = options->beta;
    if (options->seed) {
        sampler->seed = *options->seed;
        sampler->options.seed = &sampler->seed;
    }
    *stream = &sampler->stream;
    return TENSORD_OK;
}

tensord_status tensord_stream_set_beta(tensord_stream *stream, double beta) {
    if (stream->kind != &sampler_kind)
        return FAIL(TENSORD_E_TYPE, "only a stream of samples has a beta");
    TRY(check_beta(beta));
    ((struct sampler *)stream)->beta = beta;
    return TENSORD_OK;
}

static tensord_status finish_rows(tensord_replay *replay, struct call **call,
                                  tensord_value **rows) {
    bool may_go_ahead = false;
    TRY(call_run(call));
    return read_sample(replay, *call, &(tensord_sample_options){0}, &may_go_ahead, rows);
}

tensord_status tensord_replay_take(tensord_replay *replay, const tensord_array *ids,
                                   tensord_value **rows) {
    AUTO_FREE int64_t *numbers = NULL;
    AUTO_CALL struct call *call = NULL;
    if (ids->ndim != 1)
        return FAIL(TENSORD_E_INDEX, "ids must have one dimension, not %d", ids->ndim);
    TRY(rows_read_ids(replay->store, ids, &numbers));
    TRY(service_call(replay->value, OP_ROWS, 1, &call));
    write_bytes(&call->writer, numbers, (size_t)ids->shape[0] * sizeof *numbers);
    return finish_rows(replay, &call, rows);
}

tensord_status tensord_replay_rows(tensord_replay *replay, int64_t first_id, int64_t most,
                                   tensord_value **rows) {
    AUTO_CALL struct call *call = NULL;
    TRY(service_call(replay->value, OP_ROWS, 2, &call));
    write_int(&call->writer, first_id);
    write_int(&call->writer, most);
    return finish_rows(replay, &call, rows);
}
