// Looks at the memory of numpy arrays, torch tensors and DLPack capsules.
#include "arrays.h"

// -1 if tensord has none like it.
static int dtype_of(PyArray_Descr *descr) {
    int dtype = TENSORD_DTYPE_COUNT - 1;
    for (; dtype >= 0; dtype--)
        if ((PyObject *)descr == numpy_dtypes[dtype] ||
            (descr->kind == spellings[dtype].numpy_kind && descr->type_num < NPY_USERDEF &&
             PyDataType_ELSIZE(descr) == tensord_dtype_size((tensord_dtype)dtype)))
            break;
    return dtype;
}

static bool borrow_numpy(PyArrayObject *object, struct borrowed *borrowed) {
    int64_t size = PyArray_ITEMSIZE(object);
    int dtype = dtype_of(PyArray_DESCR(object));
    int ndim = PyArray_NDIM(object);
    if (dtype < 0 || !PyArray_ISNOTSWAPPED(object) || !PyArray_ISALIGNED(object) ||
        ndim > TENSORD_MAX_DIMS)
        return false;
    for (int dim = 0; dim < ndim; dim++) {
        if (PyArray_STRIDE(object, dim) % size) return false;
        borrowed->strides[dim] = PyArray_STRIDE(object, dim) / size;
    }
    borrowed->array = (tensord_array){PyArray_DATA(object),
                                      (tensord_dtype)dtype,
                                      ndim,
                                      PyArray_DIMS(object),
                                      borrowed->strides,
                                      PyArray_ISWRITEABLE(object) ? 0 : TENSORD_READONLY};
    return true;
}

static bool borrow_dlpack(const struct dl_tensor *tensor, struct borrowed *borrowed) {
    bool on_gpu = tensor->device_type == DLPACK_CUDA || tensor->device_type == DLPACK_MANAGED;
    if ((!on_gpu && tensor->device_type != DLPACK_CPU && tensor->device_type != DLPACK_PINNED) ||
        tensor->lanes != 1)
        return false;
    for (int dtype = TENSORD_DTYPE_COUNT - 1; dtype >= 0; dtype--) {
        if (spellings[dtype].dlpack != tensor->code ||
            8 * tensord_dtype_size((tensord_dtype)dtype) != tensor->bits)
            continue;
        char *data = tensor->data ? (char *)tensor->data + tensor->byte_offset : NULL;
        borrowed->array =
            (tensord_array){data,
                            (tensord_dtype)dtype,
                            tensor->ndim,
                            tensor->shape,
                            tensor->strides,
                            .device = on_gpu ? TENSORD_CUDA(tensor->device_id) : TENSORD_CPU};
        return true;
    }
    return false;
}

static bool answers_no(PyObject *tensor, PyObject *question) {
    AUTO_OBJECT PyObject *answer = PyObject_CallMethodObjArgs(tensor, question, NULL);
    return answer == Py_False;
}

// A tensor whose negation or conjugation is pending does not hold its values in memory.
static bool borrow_torch(PyObject *object, struct borrowed *borrowed) {
    struct dl_tensor tensor;
    bool plain = torch_exchange && torch_exchange->borrow(object, &tensor) == 0 &&
                 borrow_dlpack(&tensor, borrowed) && answers_no(object, is_neg) &&
                 (borrowed->array.dtype < TENSORD_COMPLEX64 || answers_no(object, is_conj));
    if (!plain) PyErr_Clear();
    return plain;
}

bool borrow_array(PyObject *object, struct borrowed *borrowed) {
    if (PyArray_CheckExact(object)) return borrow_numpy((PyArrayObject *)object, borrowed);
    if (Py_TYPE(object) == torch_type) return borrow_torch(object, borrowed);
    if (Py_TYPE(object) == leaf_type) {
        borrowed->array = ((Leaf *)object)->array;
        return true;
    }
    return PyCapsule_IsValid(object, "dltensor") &&
           borrow_dlpack(PyCapsule_GetPointer(object, "dltensor"), borrowed);
}

static bool borrow_numpy_number(PyObject *object, struct borrowed *borrowed) {
    if (!PyArray_IsScalar(object, Number) && !PyArray_IsScalar(object, Bool)) return false;
    PyArray_Descr *descr = PyArray_DescrFromScalar(object);
    int dtype = dtype_of(descr);
    Py_DECREF(descr);
    if (dtype < 0) return false;
    PyArray_ScalarAsCtype(object, borrowed->number);
    borrowed->array.dtype = (tensord_dtype)dtype;
    return true;
}

bool borrow_number(PyObject *object, struct borrowed *borrowed) {
    int overflows = 0;
    borrowed->array = (tensord_array){borrowed->number, TENSORD_BOOL};
    if (PyBool_Check(object)) {
        borrowed->truth = object == Py_True;
    } else if (PyFloat_CheckExact(object)) {
        borrowed->array.dtype = TENSORD_FLOAT64;
        borrowed->real = PyFloat_AsDouble(object);
    } else if (PyLong_CheckExact(object)) {
        borrowed->array.dtype = TENSORD_INT64;
        borrowed->integer = PyLong_AsLongLongAndOverflow(object, &overflows);
    } else {
        return borrow_numpy_number(object, borrowed);
    }
    return !overflows;
}

bool is_plain_array(PyObject *object, enum framework framework) {
    if (framework == NUMPY) return PyArray_CheckExact(object);
    if (framework != TORCH || Py_TYPE(object) != torch_type) return false;
    AUTO_OBJECT PyObject *tracked = PyObject_GetAttr(object, requires_grad);
    if (!tracked) PyErr_Clear();
    return tracked == Py_False;
}
