// Keys, indices and data, from Python's forms to libtensord's.
#include "native.h"

// Bounds the search through a tuple that nests without end.
enum { MAX_KEY_NESTING = 2 * TENSORD_MAX_DEPTH };

bool is_key(PyObject *object) {
    while (PyTuple_Check(object) && PyTuple_Size(object)) object = PyTuple_GetItem(object, 0);
    return PyUnicode_Check(object);
}

bool parse_name(PyObject *object, const char **name) {
    Py_ssize_t length = 0;
    *name = PyUnicode_Check(object) ? PyUnicode_AsUTF8AndSize(object, &length) : NULL;
    if (*name && strlen(*name) == (size_t)length) return true;
    PyErr_Clear();
    Py_XDECREF(call_helper("refuse_name", "(O)", object));
    return false;
}

bool parse_optional_name(PyObject *object, const char **name) {
    *name = NULL;
    return object == Py_None || parse_name(object, name);
}

static bool add_parts(PyObject *object, struct key *key, int nesting) {
    if (key->depth == TENSORD_MAX_DEPTH || nesting == MAX_KEY_NESTING)
        return fail(TENSORD_E_LIMIT, "a key is nested too deeply; the limit is %d levels",
                    TENSORD_MAX_DEPTH);
    if (!PyTuple_Check(object) || !PyTuple_Size(object))
        return parse_name(object, &key->parts[key->depth++]);
    for (Py_ssize_t at = 0; at < PyTuple_Size(object); at++)
        if (!add_parts(PyTuple_GetItem(object, at), key, nesting + 1)) return false;
    return true;
}

bool parse_key(PyObject *object, struct key *key) {
    key->depth = 0;
    if (!add_parts(object, key, 0)) return false;
    key->parts[key->depth] = NULL;
    return true;
}

bool parse_keys(PyObject *names, void **keys, size_t *count) {
    if (!PyTuple_Check(names)) return fail(TENSORD_E_TYPE, "expected a tuple of keys");
    *count = (size_t)PyTuple_Size(names);
    tensord_key *list = *keys = PyMem_Malloc(*count * (sizeof(tensord_key) + sizeof(struct key)));
    if (!list) return PyErr_NoMemory();
    struct key *parsed = (struct key *)(list + *count);
    for (size_t at = 0; at < *count; at++) {
        if (!parse_key(PyTuple_GetItem(names, (Py_ssize_t)at), &parsed[at])) return false;
        list[at] = parsed[at].parts;
    }
    return true;
}

// Every array has __index__, but only one without dimensions has no length.
static bool is_one_integer(PyObject *object) {
    if (PyLong_Check(object)) return true;
    if (!PyIndex_Check(object) || PyObject_Size(object) >= 0) return false;
    PyErr_Clear();
    return true;
}

int parse_ints(PyObject *object, struct ints *ints) {
    AUTO_OBJECT PyObject *tuple =
        is_one_integer(object) ? PyTuple_Pack(1, object) : PySequence_Tuple(object);
    if (!tuple) return false;
    ints->count = (size_t)PyTuple_Size(tuple);
    ints->values = PyMem_Calloc(ints->count, sizeof *ints->values);
    if (!ints->values) return PyErr_NoMemory() != NULL;
    for (size_t at = 0; at < ints->count; at++) {
        ints->values[at] = PyLong_AsLongLong(PyTuple_GetItem(tuple, (Py_ssize_t)at));
        if (ints->values[at] == -1 && PyErr_Occurred()) return false;
    }
    return true;
}

// Takes over `object`, which may be NULL after an exception, and returns it borrowed.
static PyObject *keep(Keeper *keeper, PyObject *object) {
    AUTO_OBJECT PyObject *owned = object;
    if (!object || (!*keeper && !(*keeper = PyList_New(0)))) return NULL;
    return PyList_Append(*keeper, object) ? NULL : object;
}

static bool refuse_array(PyObject *object, PyObject *key) {
    Py_XDECREF(call_helper("refuse_array", "(OO)", object, key));
    return false;
}

