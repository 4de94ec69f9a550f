// The base of tensord.Store.
#include "native.h"

static PyObject *store_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    (void)keywords;
    int launches = 0;
    int framework = 0;
    PyObject *socket = NULL;
    tensord_options options = {0};
    if (!PyArg_ParseTuple(arguments, "pOzzyi", &launches, &socket, &options.memory,
                          &options.gpu_memory, &options.program, &framework) ||
        (socket != Py_None && !PyArg_Parse(socket, "y", &options.socket)))
        return NULL;
    tensord_store *store = NULL;
    if (!succeeded((launches ? tensord_launch : tensord_connect)(&options, &store))) return NULL;
    Store *self = (Store *)PyType_GenericAlloc(type, 0);
    if (!self) {
        tensord_close(store);
        return NULL;
    }
    self->store = store;
    self->framework = (enum framework)framework;
    return (PyObject *)self;
}

static void store_dealloc(Store *self) {
    tensord_close(self->store);
    object_free(self);
}

static PyObject *close_method(Store *self, PyObject *unused) {
    (void)unused;
    tensord_shutdown(self->store);
    return Py_NewRef(Py_None);
}

// Without a name, the copy stays unnamed.
static PyObject *put_method(Store *self, PyObject *arguments) {
    PyObject *name_object = NULL;
    PyObject *object = NULL;
    PyObject *batch_size = NULL;
    int device = 0;
    const char *name = NULL;
    AUTO_OBJECT Keeper keeper = NULL;
    AUTO_VALUE tensord_value *data = NULL;
    if (!PyArg_ParseTuple(arguments, "OOi|O", &object, &batch_size, &device, &name_object) ||
        (name_object && !parse_name(name_object, &name)) ||
        !parse_data(object, batch_size, self->framework, &keeper, &data))
        return NULL;
    AUTO_VALUE tensord_value *copy = NULL;
    tensord_value *stored = NULL;
    tensord_status status = tensord_copy_to(self->store, data, device, name ? &copy : &stored);
    if (!status && name) status = tensord_name(self->store, name, NULL, copy, &stored);
    return handle_result(home_of(self), status, stored);
}

static PyObject *zeros_method(Store *self, PyObject *arguments) {
    PyObject *object = NULL;
    AUTO_INTS struct ints sizes = {0};
    AUTO_OBJECT Keeper keeper = NULL;
    AUTO_VALUE tensord_value *like = NULL;
    int device = 0;
    if (!PyArg_ParseTuple(arguments, "OO&i", &object, parse_ints, &sizes, &device) ||
        !parse_data(object, Py_None, self->framework, &keeper, &like))
        return NULL;
    tensord_value *zeros = NULL;
    tensord_status status =
        tensord_zeros(self->store, like, (int)sizes.count, sizes.values, device, &zeros);
    return handle_result(home_of(self), status, zeros);
}

static PyObject *get_method(Store *self, PyObject *arguments) {
    PyObject *name_object = NULL;
    const char *name = NULL;
    int readonly = 0;
    int waits = 0;
    unsigned long long newer_than = 0;
    if (!PyArg_ParseTuple(arguments, "OppK", &name_object, &readonly, &waits, &newer_than) ||
        !parse_name(name_object, &name))
        return NULL;
    tensord_value *value = NULL;
    tensord_status status =
        tensord_get(self->store, name, &(tensord_get_options){readonly, waits, newer_than}, &value);
    return handle_result(home_of(self), status, value);
}

struct loading {
    Store *store;
    PyObject *load;
    PyObject *loaded;
    Keeper keeper;
};

static tensord_status run_loader(void *context, tensord_value **data) {
    struct loading *loading = context;
    double timeout = tensord_set_timeout(-1); // it was for waiting on another loader
    loading->loaded = PyObject_CallNoArgs(loading->load);
    tensord_set_timeout(timeout);
    return loading->loaded && parse_data(loading->loaded, Py_None, loading->store->framework,
                                         &loading->keeper, data)
               ? TENSORD_OK
               : TENSORD_E_INTERRUPTED;
}

