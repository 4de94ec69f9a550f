// Iterators over libtensord's streams.
#include "native.h"

Stream *stream_blank(struct home home, double timeout) {
    Stream *self = (Stream *)PyType_GenericAlloc(stream_type, 0);
    if (!self) return NULL;
    self->home = (struct home){Py_NewRef(home.store), home.framework};
    self->timeout = timeout;
    return self;
}

static int stream_clear(Stream *self) {
    tensord_stream_free(self->stream);
    self->stream = NULL;
    Py_CLEAR(self->maker);
    return 0;
}

static int stream_traverse(Stream *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE((PyObject *)self));
    Py_VISIT(self->home.store);
    Py_VISIT(self->maker);
    return 0;
}

static void stream_dealloc(Stream *self) {
    PyObject_GC_UnTrack(self);
    stream_clear(self);
    Py_DECREF(self->home.store);
    object_free(self);
}

static PyObject *stream_next(Stream *self) {
    if (!self->stream) return NULL;
    tensord_value *batch = NULL;
    double before = self->timeout >= 0 ? tensord_set_timeout(self->timeout) : 0;
    self->callers++;
    tensord_status status = tensord_next(self->stream, &batch);
    self->callers--;
    if (self->timeout >= 0) tensord_set_timeout(before);
    if (status || batch) return handle_result(self->home, status, batch);
    if (!self->callers) stream_clear(self);
    return NULL;
}

static PyObject *close_method(Stream *self, PyObject *unused) {
    (void)unused;
    if (self->callers) return fail(TENSORD_E_VALUE, "a batch is being taken from this iterator");
    stream_clear(self);
    return Py_NewRef(Py_None);
}

static PyObject *get_beta(Stream *self, void *unused) {
    (void)unused;
    return PyFloat_FromDouble(self->beta);
}

static int set_beta(Stream *self, PyObject *value, void *unused) {
    (void)unused;
    double beta = PyFloat_AsDouble(value ? value : Py_None);
    if (PyErr_Occurred() ||
        (self->stream && !succeeded(tensord_stream_set_beta(self->stream, beta))))
        return -1;
    self->beta = beta;
    return 0;
}

PyType_Spec stream_spec = {
    "tensord._native.Stream", sizeof(Stream), 0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    (PyType_Slot[]){
        {Py_tp_dealloc, stream_dealloc},
        {Py_tp_traverse, stream_traverse},
        {Py_tp_clear, stream_clear},
        {Py_tp_iter, PyObject_SelfIter},
        {Py_tp_iternext, stream_next},
        {Py_tp_getset, (PyGetSetDef[]){{"beta", (getter)get_beta, (setter)set_beta,
                                        "For the weights of prioritized samples."},
                                       {0}}},
        {Py_tp_methods, (PyMethodDef[]){{"close", METHOD(close_method), METH_NOARGS,
                                         "Ends it now, as dropping it does."},
                                        {0}}},
        {0},
    }};
