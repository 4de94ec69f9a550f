// The base of tensord.TensorDict: its life, subscripts and properties.
#include "native.h"

PyObject *handle_new(struct home home, tensord_value *value) {
    if (tensord_kind_of(value) >= TENSORD_QUEUE) return service_new(home, value);
    bool lazy = tensord_kind_of(value) == TENSORD_LAZY_STACK;
    Handle *self = (Handle *)PyType_GenericAlloc(lazy ? lazy_class : dict_class, 0);
    if (!self) {
        tensord_free(value);
        return NULL;
    }
    self->value = value;
    self->home = (struct home){Py_NewRef(home.store), home.framework};
    return (PyObject *)self;
}

PyObject *handle_result(struct home home, tensord_status status, tensord_value *value) {
    return succeeded(status) ? handle_new(home, value) : NULL;
}

static int handle_traverse(Handle *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE((PyObject *)self));
    Py_VISIT(self->home.store);
    for (int at = 0; at < self->capacity; at++) Py_VISIT(self->objects[at]);
    return 0;
}

// A cycle through the store is broken at the store's own attributes.
static int handle_clear(Handle *self) {
    forget_entries(self);
    return 0;
}

static void handle_dealloc(Handle *self) {
    PyObject_GC_UnTrack(self);
    forget_entries(self);
    tensord_free(self->value);
    Py_XDECREF(self->home.store);
    object_free(self);
}

PyObject *handle_get(Handle *self, PyObject *const *arguments, Py_ssize_t count) {
    struct key key;
    if (count != 2) return fail(TENSORD_E_TYPE, "_get takes a key and a default");
    if (!parse_key(arguments[0], &key)) return NULL;
    PyObject *entry = find_entry(self, key.parts);
    return entry || PyErr_Occurred() ? entry : Py_NewRef(arguments[1]);
}

static PyObject *handle_subscript(Handle *self, PyObject *subscript) {
    if (is_key(subscript)) {
        struct key key;
        if (!parse_key(subscript, &key)) return NULL;
        PyObject *entry = find_entry(self, key.parts);
        return entry || PyErr_Occurred() ? entry : fetch_entry(self, key.parts); // for its message
    }
    AUTO_OBJECT Keeper keeper = NULL;
    struct parsed_index index;
    if (!parse_index(subscript, &keeper, &index)) return NULL;
    tensord_value *result = NULL;
    tensord_status status = tensord_take(self->value, index.items, index.count, &result);
    return handle_result(self->home, status, result);
}

static bool set_entry(Handle *self, PyObject *name, PyObject *object) {
    struct key key;
    struct borrowed array;
    if (!parse_key(name, &key)) return false;
    if (!object) return remove_entry(self, key.parts);
    if (borrow_array(object, &array)) return set_array(self, key.parts, object, &array.array);
    AUTO_OBJECT Keeper keeper = NULL;
    AUTO_VALUE tensord_value *entry = NULL;
    return parse_value(object, name, self->home.framework, &keeper, &entry) &&
           set_value(self, key.parts, entry, TENSORD_SET_REPLACE);
}

static int handle_assign(Handle *self, PyObject *subscript, PyObject *object) {
    if (!object || is_key(subscript)) return set_entry(self, subscript, object) ? 0 : -1;
    AUTO_OBJECT Keeper keeper = NULL;
    AUTO_VALUE tensord_value *source = NULL;
    struct parsed_index index;
    bool done = parse_source(object, Py_None, self->home.framework, &keeper, &source) &&
                parse_index(subscript, &keeper, &index) &&
                succeeded(tensord_assign(self->value, index.items, index.count, source));
    return done ? 0 : -1;
}

static int handle_contains(Handle *self, PyObject *name) {
    struct key key;
    bool found = false;
    if (!parse_key(name, &key)) return -1;
    if (key.depth == 1 && tensord_entries_are_current(&self->entries, self->value))
        return tensord_entries_find(&self->entries, key.parts[0], strlen(key.parts[0])) >= 0;
    return succeeded(tensord_has(self->value, key.parts, &found)) ? found : -1;
}

