// store.stats(), which docs/statistics.md describes.
#include "native.h"

#define FORMAT(field) "sL"
#define PAIR(field) #field, from->field
#define EACH_PAIR(field) PAIR(field),
#define TEXT(field) #field, text_of(from->field)

static PyObject *client_dict(const void *item) {
    const tensord_client_stats *from = item;
    return Py_BuildValue("{sLsLsLsL}", PAIR(pid), PAIR(held_bytes), PAIR(unnamed_bytes),
                         PAIR(holds));
}

static PyObject *gpu_dict(const void *item) {
    const tensord_gpu_stats *from = item;
    return Py_BuildValue("{sNsLsLsL}", TEXT(uuid), PAIR(used_bytes), PAIR(limit_bytes),
                         PAIR(resident_bytes));
}

static PyObject *operation_dict(const void *item) {
    const tensord_operation_stats *from = item;
    return Py_BuildValue("{sNsLsLsLsN}", TEXT(name), PAIR(calls), PAIR(failures), PAIR(total_ns),
                         "latency", tuple_of(TENSORD_LATENCY_BUCKETS, from->latency));
}

static PyObject *waiter_dict(const void *item) {
    const tensord_waiter_stats *from = item;
    return Py_BuildValue("{sLsNsNsNsL}", PAIR(pid), TEXT(operation), TEXT(name), TEXT(reason),
                         PAIR(waited_ns));
}

static const char *kind_name(tensord_kind kind) {
    if (kind == TENSORD_QUEUE) return "queue";
    if (kind == TENSORD_REPLAY) return "replay_buffer";
    return kind == TENSORD_LAZY_STACK ? "lazy_stack" : "tensordict";
}

static PyObject *device_text(int device) {
    if (device > TENSORD_CPU) return PyUnicode_FromFormat("cuda:%d", device - TENSORD_CUDA(0));
    return text_of(device == TENSORD_CPU ? "cpu" : "mixed");
}

static PyObject *name_dict(const void *item) {
    const tensord_name_stats *from = item;
    return Py_BuildValue("{sNsssNsN" TENSORD_NAME_STATS(FORMAT) "sN}", TEXT(name), "kind",
                         kind_name(from->kind), "device", device_text(from->device), "batch_size",
                         tuple_of(from->ndim, from->batch_size),
                         TENSORD_NAME_STATS(EACH_PAIR) "unsaved", PyBool_FromLong(from->unsaved));
}

// Takes over `list`, and returns it or NULL.
static PyObject *extended(PyObject *list, const void *items, size_t count, size_t size,
                          PyObject *(*convert)(const void *item)) {
    for (size_t at = 0; list && at < count; at++) {
        AUTO_OBJECT PyObject *item = convert((const char *)items + at * size);
        if (!item || PyList_Append(list, item)) Py_CLEAR(list);
    }
    return list;
}

static PyObject *list_contents(tensord_store *store) {
    PyObject *list = PyList_New(0);
    tensord_name_stats *page = NULL;
    size_t count = 0;
    do {
        tensord_name_stats *next = NULL;
        if (!succeeded(tensord_list(store, count ? page[count - 1].name : NULL, &next, &count)))
            Py_CLEAR(list);
        free(page);
        page = next;
        list = extended(list, page, count, sizeof *page, name_dict);
    } while (list && count);
    free(page);
    return list;
}

PyObject *store_stats(Store *self, PyObject *unused) {
    (void)unused;
    AUTO_OBJECT PyObject *contents = list_contents(self->store);
    tensord_stats *from = NULL;
    if (!contents || !succeeded(tensord_get_stats(self->store, &from))) return NULL;
#define LIST(field, count, convert)                                                                \
    #field, extended(PyList_New(0), from->field, from->count, sizeof *from->field, convert)
    PyObject *dict = Py_BuildValue(
        "{" TENSORD_STATS(FORMAT) "sNsOsNsNsNsN}", TENSORD_STATS(EACH_PAIR) "state_dir",
        from->state_dir ? PyUnicode_DecodeFSDefault(from->state_dir) : Py_NewRef(Py_None),
        "contents", contents, LIST(clients, client_count, client_dict),
        LIST(gpus, gpu_count, gpu_dict), LIST(operations, operation_count, operation_dict),
        LIST(waiters, waiter_count, waiter_dict));
    free(from);
    return dict;
}
