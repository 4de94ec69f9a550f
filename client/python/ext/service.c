// What the bases of tensord.Queue and tensord.ReplayBuffer have in common.
#include "native.h"

PyTypeObject *service_type;

PyObject *service_new(struct home home, tensord_value *value) {
    AUTO_OBJECT PyObject *type =
        PySequence_GetItem(service_classes, tensord_kind_of(value) - TENSORD_QUEUE);
    AUTO_OBJECT PyObject *made = type ? PyType_GenericAlloc((PyTypeObject *)type, 0) : NULL;
    Service *self = (Service *)made;
    if (!self) {
        tensord_free(value);
        return NULL;
    }
    self->value = value;
    self->home = (struct home){Py_NewRef(home.store), home.framework};
    return succeeded(tensord_kind_of(value) == TENSORD_QUEUE
                         ? tensord_queue_open(value, &self->queue)
                         : tensord_replay_open(value, &self->replay))
               ? Py_NewRef(made)
               : NULL;
}

static void service_dealloc(Service *self) {
    tensord_queue_close(self->queue);
    tensord_replay_close(self->replay);
    tensord_free(self->value);
    Py_XDECREF(self->home.store);
    object_free(self);
}

static PyObject *ticket_method(Service *self, PyObject *unused) {
    (void)unused;
    return ticket_of(self->value);
}

static PyObject *get_store(Service *self, void *unused) {
    (void)unused;
    return Py_NewRef(self->home.store);
}

static PyObject *get_version(Service *self, void *unused) {
    (void)unused;
    return PyLong_FromUnsignedLongLong(tensord_version(self->value));
}

static PyMethodDef methods[] = {{"_ticket", METHOD(ticket_method), METH_NOARGS, NULL}, {0}};
static PyGetSetDef properties[] = {{"store", (getter)get_store, NULL, "The store that this is in."},
                                   {"_version", (getter)get_version},
                                   {0}};

PyType_Spec service_spec = {"tensord._native.Service", sizeof(Service), 0, SERVICE_FLAGS,
                            (PyType_Slot[]){
                                {Py_tp_dealloc, service_dealloc},
                                {Py_tp_methods, methods},
                                {Py_tp_getset, properties},
                                {0},
                            }};
