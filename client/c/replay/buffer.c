#include "client/c/replay/buffer.h"

#include "client/c/local.h"
#include "client/c/rows.h"
#include "tensor/view.h"

// Of ids and priorities in one message.
enum { UPDATED_AT_ONCE = 1 << 16 };

static void write_options(struct writer *writer, const tensord_replay_options *options) {
    write_settings(writer, &options->settings);
    write_limits(writer, &options->limits);
    write_rules(writer, options->rules, options->rule_count);
    if (options->seed) write_uint(writer, *options->seed);
    else write_nil(writer);
    if (options->device) write_gpu(writer, options->device);
    else write_nil(writer);
}

static void packing_delete(struct packing **packing) {
    if (*packing) packing_free(*packing);
    free(*packing);
}

static tensord_status read_description(tensord_replay *replay, struct call *call) {
    struct reader fields = read_list(&call->value);
    tensord_replay_settings settings;
    TRY(read_settings(&fields, &settings));
    if (settings.capacity < 1) return FAIL(TENSORD_E_PROTOCOL, "malformed settings");
    int device = TENSORD_CPU;
    if (!skip_nil(&fields)) {
        struct gpu_uuid uuid;
        read_gpu(&fields, &uuid);
        TRY(gpu_find(&uuid, &device));
    }
    CLEANUP(packing_delete)
    struct packing *packing = fields.left ? calloc(1, sizeof *packing) : NULL;
    if (fields.left) TRY(packing ? read_packing(&fields, &call->blocks, packing) : FAIL_NOMEM());
    values_lock();
    if (!replay->is_described) {
        replay->settings = settings;
        replay->device = device;
    }
    replay->is_described = true;
    if (!replay->packing) {
        replay->packing = packing;
        packing = NULL;
    }
    values_unlock();
    return TENSORD_OK;
}

static tensord_status plain_leaf(struct node *leaf, void *context, struct node **plain) {
    (void)context;
    return leaf_new(leaf->dtype, leaf->ndim, leaf->shape, NULL, plain);
}

static tensord_status describe(tensord_replay *replay, struct node *rows, int ndim,
                               bool is_creating) {
    AUTO_NODE struct node *emptied = NULL;
    AUTO_NODE struct node *model = NULL;
    if (rows) {
        TRY(rows_check_plain(rows));
        TRY(tree_emptied(rows, ndim, &(struct shape){1, {0}}, &emptied));
        TRY(tree_map(emptied, plain_leaf, NULL, &model));
    }
    AUTO_CALL struct call *call = NULL;
    TRY(service_call(replay->value, OP_DESCRIBE, 2, &call));
    if (model) write_tree(&call->writer, model, &call->blocks);
    else write_nil(&call->writer);
    write_bool(&call->writer, is_creating);
    TRY(service_wait(&call, "the buffer to be sized"));
    TRY(read_description(replay, call));
    if (model && !replay->packing) return FAIL(TENSORD_E_PROTOCOL, "the buffer has not been sized");
    return TENSORD_OK;
}

tensord_status replay_packing(tensord_replay *replay, struct node *rows, int ndim,
                              const struct packing **packing) {
    if (!replay->packing) TRY(describe(replay, rows, ndim, false));
    *packing = replay->packing;
    return TENSORD_OK;
}

tensord_status tensord_replay_open(tensord_value *value, tensord_replay **replay) {
    if (value->kind != TENSORD_REPLAY) return FAIL(TENSORD_E_TYPE, "this is not a replay buffer");
    tensord_replay *made = malloc(sizeof *made);
    if (!made) return FAIL_NOMEM();
    *made = (tensord_replay){1, value_ref(value), value->store};
    *replay = made;
    return TENSORD_OK;
}

void tensord_replay_close(tensord_replay *replay) {
    if (!replay || --replay->refs) return;
    struct packing *packing = replay->packing;
    packing_delete(&packing);
    calls_drop_kept(replay->kept);
    tensord_free(replay->value);
    free(replay);
}

// Another process's row may have come first.
static tensord_status size_like(tensord_value *value, struct node *like) {
    tensord_replay *replay = NULL;
    TRY(tensord_replay_open(value, &replay));
    tensord_status status = describe(replay, like, 0, true);
    if (!status)
        status = rows_check(&(struct row_check){value->store}, replay->packing->model, like);
    tensord_replay_close(replay);
    return status;
}

tensord_status tensord_replay_new(tensord_store *store, const char *name,
                                  const tensord_replay_options *options, tensord_value **value) {
    struct gpu_uuid exists;
    AUTO_MOMENT struct moment like = {0};
    if (options->device) TRY(gpu_uuid_of(options->device, &exists));
    if (options->like) {
        TRY(rows_moment(store, options->like, &like));
        TRY(rows_check_plain(like.node));
    }
    AUTO_CALL struct call *call = NULL;
    AUTO_VALUE tensord_value *made = NULL;
    TRY(service_request(store, OP_REPLAY, name, options->exist_ok, 5, &call));
    write_options(&call->writer, options);
    AUTO_CALL struct call *deleting = NULL;
    if (like.node && name && !options->exist_ok) {
        TRY(call_new(store, OP_DELETE, 2, &deleting));
        write_string(&deleting->writer, name);
        TRY(call_expect_number(deleting));
    }
    TRY(service_make(&call, &made));
    tensord_status status = like.node ? size_like(made, like.node) : TENSORD_OK;
    // The daemon takes the name back if the sizing fails, but it may never have begun.
    if ((status == TENSORD_E_NOMEM || status == TENSORD_E_FULL) && deleting)
        return call_undo(&deleting, made->attachment->record->id, status);
    if (!status) *value = value_ref(made);
    return status;
}

