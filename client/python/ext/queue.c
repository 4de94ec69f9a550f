// The base of tensord.Queue.
#include "native.h"

PyObject *store_queue(Store *self, PyObject *arguments) {
    PyObject *name_object = NULL;
    const char *name = NULL;
    int exist_ok = 0;
    tensord_queue_options options = {0};
    if (!PyArg_ParseTuple(arguments, "OLLLp", &name_object, &options.maxsize, &options.producers,
                          &options.subscribers, &exist_ok) ||
        !parse_optional_name(name_object, &name))
        return NULL;
    options.exist_ok = exist_ok;
    tensord_value *value = NULL;
    tensord_status status = tensord_queue_new(self->store, name, &options, &value);
    return handle_result(home_of(self), status, value);
}

static PyObject *put_method(Service *self, PyObject *arguments) {
    PyObject *object = NULL;
    PyObject *batch_size = NULL;
    AUTO_OBJECT Keeper keeper = NULL;
    AUTO_VALUE tensord_value *item = NULL;
    if (!PyArg_ParseTuple(arguments, "OO", &object, &batch_size) ||
        !parse_data(object, batch_size, self->home.framework, &keeper, &item))
        return NULL;
    return none_if(tensord_queue_put(self->queue, item));
}

static PyObject *get_method(Service *self, PyObject *unused) {
    (void)unused;
    tensord_value *item = NULL;
    tensord_status status = tensord_queue_get(self->queue, &item);
    return status || item ? handle_result(self->home, status, item) : Py_NewRef(Py_None);
}

static PyObject *finish_method(Service *self, PyObject *unused) {
    (void)unused;
    return none_if(tensord_queue_finish(self->queue));
}

static PyObject *length_method(Service *self, PyObject *unused) {
    (void)unused;
    int64_t items = 0;
    return succeeded(tensord_queue_length(self->queue, &items)) ? PyLong_FromLongLong(items) : NULL;
}

static PyMethodDef methods[] = {
    {"_put", METHOD(put_method), METH_VARARGS, NULL},
    {"_get", METHOD(get_method), METH_NOARGS, NULL},
    {"_finish", METHOD(finish_method), METH_NOARGS, NULL},
    {"_length", METHOD(length_method), METH_NOARGS, NULL},
    {0},
};

PyType_Spec queue_spec = {"tensord._native.QueueEnd", sizeof(Service), 0, SERVICE_FLAGS,
                          (PyType_Slot[]){{Py_tp_methods, methods}, {0}}};