static bool parse_item(PyObject *object, Keeper *keeper, tensord_index *item,
                       struct borrowed *array) {
    if (PyLong_CheckExact(object)) {
        *item = TENSORD_AT(PyNumber_AsSsize_t(object, NULL)); // clipped, and so out of bounds
    } else if (PySlice_Check(object)) {
        Py_ssize_t start = 0;
        Py_ssize_t stop = 0;
        Py_ssize_t step = 0; // which is refused, if unpacking fails for that reason
        if (PySlice_Unpack(object, &start, &stop, &step) &&
            !PyErr_ExceptionMatches(PyExc_ValueError))
            return false;
        if (!step) PyErr_Clear();
        *item = TENSORD_SLICE(start, stop, step);
    } else if (object == Py_Ellipsis || object == Py_None) {
        *item = object == Py_None ? TENSORD_NEW_AXIS : TENSORD_ELLIPSIS;
    } else {
        if (!borrow_array(object, array)) {
            PyObject *plain = keep(keeper, call_helper("index_array", "(O)", object));
            if (!plain) return false;
            if (!borrow_array(plain, array)) return refuse_array(object, Py_None);
        }
        *item = (tensord_index){TENSORD_INDEX_ARRAY, .array = array->array};
    }
    return true;
}

bool parse_index(PyObject *object, Keeper *keeper, struct parsed_index *index) {
    bool several = PyTuple_Check(object);
    index->count = several ? (size_t)PyTuple_Size(object) : 1;
    if (index->count > MAX_INDEX_ITEMS) return fail(TENSORD_E_INDEX, "too many indices");
    for (size_t at = 0; at < index->count; at++)
        if (!parse_item(several ? PyTuple_GetItem(object, (Py_ssize_t)at) : object, keeper,
                        &index->items[at], &index->arrays[at]))
            return false;
    return true;
}

struct reading {
    enum framework framework;
    Keeper *keeper;
    int depth;
};

static bool read_value(struct reading reading, PyObject *object, PyObject *key,
                       tensord_value **value);

static bool read_dict(struct reading reading, PyObject *dict, PyObject *path,
                      tensord_value **value) {
    // A copy of the items, since another thread may change the dict while its arrays are read.
    PyObject *items = keep(reading.keeper, PyDict_Items(dict));
    if (!items || !succeeded(tensord_new(0, NULL, value))) return false;
    for (Py_ssize_t at = 0; at < PyList_Size(items); at++) {
        PyObject *name = PyTuple_GetItem(PyList_GetItem(items, at), 0);
        PyObject *object = PyTuple_GetItem(PyList_GetItem(items, at), 1);
        struct key key;
        AUTO_OBJECT PyObject *inner =
            path == Py_None ? Py_NewRef(name) : PyTuple_Pack(2, path, name);
        AUTO_VALUE tensord_value *entry = NULL;
        if (!inner || !parse_key(name, &key) || !read_value(reading, object, inner, &entry) ||
            !succeeded(tensord_set(*value, key.parts, entry, TENSORD_SET_REPLACE)))
            return false;
    }
    return true;
}

static bool read_members(struct reading reading, PyObject *members, int64_t dim, PyObject *key,
                         tensord_value **value) {
    size_t count = (size_t)PyList_Size(members);
    CLEANUP(tensord_parts_free)
    tensord_parts parts = {0, calloc(count + 1, sizeof(tensord_value *))};
    if (!parts.values) return PyErr_NoMemory();
    for (size_t at = 0; at < count; at++)
        if (!read_value(reading, PyList_GetItem(members, (Py_ssize_t)at), key,
                        &parts.values[parts.count++]))
            return false;
    return succeeded(tensord_lazy_stack(parts.values, count, dim, value));
}