static Py_ssize_t handle_length(Handle *self) {
    tensord_info info;
    if (!succeeded(tensord_describe(self->value, NULL, &info))) return -1;
    return info.ndim ? info.shape[0] : 0;
}

static PyObject *get_batch_size(Handle *self, void *unused) {
    (void)unused;
    if (!sync_entries(self)) return NULL;
    if (self->batch_size) return Py_NewRef(self->batch_size);
    uint64_t stamp = self->entries.stamp;
    tensord_info info;
    if (!succeeded(tensord_describe(self->value, NULL, &info))) return NULL;
    PyObject *sizes = tuple_of(info.ndim, info.shape);
    if (sizes && self->home.framework == TORCH) sizes = call_helper("torch_size", "(N)", sizes);
    if (!self->batch_size && self->entries.stamp == stamp) self->batch_size = Py_XNewRef(sizes);
    return sizes;
}

static int set_batch_size(Handle *self, PyObject *sizes, void *unused) {
    (void)unused;
    AUTO_INTS struct ints batch_size = {0};
    bool done = parse_ints(sizes ? sizes : Py_None, &batch_size) &&
                handle_edited(self, tensord_set_batch_size(self->value, (int)batch_size.count,
                                                           batch_size.values));
    return done ? 0 : -1;
}

static PyObject *get_version(Handle *self, void *unused) {
    (void)unused;
    return PyLong_FromUnsignedLongLong(tensord_version(self->value));
}

static PyObject *get_store(Handle *self, void *unused) {
    (void)unused;
    return Py_NewRef(self->home.store);
}

static PyObject *get_framework(Handle *self, void *unused) {
    (void)unused;
    return PyLong_FromLong(self->home.framework);
}

static PyObject *get_extra(Handle *self, void *name) {
    tensord_array array;
    if (!tensord_extra(self->value, name, &array))
        return framework_array(&array, self->home.framework);
    return PyErr_Format(PyExc_AttributeError,
                        "this TensorDict has no .%s; a batch has .ids, a prioritized sample "
                        ".weights, and padded windows .mask",
                        (const char *)name);
}

static PyGetSetDef properties[] = {
    {"batch_size", (getter)get_batch_size, (setter)set_batch_size,
     "The leading sizes that all entries share."},
    {"shape", (getter)get_batch_size, NULL, "The batch size."},
    {"version", (getter)get_version, NULL,
     "For `store.get(name, newer_than=)`; 0 unless attached."},
    {"store", (getter)get_store, NULL, "The store that this is in."},
    {"ids", (getter)get_extra, NULL, "The source row of each element of a batch.", "ids"},
    {"weights", (getter)get_extra, NULL, "A prioritized sample's importance weights.", "weights"},
    {"mask", (getter)get_extra, NULL, "Where padded windows have real steps.", "mask"},
    {"priorities", (getter)get_extra, NULL, "Of rows read from a replay buffer.", "priorities"},
    {"previous", (getter)get_extra, NULL, "Likewise: the id of the step before, or -1.",
     "previous"},
    {"_rarities", (getter)get_extra, NULL, NULL, "rarities"},
    {"_odds", (getter)get_extra, NULL, NULL, "odds"},
    {"_framework", (getter)get_framework},
    {0},
};

PyType_Spec handle_spec = {"tensord._native.Handle", sizeof(Handle), 0,
                           Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC |
                               Py_TPFLAGS_DISALLOW_INSTANTIATION,
                           (PyType_Slot[]){
                               {Py_tp_dealloc, handle_dealloc},
                               {Py_tp_traverse, handle_traverse},
                               {Py_tp_clear, handle_clear},
                               {Py_tp_methods, handle_methods},
                               {Py_tp_getset, properties},
                               {Py_mp_subscript, handle_subscript},
                               {Py_mp_ass_subscript, handle_assign},
                               {Py_mp_length, handle_length},
                               {Py_sq_contains, handle_contains},
                               {0},
                           }};