static PyObject *get_or_create_method(Store *self, PyObject *arguments) {
    PyObject *texts[2];
    const char *name = NULL;
    const char *tag = NULL;
    struct loading loading = {.store = self};
    if (!PyArg_ParseTuple(arguments, "OOO", &texts[0], &loading.load, &texts[1]) ||
        !parse_name(texts[0], &name) || !parse_name(texts[1], &tag))
        return NULL;
    tensord_value *value = NULL;
    tensord_status status =
        tensord_get_or_create(self->store, name, tag, run_loader, &loading, &value);
    PyObject *handle = handle_result(home_of(self), status, value);
    Py_XDECREF(loading.loaded);
    Py_XDECREF(loading.keeper);
    return handle;
}

static PyObject *save_method(Store *self, PyObject *arguments) {
    (void)self;
    PyObject *object = NULL;
    const char *path = NULL;
    if (!PyArg_ParseTuple(arguments, "Oy", &object, &path)) return NULL;
    if (PyObject_TypeCheck(object, handle_type))
        return none_if(tensord_save(((Handle *)object)->value, path));
    if (PyObject_TypeCheck(object, service_type))
        return none_if(tensord_save(((Service *)object)->value, path));
    return fail(TENSORD_E_TYPE,
                "save takes a name, or a TensorDict, queue or replay buffer of a store's");
}

static PyObject *load_method(Store *self, PyObject *arguments) {
    PyObject *objects[3]; // the name, the batch size and the keys
    const char *path = NULL;
    const char *name = NULL;
    tensord_load_options options = {0};
    AUTO_INTS struct ints sizes = {0};
    AUTO_BLOCK void *keys = NULL;
    if (!PyArg_ParseTuple(arguments, "OyOOi", &objects[0], &path, &objects[1], &objects[2],
                          &options.device) ||
        !parse_optional_name(objects[0], &name) ||
        (objects[1] != Py_None && !parse_ints(objects[1], &sizes)) ||
        (objects[2] != Py_None && !parse_keys(objects[2], &keys, &options.key_count)))
        return NULL;
    options.moves = options.device != TENSORD_ANY_DEVICE;
    options.keys = keys;
    options.batch_size = sizes.values;
    options.ndim = (int)sizes.count;
    tensord_value *value = NULL;
    tensord_status status = tensord_load(self->store, name, path, &options, &value);
    return handle_result(home_of(self), status, value);
}

static PyObject *redeem_method(Store *self, PyObject *arguments) {
    const char *ticket = NULL;
    Py_ssize_t length = 0;
    if (!PyArg_ParseTuple(arguments, "y#", &ticket, &length)) return NULL;
    tensord_value *value = NULL;
    tensord_status status = tensord_redeem(self->store, ticket, (size_t)length, &value);
    return handle_result(home_of(self), status, value);
}

static PyObject *pause_reclaiming_method(Store *self, PyObject *pauses) {
    tensord_pause_reclaiming(self->store, pauses == Py_True);
    return Py_NewRef(Py_None);
}

static PyObject *owns_method(Store *self, PyObject *object) {
    struct borrowed borrowed;
    return PyBool_FromLong(borrow_array(object, &borrowed) &&
                           tensord_owns(self->store, &borrowed.array));
}

static PyObject *names_method(Store *self, PyObject *unused) {
    (void)unused;
    char **names = NULL;
    if (!succeeded(tensord_names(self->store, &names))) return NULL;
    PyObject *list = PyList_New(0);
    for (char **name = names; list && *name; name++) {
        AUTO_OBJECT PyObject *text = text_of(*name);
        if (!text || PyList_Append(list, text)) Py_CLEAR(list);
    }
    free(names);
    return list;
}

static PyObject *stop_method(Store *self, PyObject *force) {
    return none_if(tensord_stop(self->store, force == Py_True));
}

