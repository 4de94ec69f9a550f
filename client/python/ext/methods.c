// libtensord's operations on a value, with positional arguments. tensord.TensorDict names them.
#include "native.h"

#define RESULT(call)                                                                               \
    tensord_value *result = NULL;                                                                  \
    tensord_status status = call;                                                                  \
    return handle_result(self->home, status, result)

static PyObject *edited(Handle *self, tensord_status status) {
    return handle_edited(self, status) ? Py_NewRef(Py_None) : NULL;
}

#define PLAIN_METHOD(name)                                                                         \
    static PyObject *name##_method(Handle *self, PyObject *unused) {                               \
        (void)unused;                                                                              \
        RESULT(tensord_##name(self->value, &result));                                              \
    }
PLAIN_METHOD(clone)
PLAIN_METHOD(contiguous)

#define LIST_METHOD(name)                                                                          \
    static PyObject *name##_method(Handle *self, PyObject *argument) {                             \
        AUTO_INTS struct ints list = {0};                                                          \
        if (!parse_ints(argument, &list)) return NULL;                                             \
        RESULT(tensord_##name(self->value, list.values, list.count, &result));                     \
    }
LIST_METHOD(reshape)
LIST_METHOD(view)
LIST_METHOD(expand)
LIST_METHOD(permute)
LIST_METHOD(squeeze)

#define PAIR_METHOD(name)                                                                          \
    static PyObject *name##_method(Handle *self, PyObject *arguments) {                            \
        long long a = 0;                                                                           \
        long long b = 0;                                                                           \
        if (!PyArg_ParseTuple(arguments, "LL", &a, &b)) return NULL;                               \
        RESULT(tensord_##name(self->value, a, b, &result));                                        \
    }
PAIR_METHOD(transpose)
PAIR_METHOD(flatten)

#define SEPARATOR_METHOD(name)                                                                     \
    static PyObject *name##_method(Handle *self, PyObject *argument) {                             \
        const char *separator = NULL;                                                              \
        if (!parse_name(argument, &separator)) return NULL;                                        \
        RESULT(tensord_##name(self->value, separator, &result));                                   \
    }
SEPARATOR_METHOD(flatten_keys)
SEPARATOR_METHOD(unflatten_keys)

#define DEVICE_METHOD(name)                                                                        \
    static PyObject *name##_method(Handle *self, PyObject *arguments) {                            \
        int device = 0;                                                                            \
        if (!PyArg_ParseTuple(arguments, "i", &device)) return NULL;                               \
        RESULT(tensord_##name(self->value, device, &result));                                      \
    }
DEVICE_METHOD(to)
DEVICE_METHOD(pin_memory)

static PyObject *unsqueeze_method(Handle *self, PyObject *arguments) {
    long long dim = 0;
    if (!PyArg_ParseTuple(arguments, "L", &dim)) return NULL;
    RESULT(tensord_unsqueeze(self->value, dim, &result));
}

static PyObject *unflatten_method(Handle *self, PyObject *arguments) {
    long long dim = 0;
    AUTO_INTS struct ints sizes = {0};
    if (!PyArg_ParseTuple(arguments, "LO&", &dim, parse_ints, &sizes)) return NULL;
    RESULT(tensord_unflatten(self->value, dim, sizes.values, sizes.count, &result));
}

static PyObject *gather_method(Handle *self, PyObject *arguments) {
    long long dim = 0;
    PyObject *positions = NULL;
    AUTO_OBJECT Keeper keeper = NULL;
    struct parsed_index index;
    if (!PyArg_ParseTuple(arguments, "LO", &dim, &positions) ||
        !parse_index(positions, &keeper, &index))
        return NULL;
    if (index.count != 1 || index.items[0].kind != TENSORD_INDEX_ARRAY)
        return fail(TENSORD_E_TYPE, "gather takes one array of indices");
    RESULT(tensord_gather(self->value, dim, &index.items[0].array, &result));
}

