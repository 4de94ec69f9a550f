// Leaves as numpy arrays, torch tensors, buffers and DLPack capsules.
#include "arrays.h"

// Its deleter may run on any thread, without the GIL and after Python has finalised.
struct exported {
    union {
        struct dl_legacy legacy;
        struct dl_versioned versioned;
    };
    void *owner;
};

static void exported_free(void *pointer) {
    struct exported *exported = pointer;
    tensord_array_release(&(tensord_array){.owner = exported->owner});
    free(exported);
}

static void delete_legacy(struct dl_legacy *self) { exported_free(self); }
static void delete_versioned(struct dl_versioned *self) { exported_free(self); }

static int dlpack_type(const tensord_array *array) {
    return array->device ? DLPACK_CUDA : DLPACK_CPU;
}
static int dlpack_id(const tensord_array *array) {
    return array->device ? array->device - TENSORD_CUDA(0) : 0;
}

enum { UNORDERED = -1 };

static bool make_ready(const tensord_array *array, intptr_t stream) {
    return stream == UNORDERED || succeeded(tensord_array_ready(array, stream_pointer(stream)));
}

// Takes over `array`. Consumers may ignore the read-only flag, so such a leaf is isolated as well.
// A consumer on a GPU will use `stream`, unless that is UNORDERED.
static struct exported *export_array(tensord_array *array, bool versioned, intptr_t stream) {
    bool readonly = array->flags & TENSORD_READONLY;
    struct exported *exported = NULL;
    if ((!readonly || succeeded(tensord_array_isolate(array))) && make_ready(array, stream))
        if (!(exported = malloc(sizeof *exported))) PyErr_NoMemory();
    if (!exported) {
        tensord_array_release(array);
        return NULL;
    }
    struct dl_tensor tensor = {array->data,
                               dlpack_type(array),
                               dlpack_id(array),
                               array->ndim,
                               spellings[array->dtype].dlpack,
                               (uint8_t)(8 * tensord_dtype_size(array->dtype)),
                               1,
                               array->shape,
                               array->strides,
                               0};
    if (versioned)
        exported->versioned = (struct dl_versioned){DLPACK_MAJOR,
                                                    DLPACK_MINOR,
                                                    NULL,
                                                    delete_versioned,
                                                    !readonly       ? 0
                                                    : array->device ? DLPACK_COPIED
                                                                    : DLPACK_READ_ONLY,
                                                    tensor};
    else exported->legacy = (struct dl_legacy){tensor, NULL, delete_legacy};
    exported->owner = array->owner;
    return exported;
}

PyObject *leaf_object(tensord_array *array) {
    Leaf *leaf = PyObject_New(Leaf, leaf_type);
    if (leaf) leaf->array = *array;
    else tensord_array_release(array);
    return (PyObject *)leaf;
}

static void leaf_dealloc(Leaf *self) {
    tensord_array_release(&self->array);
    PyObject_Free(self);
    Py_DECREF(leaf_type);
}

static void byte_strides(const tensord_array *array, Py_ssize_t *shape, Py_ssize_t *strides) {
    int size = tensord_dtype_size(array->dtype);
    for (int dim = 0; dim < array->ndim; dim++) {
        shape[dim] = array->shape[dim];
        strides[dim] = array->strides[dim] * size;
    }
}

static PyObject *leaf_numpy(Leaf *self, PyObject *unused) {
    (void)unused;
    const tensord_array *array = &self->array;
    if (array->device) return fail(TENSORD_E_TYPE, "the leaf is on a GPU; use cpu() first");
    PyObject **dtype = &numpy_dtypes[array->dtype];
    if (!*dtype && !(*dtype = call_helper("numpy_dtype", "(s)", tensord_dtype_name(array->dtype))))
        return NULL;
    Py_ssize_t shape[TENSORD_MAX_DIMS];
    Py_ssize_t strides[TENSORD_MAX_DIMS];
    byte_strides(array, shape, strides);
    PyObject *result = PyArray_NewFromDescr(
        &PyArray_Type, (PyArray_Descr *)Py_NewRef(*dtype), array->ndim, shape, strides, array->data,
        array->flags & TENSORD_READONLY ? 0 : NPY_ARRAY_WRITEABLE, NULL);
    if (result && PyArray_SetBaseObject((PyArrayObject *)result, Py_NewRef((PyObject *)self)))
        Py_CLEAR(result);
    return result;
}