// The forms that tensord._arrays.plain gives.
static bool read_plain(struct reading reading, PyObject *original, PyObject *form, PyObject *key,
                       tensord_value **value) {
    PyObject *content = PyTuple_GetItem(form, 0);
    PyObject *detail = PyTuple_GetItem(form, 1);
    if (PyDict_Check(content)) {
        AUTO_INTS struct ints batch_size = {0};
        return parse_ints(detail, &batch_size) && read_dict(reading, content, key, value) &&
               succeeded(tensord_set_batch_size(*value, (int)batch_size.count, batch_size.values));
    }
    if (PyList_Check(content))
        return read_members(reading, content, PyLong_AsLongLong(detail), key, value);
    struct borrowed borrowed;
    if (!borrow_array(content, &borrowed)) return refuse_array(original, key);
    if (detail == Py_True) borrowed.array.flags |= TENSORD_UNBATCHED;
    return succeeded(tensord_wrap(&borrowed.array, value));
}

static bool read_value(struct reading reading, PyObject *object, PyObject *key,
                       tensord_value **value) {
    struct borrowed borrowed;
    if (borrow_array(object, &borrowed)) return succeeded(tensord_wrap(&borrowed.array, value));
    if (PyObject_TypeCheck(object, handle_type))
        return succeeded(tensord_entry(((Handle *)object)->value, NULL, value));
    if (reading.depth++ > TENSORD_MAX_DEPTH)
        return fail(TENSORD_E_LIMIT, "nested too deeply; the limit is %d levels",
                    TENSORD_MAX_DEPTH);
    if (PyDict_CheckExact(object)) return read_dict(reading, object, key, value);
    PyObject *form =
        keep(reading.keeper, call_helper("plain", "(OOi)", object, key, reading.framework));
    return form && read_plain(reading, object, form, key, value);
}

bool parse_value(PyObject *object, PyObject *key, enum framework framework, Keeper *keeper,
                 tensord_value **value) {
    return read_value((struct reading){framework, keeper, 0}, object, key, value);
}

bool parse_data(PyObject *object, PyObject *batch_size, enum framework framework, Keeper *keeper,
                tensord_value **data) {
    if (PyTuple_Check(object) || PyList_Check(object))
        return fail(TENSORD_E_TYPE,
                    "the data must be a dict of arrays or a TensorDict, not a tuple or list");
    if (!parse_value(object, Py_None, framework, keeper, data)) return false;
    if (tensord_kind_of(*data) == TENSORD_LEAF)
        return fail(TENSORD_E_TYPE,
                    "the data must be a dict of arrays or a TensorDict, not one array");
    if (batch_size == Py_None) return true;
    AUTO_INTS struct ints sizes = {0};
    AUTO_VALUE tensord_value *given = *data; // perhaps a handle's, which must not change
    *data = NULL;
    return parse_ints(batch_size, &sizes) && succeeded(tensord_exclude(given, NULL, 0, data)) &&
           succeeded(tensord_set_batch_size(*data, (int)sizes.count, sizes.values));
}

bool parse_array(PyObject *object, Keeper *keeper, struct borrowed *array) {
    if (borrow_array(object, array) || borrow_number(object, array)) return true;
    PyObject *plain = keep(keeper, call_helper("one_array", "(OOi)", object, Py_None, NUMPY));
    return plain && (borrow_array(plain, array) || refuse_array(object, Py_None));
}

// The number lives in a bytes object, which the keeper has.
static bool wrap_number(const void *number, tensord_dtype dtype, Keeper *keeper,
                        tensord_value **value) {
    PyObject *bytes = keep(keeper, PyBytes_FromStringAndSize(number, tensord_dtype_size(dtype)));
    return bytes &&
           succeeded(tensord_wrap(&(tensord_array){PyBytes_AsString(bytes), dtype}, value));
}

bool parse_source(PyObject *object, PyObject *key, enum framework framework, Keeper *keeper,
                  tensord_value **value) {
    int overflow = !PyLong_CheckExact(object);
    int64_t integer = overflow ? 0 : PyLong_AsLongLongAndOverflow(object, &overflow);
    if (!overflow) return wrap_number(&integer, TENSORD_INT64, keeper, value);
    if (PyFloat_CheckExact(object))
        return wrap_number(&(double){PyFloat_AsDouble(object)}, TENSORD_FLOAT64, keeper, value);
    return parse_value(object, key, PyComplex_CheckExact(object) ? NUMPY : framework, keeper,
                       value);
}