tensord_status tensord_replay_describe(tensord_replay *replay, tensord_replay_settings *settings,
                                       int *device) {
    if (!replay->is_described) TRY(describe(replay, NULL, 0, false));
    *settings = replay->settings;
    *device = replay->device;
    return TENSORD_OK;
}

tensord_status tensord_replay_model(tensord_replay *replay, tensord_value **model) {
    const struct packing *packing = NULL;
    TRY(replay_packing(replay, NULL, 0, &packing));
    if (packing) return value_new(replay->store, node_ref(packing->model), model);
    *model = NULL;
    return TENSORD_OK;
}

tensord_status tensord_replay_get_stats(tensord_replay *replay, tensord_replay_stats *stats) {
    AUTO_CALL struct call *call = NULL;
    TRY(service_call(replay->value, OP_TALLY, 0, &call));
    TRY(call_run(&call));
    struct reader fields = read_list(&call->value);
    struct reader counts = read_list(&fields);
#define READ(name) stats->name = read_int(&counts);
    TENSORD_REPLAY_STATS(READ)
    return read_limits(&fields, &stats->limits);
}

tensord_status tensord_replay_set_limits(tensord_replay *replay,
                                         const tensord_replay_limits *limits) {
    AUTO_CALL struct call *call = NULL;
    TRY(value_check_writable(replay->value));
    TRY(service_call(replay->value, OP_LIMIT, 1, &call));
    write_limits(&call->writer, limits);
    return call_run(&call);
}

tensord_status replay_settle(tensord_value *buffer) {
    AUTO_CALL struct call *call = NULL;
    TRY(service_call(buffer, OP_SETTLE, 0, &call));
    return service_wait(&call, "a save or a large sample to make room for the latest rows");
}

tensord_status tensord_replay_empty(tensord_replay *replay) {
    AUTO_CALL struct call *call = NULL;
    TRY(value_check_writable(replay->value));
    TRY(replay_settle(replay->value));
    TRY(service_call(replay->value, OP_EMPTY, 0, &call));
    return call_run(&call);
}

static tensord_status send_priorities(tensord_replay *replay, int64_t count, const int64_t *ids,
                                      const double *priorities) {
    AUTO_CALL struct call *call = NULL;
    TRY(service_call(replay->value, OP_PRIORITIZE, 2, &call));
    write_bytes(&call->writer, ids, (size_t)count * sizeof *ids);
    write_bytes(&call->writer, priorities, (size_t)count * sizeof *priorities);
    return call_run(&call);
}

// The daemon checks each message, which would be too late for those before it.
static tensord_status check_ids(tensord_replay *replay, int64_t count, const int64_t *ids) {
    tensord_replay_stats stats;
    TRY(tensord_replay_get_stats(replay, &stats));
    for (int64_t at = 0; at < count; at++) TRY(id_check(ids[at], stats.added));
    return TENSORD_OK;
}

tensord_status tensord_replay_prioritize(tensord_replay *replay, const tensord_array *ids,
                                         const tensord_array *priorities) {
    AUTO_FREE int64_t *numbers = NULL;
    AUTO_FREE double *values = NULL;
    TRY(value_check_writable(replay->value));
    TRY(rows_read_ids(replay->store, ids, &numbers));
    struct shape shape = shape_from(ids->ndim, ids->shape);
    TRY(rows_read_each(replay->store, "priorities", priorities, &shape, TENSORD_FLOAT64, &values));
    int64_t count = shape_numel(shape.ndim, shape.sizes);
    for (int64_t at = 0; at < count; at++) TRY(priority_check(values[at]));
    if (count > UPDATED_AT_ONCE) TRY(check_ids(replay, count, numbers));
    for (int64_t at = 0; at < count; at += UPDATED_AT_ONCE)
        TRY(send_priorities(replay, count - at < UPDATED_AT_ONCE ? count - at : UPDATED_AT_ONCE,
                            numbers + at, values + at));
    return TENSORD_OK;
}

static bool lies_in(int64_t address, int64_t start, const struct node *block) {
    return (uint64_t)address - (uint64_t)start < (uint64_t)block->shape[0] / CELL_UNIT;
}

tensord_status replay_translate(struct node *extras, int64_t count, int64_t *addresses,
                                struct cell_memory *memory) {
    const struct node *blocks = dict_find(extras, "blocks");
    const int64_t *starts = (const int64_t *)dict_find(extras, "starts")->data;
    *memory = (struct cell_memory){blocks->children[0]->data, blocks->children[0]->device};
    for (int at = 1; at < blocks->count; at++)
        if ((uintptr_t)blocks->children[at]->data < (uintptr_t)memory->base)
            memory->base = blocks->children[at]->data;
    // A block at a time, for as long as the addresses stay in it.
    for (int64_t *address = addresses, *end = addresses + count; address < end;) {
        int at = 0;
        while (at < blocks->count && !lies_in(*address, starts[at], blocks->children[at])) at++;
        if (at == blocks->count) return FAIL(TENSORD_E_PROTOCOL, "an address lies in no block");
        const struct node *block = blocks->children[at];
        int64_t start = starts[at];
        int64_t own = (int64_t)(((uintptr_t)block->data - (uintptr_t)memory->base) / CELL_UNIT);
        do *address += own - start;
        while (++address < end && lies_in(*address, start, block));
    }
    return TENSORD_OK;
}