// numpy comes here only if there is no buffer, and would otherwise make an array of one object.
static PyObject *leaf_array(Leaf *self, PyObject *arguments, PyObject *keywords) {
    AUTO_OBJECT PyObject *array = leaf_numpy(self, NULL);
    AUTO_OBJECT PyObject *method = array ? PyObject_GetAttrString(array, "__array__") : NULL;
    return method ? PyObject_Call(method, arguments, keywords) : NULL;
}

// A consumer renames the capsule when it takes over.
static void drop_capsule(PyObject *capsule) {
    const char *name = PyCapsule_GetName(capsule);
    if (name && strncmp(name, "used_", 5) != 0) exported_free(PyCapsule_GetPointer(capsule, name));
}

static PyObject *leaf_dlpack(Leaf *self, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"stream", "max_version", "dl_device", "copy", NULL};
    PyObject *stream = Py_None;
    PyObject *version = Py_None;
    PyObject *device = Py_None;
    PyObject *copy = Py_None;
    int major = 0;
    int device_type = dlpack_type(&self->array);
    int device_id = dlpack_id(&self->array);
    Py_ssize_t stream_number = 0;
    int ignored = 0;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "|$OOOO", names, &stream, &version,
                                     &device, &copy) ||
        (version != Py_None && !PyArg_Parse(version, "(ii)", &major, &ignored)) ||
        (device != Py_None && !PyArg_Parse(device, "(ii)", &device_type, &device_id)) ||
        (stream != Py_None && !PyArg_Parse(stream, "n", &stream_number)))
        return NULL;
    if (device_type != dlpack_type(&self->array) || device_id != dlpack_id(&self->array) ||
        copy == Py_True) {
        PyErr_SetString(PyExc_BufferError,
                        "a leaf is exported only as it is: on its device, with no copy");
        return NULL;
    }
    tensord_array array = tensord_array_share(&self->array);
    struct exported *exported = export_array(&array, major >= 1, stream_number);
    if (!exported) return NULL;
    PyObject *capsule =
        PyCapsule_New(exported, major >= 1 ? "dltensor_versioned" : "dltensor", drop_capsule);
    if (!capsule) exported_free(exported);
    return capsule;
}

// For jax, which takes neither gaps nor an odd start. On a GPU, isolating makes a compact copy.
static PyObject *leaf_compact(Leaf *self, PyObject *unused) {
    (void)unused;
    enum { JAX_ALIGNMENT = 64 };
    tensord_array array = tensord_array_share(&self->array);
    bool is_compact = (uintptr_t)array.data % JAX_ALIGNMENT == 0;
    int64_t step = 1;
    for (int dim = array.ndim - 1; dim >= 0; step *= array.shape[dim--])
        is_compact &= array.shape[dim] == 1 || array.strides[dim] == step;
    if (is_compact || succeeded(tensord_array_isolate(&array))) return leaf_object(&array);
    tensord_array_release(&array);
    return NULL;
}

static PyObject *leaf_dlpack_device(Leaf *self, PyObject *unused) {
    (void)unused;
    return Py_BuildValue("(ii)", dlpack_type(&self->array), dlpack_id(&self->array));
}

static PyObject *get_data_ptr(Leaf *self, void *unused) {
    (void)unused;
    return PyLong_FromVoidPtr(self->array.data);
}

static PyObject *get_shape(Leaf *self, void *unused) {
    (void)unused;
    return tuple_of(self->array.ndim, self->array.shape);
}

static PyObject *get_strides(Leaf *self, void *unused) {
    (void)unused;
    return tuple_of(self->array.ndim, self->array.strides);
}

static PyObject *get_dtype(Leaf *self, void *unused) {
    (void)unused;
    return text_of(tensord_dtype_name(self->array.dtype));
}

static PyGetSetDef leaf_properties[] = {
    {"data_ptr", (getter)get_data_ptr, NULL, "The address of the first element."},
    {"shape", (getter)get_shape},
    {"_strides", (getter)get_strides},
    {"dtype", (getter)get_dtype, NULL, "Its name."},
    {0},
};

static void leaf_release_buffer(Leaf *self, Py_buffer *view) {
    (void)self;
    PyMem_Free(view->internal);
}

