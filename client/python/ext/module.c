#include "native.h"

PyTypeObject *store_type, *handle_type, *leaf_type, *stream_type, *dict_class, *lazy_class;
PyObject *service_classes;
static PyObject *helpers, *error_types;

void object_free(void *object) {
    PyTypeObject *type = Py_TYPE((PyObject *)object);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(object);
    Py_DECREF(type);
}

PyObject *text_of(const char *string) {
    return PyUnicode_DecodeUTF8(string, (Py_ssize_t)strlen(string), "backslashreplace");
}

PyObject *tuple_of(int count, const int64_t *values) {
    PyObject *tuple = PyTuple_New(count);
    for (int at = 0; tuple && at < count; at++) {
        PyObject *item = PyLong_FromLongLong(values[at]);
        if (item) PyTuple_SetItem(tuple, at, item);
        else Py_CLEAR(tuple);
    }
    return tuple;
}

PyObject *fail(tensord_status status, const char *format, ...) {
    char message[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    AUTO_OBJECT PyObject *text = text_of(message);
    AUTO_OBJECT PyObject *type = PySequence_GetItem(error_types, status);
    if (text && type) PyErr_SetObject(type, text);
    return NULL;
}

// An exception from a signal handler or a loader is what made the call fail.
bool succeeded(tensord_status status) {
    if (status && !PyErr_Occurred()) fail(status, "%s", tensord_error());
    return !status;
}

PyObject *none_if(tensord_status status) { return succeeded(status) ? Py_NewRef(Py_None) : NULL; }

PyObject *call_helper(const char *name, const char *format, ...) {
    va_list values;
    va_start(values, format);
    AUTO_OBJECT PyObject *arguments = Py_VaBuildValue(format, values);
    va_end(values);
    AUTO_OBJECT PyObject *function = arguments ? PyObject_GetAttrString(helpers, name) : NULL;
    return function ? PyObject_CallObject(function, arguments) : NULL;
}

static PyObject *configure(PyObject *module, PyObject *arguments) {
    (void)module;
    if (!PyArg_ParseTuple(arguments, "OOO!O!O", &helpers, &error_types, &PyType_Type, &dict_class,
                          &PyType_Type, &lazy_class, &service_classes))
        return NULL;
    Py_INCREF(arguments); // and with it all five, for good
    return Py_NewRef(Py_None);
}

static PyObject *set_timeout(PyObject *module, PyObject *argument) {
    (void)module;
    double seconds = PyFloat_AsDouble(argument);
    return PyErr_Occurred() ? NULL : PyFloat_FromDouble(tensord_set_timeout(seconds));
}

static PyObject *set_stream(PyObject *module, PyObject *argument) {
    (void)module;
    void *stream = PyLong_AsVoidPtr(argument);
    return PyErr_Occurred() ? NULL : PyLong_FromVoidPtr(tensord_set_stream(stream));
}

static void *ask_for_stream(int device) {
    AUTO_OBJECT PyObject *handle = call_helper("framework_stream", "(i)", device - TENSORD_CUDA(0));
    return handle ? PyLong_AsVoidPtr(handle) : NULL;
}

static int raise_late(void *error) {
    PyErr_SetObject((PyObject *)Py_TYPE((PyObject *)error), error);
    Py_DECREF((PyObject *)error);
    return -1;
}

// A hook cannot fail, but a signal handler may raise in any Python code. If asking again works, the
// exception was a handler's, such as Ctrl-C's, and the main thread gets it at the next chance.
static void *framework_stream(int device) {
    void *stream = ask_for_stream(device);
    if (!PyErr_Occurred()) return stream;
    AUTO_OBJECT PyObject *type = NULL;
    AUTO_OBJECT PyObject *traceback = NULL;
    PyObject *error = NULL;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    stream = ask_for_stream(device);
    if (PyErr_Occurred() || Py_AddPendingCall(raise_late, error)) Py_XDECREF(error);
    if (PyErr_Occurred()) PyErr_WriteUnraisable(NULL);
    return stream;
}

static void *current_stream(int device) {
    void *own = tensord_set_stream(NULL);
    tensord_set_stream(own);
    return own ? own : framework_stream(device);
}

static PyObject *get_stream(PyObject *module, PyObject *arguments) {
    (void)module;
    int ordinal = 0;
    return PyArg_ParseTuple(arguments, "i", &ordinal)
               ? PyLong_FromVoidPtr(current_stream(TENSORD_CUDA(ordinal)))
               : NULL;
}

static void *release_gil(void) { return PyEval_SaveThread(); }
static void acquire_gil(void *thread) { PyEval_RestoreThread(thread); }
static bool signal_raised(void) { return Py_MakePendingCalls() < 0 || PyErr_CheckSignals() < 0; }

static PyTypeObject *add_type(PyObject *module, PyType_Spec *spec, PyTypeObject *base) {
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpecWithBases(spec, (PyObject *)base);
    return type && PyModule_AddType(module, type) == 0 ? type : NULL;
}

PyMODINIT_FUNC PyInit__native(void);
PyMODINIT_FUNC PyInit__native(void) {
    static PyMethodDef functions[] = {
        {"configure", configure, METH_VARARGS, NULL},
        {"set_timeout", set_timeout, METH_O, NULL},
        {"set_stream", set_stream, METH_O, NULL},
        {"get_stream", get_stream, METH_VARARGS, NULL},
        {"use_torch", use_torch, METH_O, NULL},
        {"use_numpy_dtype", use_numpy_dtype, METH_O, NULL},
        {"join", join, METH_VARARGS, NULL},
        {0},
    };
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "tensord._native", NULL, -1, functions};
    tensord_set_hooks(&(tensord_hooks){release_gil, acquire_gil, signal_raised, framework_stream});
    AUTO_OBJECT PyObject *module = arrays_init() ? PyModule_Create(&definition) : NULL;
    service_type = module ? add_type(module, &service_spec, NULL) : NULL;
    if (!service_type || !add_type(module, &queue_spec, service_type) ||
        !(replay_type = add_type(module, &replay_spec, service_type)) ||
        !add_type(module, &writer_spec, NULL) || !add_type(module, &epochs_spec, NULL) ||
        !(stream_type = add_type(module, &stream_spec, NULL)) ||
        !(store_type = add_type(module, &store_spec, NULL)) ||
        !(handle_type = add_type(module, &handle_spec, NULL)) ||
        !(leaf_type = add_type(module, &leaf_spec, NULL)) ||
        PyModule_AddStringConstant(module, "VERSION", TENSORD_VERSION))
        return NULL;
    return Py_NewRef(module);
}