static PyObject *own_socket_method(PyObject *type, PyObject *unused) {
    (void)type, (void)unused;
    char *path = NULL;
    PyObject *text = succeeded(tensord_own_socket(&path)) ? PyUnicode_DecodeFSDefault(path) : NULL;
    free(path);
    return text;
}

static int store_assign(Store *self, PyObject *name_object, PyObject *object) {
    const char *name = NULL;
    if (!parse_name(name_object, &name)) return -1;
    if (!object) return succeeded(tensord_delete(self->store, name)) ? 0 : -1;
    AUTO_OBJECT Keeper keeper = NULL;
    AUTO_VALUE tensord_value *data = NULL;
    bool done = parse_data(object, Py_None, self->framework, &keeper, &data) &&
                succeeded(tensord_name(self->store, name, NULL, data, NULL));
    return done ? 0 : -1;
}

static int store_contains(Store *self, PyObject *name_object) {
    const char *name = NULL;
    bool found = false;
    return parse_name(name_object, &name) && succeeded(tensord_contains(self->store, name, &found))
               ? found
               : -1;
}

static PyObject *get_socket(Store *self, void *unused) {
    (void)unused;
    return PyUnicode_DecodeFSDefault(tensord_store_socket(self->store));
}

static PyObject *get_pid(Store *self, void *unused) {
    (void)unused;
    return PyLong_FromLong(tensord_store_pid(self->store));
}

static PyObject *get_instance(Store *self, void *unused) {
    (void)unused;
    return PyLong_FromUnsignedLongLong(tensord_store_instance(self->store));
}

static PyObject *get_started(Store *self, void *unused) {
    (void)unused;
    return PyBool_FromLong(tensord_store_started(self->store));
}

static PyMethodDef methods[] = {
    {"close", METHOD(close_method), METH_NOARGS,
     "Makes every request fail from now on, and ends a private daemon. Arrays stay valid."},
    {"_put", METHOD(put_method), METH_VARARGS, NULL},
    {"_zeros", METHOD(zeros_method), METH_VARARGS, NULL},
    {"_get", METHOD(get_method), METH_VARARGS, NULL},
    {"_get_or_create", METHOD(get_or_create_method), METH_VARARGS, NULL},
    {"_queue", METHOD(store_queue), METH_VARARGS, NULL},
    {"_replay", METHOD(store_replay), METH_VARARGS, NULL},
    {"_save", METHOD(save_method), METH_VARARGS, NULL},
    {"_load", METHOD(load_method), METH_VARARGS, NULL},
    {"_redeem", METHOD(redeem_method), METH_VARARGS, NULL},
    {"_pause_reclaiming", METHOD(pause_reclaiming_method), METH_O, NULL},
    {"_owns", METHOD(owns_method), METH_O, NULL},
    {"_names", METHOD(names_method), METH_NOARGS, NULL},
    {"_stats", METHOD(store_stats), METH_NOARGS, NULL},
    {"_stop", METHOD(stop_method), METH_O, NULL},
    {"_own_socket", METHOD(own_socket_method), METH_NOARGS | METH_STATIC, NULL},
    {0},
};

static PyGetSetDef properties[] = {
    {"socket", (getter)get_socket, NULL, "The path that other processes pass to `connect`."},
    {"pid", (getter)get_pid, NULL, "The daemon's process id."},
    {"_instance", (getter)get_instance},
    {"_started", (getter)get_started},
    {0},
};

PyType_Spec store_spec = {"tensord._native.Connection", sizeof(Store), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
                          (PyType_Slot[]){
                              {Py_tp_new, store_new},
                              {Py_tp_dealloc, store_dealloc},
                              {Py_tp_methods, methods},
                              {Py_tp_getset, properties},
                              {Py_mp_ass_subscript, store_assign},
                              {Py_sq_contains, store_contains},
                              {0},
                          }};