static PyObject *tuple_of_parts(Handle *self, tensord_status status, tensord_parts *parts) {
    if (!succeeded(status)) return NULL;
    PyObject *tuple = PyTuple_New((Py_ssize_t)parts->count);
    for (size_t at = 0; tuple && at < parts->count; at++) {
        PyObject *part = handle_new(self->home, parts->values[at]);
        parts->values[at] = NULL;
        if (part) PyTuple_SetItem(tuple, (Py_ssize_t)at, part);
        else Py_CLEAR(tuple);
    }
    tensord_parts_free(parts);
    return tuple;
}

#define SPLIT_METHOD(name)                                                                         \
    static PyObject *name##_method(Handle *self, PyObject *arguments) {                            \
        long long number = 0;                                                                      \
        long long dim = 0;                                                                         \
        tensord_parts parts;                                                                       \
        if (!PyArg_ParseTuple(arguments, "LL", &number, &dim)) return NULL;                        \
        return tuple_of_parts(self, tensord_##name(self->value, number, dim, &parts), &parts);     \
    }
SPLIT_METHOD(split)
SPLIT_METHOD(chunk)
SPLIT_METHOD(tensor_split)

#define LIST_SPLIT_METHOD(name)                                                                    \
    static PyObject *name##_method(Handle *self, PyObject *arguments) {                            \
        AUTO_INTS struct ints list = {0};                                                          \
        long long dim = 0;                                                                         \
        tensord_parts parts;                                                                       \
        if (!PyArg_ParseTuple(arguments, "O&L", parse_ints, &list, &dim)) return NULL;             \
        return tuple_of_parts(                                                                     \
            self, tensord_##name(self->value, list.values, list.count, dim, &parts), &parts);      \
    }
LIST_SPLIT_METHOD(split_with_sizes)
LIST_SPLIT_METHOD(tensor_split_at)

static PyObject *unbind_method(Handle *self, PyObject *arguments) {
    long long dim = 0;
    tensord_parts parts;
    if (!PyArg_ParseTuple(arguments, "L", &dim)) return NULL;
    return tuple_of_parts(self, tensord_unbind(self->value, dim, &parts), &parts);
}

// With `strict` of None, excludes the keys.
static PyObject *select_method(Handle *self, PyObject *arguments) {
    PyObject *names = NULL;
    PyObject *strict = NULL;
    size_t count = 0;
    AUTO_BLOCK void *keys = NULL;
    if (!PyArg_ParseTuple(arguments, "OO", &names, &strict) || !parse_keys(names, &keys, &count))
        return NULL;
    tensord_value *result = NULL;
    tensord_status status =
        strict == Py_None ? tensord_exclude(self->value, keys, count, &result)
                          : tensord_select(self->value, keys, count, strict == Py_True, &result);
    PyObject *handle = handle_result(self->home, status, result);
    if (handle && !inherit_arrays((Handle *)handle, self)) Py_CLEAR(handle);
    return handle;
}

static PyObject *replace_method(Handle *self, PyObject *arguments) {
    Handle *other = NULL;
    if (!PyArg_ParseTuple(arguments, "O!", handle_type, &other)) return NULL;
    return edited(self, tensord_replace(self->value, other->value));
}