static const char *why_no_buffer(const Py_buffer *view, int flags) {
    if (flags & PyBUF_WRITABLE && view->readonly) return "the leaf is read-only";
    if (flags & PyBUF_FORMAT && !view->format)
        return "the buffer protocol lacks this dtype; use DLPack";
    char order = 0;
    if ((flags & PyBUF_ANY_CONTIGUOUS) == PyBUF_ANY_CONTIGUOUS) order = 'A';
    if ((flags & PyBUF_F_CONTIGUOUS) == PyBUF_F_CONTIGUOUS) order = 'F';
    if ((flags & PyBUF_C_CONTIGUOUS) == PyBUF_C_CONTIGUOUS ||
        (flags & PyBUF_STRIDES) != PyBUF_STRIDES)
        order = 'C';
    return order && !PyBuffer_IsContiguous(view, order) ? "the leaf is not contiguous" : NULL;
}

static int leaf_get_buffer(Leaf *self, Py_buffer *view, int flags) {
    const tensord_array *array = &self->array;
    Py_ssize_t *sizes = PyMem_Calloc(2 * (size_t)array->ndim, sizeof *sizes);
    *view =
        (Py_buffer){.buf = array->data,
                    .len = tensord_dtype_size(array->dtype),
                    .itemsize = tensord_dtype_size(array->dtype),
                    .readonly = (array->flags & TENSORD_READONLY) != 0,
                    .ndim = array->ndim,
                    .format = flags & PyBUF_FORMAT ? (char *)spellings[array->dtype].format : NULL,
                    .shape = sizes,
                    .internal = sizes};
    if (!sizes) return PyErr_NoMemory(), -1;
    view->strides = sizes + array->ndim;
    byte_strides(array, view->shape, view->strides);
    for (int dim = 0; dim < array->ndim; dim++) view->len *= array->shape[dim];
    const char *refusal = array->device ? "the leaf is on a GPU" : why_no_buffer(view, flags);
    if (refusal) {
        PyMem_Free(sizes);
        PyErr_SetString(PyExc_BufferError, refusal);
        return -1;
    }
    if (!(flags & PyBUF_ND)) view->shape = NULL, view->ndim = 1;
    if ((flags & PyBUF_STRIDES) != PyBUF_STRIDES) view->strides = NULL;
    view->obj = Py_NewRef((PyObject *)self);
    return 0;
}

static PyMethodDef leaf_methods[] = {
    {"numpy", METHOD(leaf_numpy), METH_NOARGS, "The leaf as a numpy array, without a copy."},
    {"__array__", METHOD(leaf_array), METH_VARARGS | METH_KEYWORDS, NULL},
    {"_compact", METHOD(leaf_compact), METH_NOARGS, NULL},
    {"__dlpack__", METHOD(leaf_dlpack), METH_VARARGS | METH_KEYWORDS, NULL},
    {"__dlpack_device__", METHOD(leaf_dlpack_device), METH_NOARGS, NULL},
    {0},
};

PyType_Spec leaf_spec = {
    "tensord.Leaf", sizeof(Leaf), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    (PyType_Slot[]){
        {Py_tp_doc, "A leaf's memory, for anything that takes DLPack or the buffer protocol."},
        {Py_tp_dealloc, leaf_dealloc},
        {Py_tp_methods, leaf_methods},
        {Py_tp_getset, leaf_properties},
        {Py_bf_getbuffer, leaf_get_buffer},
        {Py_bf_releasebuffer, leaf_release_buffer},
        {0},
    }};

PyObject *framework_array(tensord_array *array, enum framework framework) {
    bool unbatched = array->flags & TENSORD_UNBATCHED;
    void *made = NULL;
    // The first tensor on a GPU goes by way of Python, which has torch start CUDA on its side.
    static bool torch_has_gpu;
    bool on_gpu = array->device;
    if (framework == TORCH && torch_exchange && (!on_gpu || torch_has_gpu)) {
        void *stream = NULL;
        if (on_gpu && torch_exchange->current_stream(DLPACK_CUDA, dlpack_id(array), &stream)) {
            tensord_array_release(array);
            return NULL;
        }
        struct exported *exported =
            export_array(array, true, on_gpu ? (intptr_t)stream : UNORDERED);
        if (!exported || torch_exchange->import_owned(&exported->versioned, &made)) return NULL;
    } else {
        AUTO_OBJECT PyObject *leaf = leaf_object(array);
        if (!leaf) return NULL;
        made = framework == NUMPY && !on_gpu ? leaf_numpy((Leaf *)leaf, NULL)
                                             : call_helper("from_leaf", "(Oi)", leaf, framework);
        torch_has_gpu |= made && on_gpu && framework == TORCH;
    }
    return made && unbatched ? call_helper("UnbatchedTensor", "(N)", made) : made;
}
