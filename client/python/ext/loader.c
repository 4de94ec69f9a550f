// What tensord.Loader is made of.
#include "native.h"

typedef struct {
    PyObject ob_base;
    tensord_loader *loader;
    struct home home;
} Epochs;

static PyObject *epochs_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    (void)keywords;
    Store *store = NULL;
    PyObject *source = NULL;
    PyObject *names = NULL;
    PyObject *weights = NULL;
    int flags[4];
    tensord_loader_options options = {0};
    if (!PyArg_ParseTuple(arguments, "O!OLppKLLOOppi|L", store_type, &store, &source,
                          &options.batch_size, &flags[0], &flags[1], &options.seed, &options.rank,
                          &options.world_size, &names, &weights, &flags[2], &flags[3],
                          &options.device, &options.steps))
        return NULL;
    options.shuffle = flags[0];
    options.drop_last = flags[1];
    options.moves = flags[2];
    options.pins = flags[3];
    const char *name = NULL;
    AUTO_BLOCK void *keys = NULL;
    AUTO_OBJECT Keeper keeper = NULL;
    struct borrowed array;
    if ((PyUnicode_Check(source) && !parse_name(source, &name)) ||
        (names != Py_None && !parse_keys(names, &keys, &options.key_count)) ||
        (weights != Py_None && !parse_array(weights, &keeper, &array)))
        return NULL;
    options.keys = keys;
    options.weights = weights != Py_None ? &array.array : NULL;
    tensord_value *value =
        PyObject_TypeCheck(source, handle_type) ? ((Handle *)source)->value : NULL;
    AUTO_OBJECT PyObject *made = PyType_GenericAlloc(type, 0);
    Epochs *self = (Epochs *)made;
    if (!self) return NULL;
    self->home = (struct home){Py_NewRef((PyObject *)store), store->framework};
    return succeeded(tensord_loader_new(store->store, name, value, &options, &self->loader))
               ? Py_NewRef(made)
               : NULL;
}

static void epochs_dealloc(Epochs *self) {
    tensord_loader_free(self->loader);
    Py_XDECREF(self->home.store);
    object_free(self);
}

static PyObject *steps_method(Epochs *self, PyObject *unused) {
    (void)unused;
    int64_t steps = 0;
    return succeeded(tensord_loader_length(self->loader, &steps)) ? PyLong_FromLongLong(steps)
                                                                  : NULL;
}

static PyObject *tell_method(Epochs *self, PyObject *unused) {
    (void)unused;
    tensord_position at = tensord_loader_tell(self->loader);
    return Py_BuildValue("KLLLL", at.seed, at.epoch, at.step, at.rows, at.length);
}

static PyObject *seek_method(Epochs *self, PyObject *arguments) {
    tensord_position at;
    if (!PyArg_ParseTuple(arguments, "KLLLL", &at.seed, &at.epoch, &at.step, &at.rows, &at.length))
        return NULL;
    return none_if(tensord_loader_seek(self->loader, &at));
}

static PyObject *set_epoch_method(Epochs *self, PyObject *argument) {
    int64_t epoch = PyLong_AsLongLong(argument);
    return PyErr_Occurred() ? NULL : none_if(tensord_loader_set_epoch(self->loader, epoch));
}

// The maker's exception stays set, and is what the stream then raises.
static tensord_status order_from_maker(void *context, int64_t serial, tensord_value *source,
                                       const tensord_array *rows, const tensord_position *at) {
    Stream *stream = context;
    tensord_array shared = tensord_array_share(rows);
    AUTO_OBJECT PyObject *ids = framework_array(&shared, NUMPY);
    tensord_entry(source, NULL, &source);
    AUTO_OBJECT PyObject *handle = handle_new(stream->home, source);
    AUTO_OBJECT PyObject *none =
        ids && handle ? PyObject_CallMethod(stream->maker, "order", "LOO(KLL)", serial, handle, ids,
                                            at->seed, at->epoch, at->step)
                      : NULL;
    return none ? TENSORD_OK : TENSORD_E_INTERRUPTED;
}

static tensord_status collect_from_maker(void *context, int64_t serial, bool waits,
                                         tensord_value **batch) {
    Stream *stream = context;
    AUTO_OBJECT PyObject *made = PyObject_CallMethod(stream->maker, "collect", "Li", serial, waits);
    if (made && PyObject_TypeCheck(made, handle_type))
        return tensord_entry(((Handle *)made)->value, NULL, batch);
    return made ? TENSORD_OK : TENSORD_E_INTERRUPTED;
}

static PyObject *begin_method(Epochs *self, PyObject *arguments) {
    double timeout = 0;
    PyObject *helper = NULL;
    tensord_maker maker = {.order = order_from_maker, .collect = collect_from_maker};
    if (!PyArg_ParseTuple(arguments, "d|Oi", &timeout, &helper, &maker.ahead)) return NULL;
    maker.hands_over = maker.ahead; // what workers make has been through a queue
    AUTO_OBJECT PyObject *made = (PyObject *)stream_blank(self->home, timeout);
    Stream *stream = maker.context = made;
    if (!stream) return NULL;
    stream->maker = Py_XNewRef(helper);
    return succeeded(tensord_loader_pass(self->loader, helper ? &maker : NULL, &stream->stream))
               ? Py_NewRef(made)
               : NULL;
}

static PyObject *shuffle_method(PyObject *unused, PyObject *arguments) {
    (void)unused;
    unsigned long long seed = 0;
    int undoes = 0;
    long long length = 0;
    Py_buffer numbers;
    if (!PyArg_ParseTuple(arguments, "KpLw*", &seed, &undoes, &length, &numbers)) return NULL;
    tensord_status status = tensord_shuffle(seed, undoes, length,
                                            numbers.len / (Py_ssize_t)sizeof(int64_t), numbers.buf);
    PyBuffer_Release(&numbers);
    return none_if(status);
}

static PyMethodDef methods[] = {
    {"shuffle", METHOD(shuffle_method), METH_VARARGS | METH_STATIC, NULL},
    {"steps", METHOD(steps_method), METH_NOARGS, NULL},
    {"tell", METHOD(tell_method), METH_NOARGS, NULL},
    {"seek", METHOD(seek_method), METH_VARARGS, NULL},
    {"set_epoch", METHOD(set_epoch_method), METH_O, NULL},
    {"begin", METHOD(begin_method), METH_VARARGS, NULL},
    {0},
};

PyType_Spec epochs_spec = {"tensord._native.Epochs", sizeof(Epochs), 0, Py_TPFLAGS_DEFAULT,
                           (PyType_Slot[]){
                               {Py_tp_new, epochs_new},
                               {Py_tp_dealloc, epochs_dealloc},
                               {Py_tp_methods, methods},
                               {0},
                           }};
