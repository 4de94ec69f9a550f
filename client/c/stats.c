// A figure that the daemon does not report reads as 0, and a list as empty.
#include "client/c/call.h"

static int64_t figure(const struct reader *map, const char *key) {
    struct reader value = map_lookup(map, key);
    return read_int(&value);
}

static int figures(const struct reader *map, const char *key, int capacity, int64_t *values) {
    struct reader value = map_lookup(map, key);
    return read_ints(&value, capacity, values);
}

static struct reader list_in(const struct reader *map, const char *key) {
    struct reader value = map_lookup(map, key);
    return read_list(&value);
}

static struct slice string_in(const struct reader *map, const char *key) {
    struct reader value = map_lookup(map, key);
    return read_string(&value);
}

// Into zeros.
static void copy_text(struct slice text, char *chars, size_t size) {
    if (text.length) memcpy(chars, text.bytes, text.length < size ? text.length : size - 1);
}

#define READ(field) into->field = figure(map, #field);
#define READ_TEXT(field) copy_text(string_in(map, #field), into->field, sizeof into->field);

static void read_client(const struct reader *map, tensord_client_stats *into) {
    *into = (tensord_client_stats){figure(map, "pid"), figure(map, "held_bytes"),
                                   figure(map, "holds"), figure(map, "unnamed_bytes")};
}

static void read_gpu_usage(const struct reader *map, tensord_gpu_stats *into) {
    *into = (tensord_gpu_stats){"", figure(map, "used_bytes"), figure(map, "limit_bytes"),
                                figure(map, "resident_bytes")};
    READ_TEXT(uuid)
}

static void read_operation(const struct reader *map, tensord_operation_stats *into) {
    *into = (tensord_operation_stats){"", figure(map, "calls"), figure(map, "failures"),
                                      figure(map, "total_ns")};
    figures(map, "latency", TENSORD_LATENCY_BUCKETS, into->latency);
    READ_TEXT(name)
}

static void read_waiter(const struct reader *map, tensord_waiter_stats *into) {
    *into = (tensord_waiter_stats){figure(map, "pid"), figure(map, "waited_ns")};
    READ_TEXT(operation)
    READ_TEXT(reason)
    READ_TEXT(name)
}

static void read_listed(const struct reader *map, tensord_name_stats *into) {
    struct reader unsaved = map_lookup(map, "unsaved");
    into->unsaved = read_bool(&unsaved);
    into->kind = (tensord_kind)figure(map, "kind");
    into->device = (int)figure(map, "device");
    into->ndim = figures(map, "batch_size", TENSORD_MAX_DIMS, into->batch_size);
    READ_TEXT(name)
    TENSORD_NAME_STATS(READ)
}

// X(list, count, reader)
#define LISTS(X)                                                                                   \
    X(clients, client_count, read_client)                                                          \
    X(gpus, gpu_count, read_gpu_usage)                                                             \
    X(operations, operation_count, read_operation)                                                 \
    X(waiters, waiter_count, read_waiter)

tensord_status tensord_get_stats(tensord_store *store, tensord_stats **stats) {
    AUTO_CALL struct call *call = NULL;
    TRY(call_new(store, OP_STATS, 0, &call));
    TRY(call_run(&call));
    const struct reader *map = &call->value;
    if (!next_is(map, MSGPACK_OBJECT_MAP)) return FAIL(TENSORD_E_PROTOCOL, "malformed statistics");
    struct slice state_dir = string_in(map, "state_dir");
    tensord_stats *into = NULL;
    size_t size = sizeof *into + state_dir.length + 1;
#define MEASURE(list, ...) size += list_in(map, #list).left * sizeof *into->list;
    LISTS(MEASURE)
    if (!(into = calloc(1, size))) return FAIL_NOMEM();
    TENSORD_STATS(READ)
    void *room = into + 1;
#define FILL(list, count, read)                                                                    \
    into->list = room;                                                                             \
    for (struct reader items = list_in(map, #list); items.left; items.next++, items.left--)        \
        read(&items, &into->list[into->count++]);                                                  \
    room = into->list + into->count;
    LISTS(FILL)
    into->state_dir = state_dir.length ? memcpy(room, state_dir.bytes, state_dir.length) : NULL;
    *stats = into;
    return TENSORD_OK;
}

tensord_status tensord_list(tensord_store *store, const char *after, tensord_name_stats **names,
                            size_t *count) {
    AUTO_CALL struct call *call = NULL;
    TRY(call_new(store, OP_LIST, 1, &call));
    if (after) write_string(&call->writer, after);
    else write_nil(&call->writer);
    TRY(call_run(&call));
    struct reader items = read_list(&call->value);
    TRY(read_check(&items, "listing"));
    tensord_name_stats *made = calloc(items.left + 1, sizeof *made);
    if (!made) return FAIL_NOMEM();
    *names = made;
    *count = items.left;
    for (; items.left; items.next++, items.left--) read_listed(&items, made++);
    return TENSORD_OK;
}