static PyObject *rename_method(Handle *self, PyObject *arguments) {
    PyObject *names[2];
    struct key keys[2];
    int safe = 0;
    if (!PyArg_ParseTuple(arguments, "OOp", &names[0], &names[1], &safe) ||
        !parse_key(names[0], &keys[0]) || !parse_key(names[1], &keys[1]))
        return NULL;
    return rename_entry(self, keys[0].parts, keys[1].parts, safe) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *auto_batch_size_method(Handle *self, PyObject *arguments) {
    int max_dims = 0;
    if (!PyArg_ParseTuple(arguments, "i", &max_dims)) return NULL;
    return edited(self, tensord_auto_batch_size(self->value, max_dims));
}

// The arguments `key, data`, where a key of `...` means the whole value.
struct keyed {
    struct key parsed;
    tensord_key key;
    Keeper keeper;
    tensord_value *data;
};

static void keyed_free(struct keyed *keyed) {
    tensord_free(keyed->data);
    Py_XDECREF(keyed->keeper);
}

static bool parse_keyed(Handle *self, PyObject *arguments, __typeof__(parse_value) *parse,
                        struct keyed *keyed) {
    PyObject *name = NULL;
    PyObject *data = NULL;
    if (!PyArg_UnpackTuple(arguments, "method", 2, 2, &name, &data) ||
        (name != Py_Ellipsis && !parse_key(name, &keyed->parsed)))
        return false;
    keyed->key = name == Py_Ellipsis ? NULL : keyed->parsed.parts;
    return parse(data, keyed->key ? name : Py_None, self->home.framework, &keyed->keeper,
                 &keyed->data);
}

static PyObject *merge(Handle *self, PyObject *arguments, tensord_set_mode mode) {
    CLEANUP(keyed_free) struct keyed keyed = {0};
    if (!parse_keyed(self, arguments, parse_value, &keyed)) return NULL;
    if (!keyed.key) return edited(self, tensord_update(self->value, keyed.data, mode));
    return set_value(self, keyed.key, keyed.data, mode) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *update_method(Handle *self, PyObject *arguments) {
    return merge(self, arguments, TENSORD_SET_REPLACE);
}

static PyObject *set_default_method(Handle *self, PyObject *arguments) {
    return merge(self, arguments, TENSORD_SET_DEFAULT);
}

static PyObject *write_method(Handle *self, PyObject *arguments) {
    CLEANUP(keyed_free) struct keyed keyed = {0};
    if (!parse_keyed(self, arguments, parse_source, &keyed)) return NULL;
    return none_if(tensord_assign_entry(self->value, keyed.key, keyed.data));
}

static PyObject *fill_method(Handle *self, PyObject *const *arguments, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "expected 2 arguments, got %zd", count);
    PyObject *name = arguments[0];
    PyObject *given = arguments[1];
    struct key parsed;
    if (name != Py_Ellipsis && !parse_key(name, &parsed)) return NULL;
    tensord_key key = name == Py_Ellipsis ? NULL : parsed.parts;
    struct borrowed plain;
    if ((PyLong_CheckExact(given) || PyFloat_CheckExact(given)) && borrow_number(given, &plain))
        return none_if(tensord_fill_entry(self->value, key, &plain.array));
    AUTO_OBJECT Keeper keeper = NULL;
    AUTO_VALUE tensord_value *source = NULL;
    CLEANUP(tensord_array_release) tensord_array number = {0};
    if (!parse_source(given, key ? name : Py_None, self->home.framework, &keeper, &source) ||
        !succeeded(tensord_leaf(source, NULL, &number)))
        return NULL;
    return none_if(tensord_fill_entry(self->value, key, &number));
}

static PyObject *leaf_method(Handle *self, PyObject *name) {
    struct key key;
    tensord_array array;
    if (!parse_key(name, &key) || !succeeded(tensord_leaf(self->value, key.parts, &array)))
        return NULL;
    return leaf_object(&array);
}

static PyTypeObject *description_type(void) {
    static PyStructSequence_Field fields[] = {{"shape"},     {"dtype"},  {"is_unbatched"},
                                              {"stack_dim"}, {"device"}, {0}};
    static PyStructSequence_Desc description = {"tensord._native.Description", NULL, fields, 5};
    static PyTypeObject *type;
    return type ? type : (type = PyStructSequence_NewType(&description));
}

// Of an entry, or with None of the value itself.
static PyObject *describe_method(Handle *self, PyObject *name) {
    struct key key;
    tensord_info info;
    if ((name != Py_None && !parse_key(name, &key)) ||
        !succeeded(tensord_describe(self->value, name == Py_None ? NULL : key.parts, &info)))
        return NULL;
    PyObject *type = (PyObject *)description_type();
    if (!type) return NULL;
    return PyObject_CallFunction(type, "((NsNii))", tuple_of(info.ndim, info.shape),
                                 info.kind == TENSORD_LEAF ? tensord_dtype_name(info.dtype) : NULL,
                                 PyBool_FromLong(info.flags & TENSORD_UNBATCHED), info.stack_dim,
                                 info.device);
}

static PyObject *with_framework_method(Handle *self, PyObject *arguments) {
    int framework = 0;
    tensord_value *same = NULL;
    if (!PyArg_ParseTuple(arguments, "i", &framework)) return NULL;
    tensord_status status = tensord_entry(self->value, NULL, &same);
    return handle_result((struct home){self->home.store, (enum framework)framework}, status, same);
}

static PyObject *issued(__typeof__(tensord_ticket) *issue, tensord_value *value) {
    void *ticket = NULL;
    size_t length = 0;
    if (!succeeded(issue(value, &ticket, &length))) return NULL;
    PyObject *bytes = PyBytes_FromStringAndSize(ticket, (Py_ssize_t)length);
    free(ticket);
    return bytes;
}

PyObject *ticket_of(tensord_value *value) { return issued(tensord_ticket, value); }

static PyObject *readonly_ticket_method(Handle *self, PyObject *unused) {
    (void)unused;
    return issued(tensord_ticket_readonly, self->value);
}

static PyObject *ticket_method(Handle *self, PyObject *unused) {
    (void)unused;
    return ticket_of(self->value);
}

static PyObject *is_sample_method(Handle *self, PyObject *unused) {
    (void)unused;
    return PyBool_FromLong(tensord_is_sample(self->value));
}

static PyObject *set_ids_method(Handle *self, PyObject *ids) {
    AUTO_OBJECT Keeper keeper = NULL;
    struct borrowed array;
    return parse_array(ids, &keeper, &array)
               ? none_if(tensord_set_extra(self->value, "ids", &array.array))
               : NULL;
}

// Takes a dict of extras by name.
static PyObject *make_sample_method(Handle *self, PyObject *extras) {
    PyObject *name = NULL;
    PyObject *object = NULL;
    for (Py_ssize_t at = 0; PyDict_Next(extras, &at, &name, &object);) {
        AUTO_OBJECT Keeper keeper = NULL;
        struct borrowed array;
        const char *text = NULL;
        if (!parse_name(name, &text) || !parse_array(object, &keeper, &array) ||
            !succeeded(tensord_set_extra(self->value, text, &array.array)))
            return NULL;
    }
    tensord_mark_sample(self->value);
    Py_RETURN_NONE;
}

static PyObject *write_row_method(Handle *self, PyObject *arguments) {
    long long at = 0;
    PyObject *object = NULL;
    AUTO_OBJECT Keeper keeper = NULL;
    AUTO_VALUE tensord_value *row = NULL;
    if (!PyArg_ParseTuple(arguments, "LO", &at, &object) ||
        !parse_data(object, Py_None, NUMPY, &keeper, &row)) // whose numbers lose no precision
        return NULL;
    return none_if(tensord_write_row(self->value, at, row));
}

PyObject *join(PyObject *module, PyObject *arguments) {
    (void)module;
    static __typeof__(tensord_stack) *const joins[] = {
        tensord_stack, tensord_cat, tensord_lazy_stack, tensord_maybe_dense_stack};
    unsigned char kind = 0;
    PyObject *objects = NULL;
    long long dim = 0;
    if (!PyArg_ParseTuple(arguments, "bO!L", &kind, &PyTuple_Type, &objects, &dim)) return NULL;
    size_t count = (size_t)PyTuple_Size(objects);
    const Handle *self = NULL;
    for (size_t at = 0; at < count && !self; at++) {
        PyObject *object = PyTuple_GetItem(objects, (Py_ssize_t)at);
        if (PyObject_TypeCheck(object, handle_type)) self = (Handle *)object;
    }
    if (!self)
        return fail(count ? TENSORD_E_TYPE : TENSORD_E_MISMATCH,
                    "there is no tensord.TensorDict to join; make one with store.tensordict");

    // The second half of the array has the values that were made here, of parts that are no
    // handles.
    AUTO_OBJECT Keeper keeper = NULL;
    AUTO_BLOCK tensord_value **values = PyMem_Calloc(2 * count, sizeof(tensord_value *));
    if (!values) return PyErr_NoMemory();
    size_t made = 0;
    bool parsed = true;
    for (size_t at = 0; at < count && parsed; at++) {
        PyObject *object = PyTuple_GetItem(objects, (Py_ssize_t)at);
        if (Py_TYPE(object) == dict_class) {
            values[at] = ((Handle *)object)->value;
        } else {
            parsed = parse_value(object, Py_None, self->home.framework, &keeper, &values[at]);
            values[count + made++] = values[at];
        }
    }
    tensord_value *result = NULL;
    tensord_status status = parsed ? joins[kind % 4](values, count, dim, &result) : TENSORD_E_TYPE;
    while (made) tensord_free(values[count + --made]);
    return handle_result(self->home, status, result);
}

#define ENTRY(name, convention) {"_" #name, METHOD(name##_method), convention, NULL}
PyMethodDef handle_methods[] = {
    {"_get", METHOD(handle_get), METH_FASTCALL, NULL},
    {"_keys", METHOD(handle_keys), METH_FASTCALL, NULL},
    {"_values", METHOD(handle_values), METH_FASTCALL, NULL},
    {"_items", METHOD(handle_items), METH_FASTCALL, NULL},
    {"leaf", METHOD(leaf_method), METH_O,
     "A leaf as an object with DLPack and the buffer protocol."},
    ENTRY(clone, METH_NOARGS),
    ENTRY(contiguous, METH_NOARGS),
    ENTRY(ticket, METH_NOARGS),
    ENTRY(readonly_ticket, METH_NOARGS),
    ENTRY(reshape, METH_O),
    ENTRY(view, METH_O),
    ENTRY(expand, METH_O),
    ENTRY(permute, METH_O),
    ENTRY(squeeze, METH_O),
    ENTRY(flatten_keys, METH_O),
    ENTRY(unflatten_keys, METH_O),
    ENTRY(describe, METH_O),
    ENTRY(to, METH_VARARGS),
    ENTRY(pin_memory, METH_VARARGS),
    ENTRY(transpose, METH_VARARGS),
    ENTRY(flatten, METH_VARARGS),
    ENTRY(unsqueeze, METH_VARARGS),
    ENTRY(unflatten, METH_VARARGS),
    ENTRY(gather, METH_VARARGS),
    ENTRY(split, METH_VARARGS),
    ENTRY(chunk, METH_VARARGS),
    ENTRY(tensor_split, METH_VARARGS),
    ENTRY(split_with_sizes, METH_VARARGS),
    ENTRY(tensor_split_at, METH_VARARGS),
    ENTRY(unbind, METH_VARARGS),
    ENTRY(select, METH_VARARGS),
    ENTRY(replace, METH_VARARGS),
    ENTRY(rename, METH_VARARGS),
    ENTRY(auto_batch_size, METH_VARARGS),
    ENTRY(update, METH_VARARGS),
    ENTRY(set_default, METH_VARARGS),
    ENTRY(write, METH_VARARGS),
    ENTRY(fill, METH_FASTCALL),
    ENTRY(with_framework, METH_VARARGS),
    ENTRY(is_sample, METH_NOARGS),
    ENTRY(set_ids, METH_O),
    ENTRY(make_sample, METH_O),
    ENTRY(write_row, METH_VARARGS),
    {0},
};
