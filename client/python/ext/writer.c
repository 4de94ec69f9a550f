// The base of tensord.Writer.
#include "native.h"

typedef struct {
    PyObject ob_base;
    tensord_replay *replay; // kept by the writer
    tensord_writer *writer;
    struct home home;
    PyObject *layout; // see tensord._arrays.key_layout; NULL until the keys are known
    size_t leaf_count;
} Steps;

static PyObject *steps_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    (void)keywords;
    Service *buffer = NULL;
    long long environments = 0;
    if (!PyArg_ParseTuple(arguments, "O!L", replay_type, &buffer, &environments)) return NULL;
    AUTO_OBJECT PyObject *made = PyType_GenericAlloc(type, 0);
    Steps *self = (Steps *)made;
    if (!self) return NULL;
    self->replay = buffer->replay;
    self->home = (struct home){Py_NewRef(buffer->home.store), buffer->home.framework};
    return succeeded(tensord_writer_open(self->replay, environments, &self->writer))
               ? Py_NewRef(made)
               : NULL;
}

static void steps_dealloc(Steps *self) {
    tensord_writer_close(self->writer);
    Py_XDECREF(self->home.store);
    Py_XDECREF(self->layout);
    object_free(self);
}

static size_t count_leaves(PyObject *layout) {
    size_t count = layout == Py_None;
    PyObject *inner = NULL;
    for (Py_ssize_t at = 0; layout != Py_None && PyDict_Next(layout, &at, NULL, &inner);)
        count += count_leaves(inner);
    return count;
}

static bool learn_layout(Steps *self) {
    tensord_value *model = NULL;
    if (self->layout) return true;
    if (!succeeded(tensord_replay_model(self->replay, &model))) return false;
    if (!model) return true;
    PyObject *layout = call_helper("key_layout", "(N)", handle_new(self->home, model));
    if (!layout) return false;
    if (self->layout) { // another thread was quicker
        Py_DECREF(layout);
        return true;
    }
    self->leaf_count = count_leaves(layout);
    self->layout = layout;
    return true;
}

// A step's leaves in the model's order. Their objects are kept, since the dict may change
// meanwhile.
struct leaves {
    size_t count;
    tensord_array *arrays;
    struct borrowed *borrowed;
    PyObject **objects;
};

static void leaves_free(struct leaves *leaves) {
    for (size_t at = 0; at < leaves->count; at++) Py_DECREF(leaves->objects[at]);
    PyMem_Free(leaves->arrays);
}

// Returns false, with no exception, unless it is plain dicts of arrays and numbers with these keys.
static bool match(PyObject *layout, PyObject *given, struct leaves *leaves) {
    if (layout == Py_None) {
        struct borrowed *borrowed = &leaves->borrowed[leaves->count];
        leaves->objects[leaves->count++] = Py_NewRef(given);
        if (!borrow_array(given, borrowed) && !borrow_number(given, borrowed)) return false;
        leaves->arrays[leaves->count - 1] = borrowed->array;
        return true;
    }
    if (!PyDict_CheckExact(given) || PyDict_Size(given) != PyDict_Size(layout)) return false;
    PyObject *key = NULL;
    PyObject *inner = NULL;
    for (Py_ssize_t at = 0; PyDict_Next(layout, &at, &key, &inner);) {
        AUTO_OBJECT PyObject *entry = Py_XNewRef(PyDict_GetItem(given, key));
        if (!entry || !match(inner, entry, leaves)) return false;
    }
    return true;
}

static bool find_leaves(const Steps *self, PyObject *step, struct leaves *leaves) {
    size_t count = self->leaf_count;
    if (!self->layout || !PyDict_CheckExact(step)) return false;
    leaves->arrays = PyMem_Malloc(
        count * (sizeof(tensord_array) + sizeof(struct borrowed) + sizeof(PyObject *)));
    if (!leaves->arrays) return false;
    leaves->borrowed = (struct borrowed *)(leaves->arrays + count);
    leaves->objects = (PyObject **)(leaves->borrowed + count);
    return match(self->layout, step, leaves);
}

// An argument that may be None.
struct option {
    const tensord_array *array;
    struct borrowed borrowed;
};

static bool parse_option(PyObject *object, Keeper *keeper, struct option *option) {
    option->array = object == Py_None ? NULL : &option->borrowed.array;
    return !option->array || parse_array(object, keeper, &option->borrowed);
}

// The arguments are the steps, a mask and priorities.
static PyObject *add_steps(Steps *self, PyObject *const *arguments, Py_ssize_t count,
                           bool extends) {
    AUTO_OBJECT Keeper keeper = NULL;
    struct option mask;
    struct option priorities;
    if (count != 3) return fail(TENSORD_E_TYPE, "expected steps, a mask and priorities");
    if (!parse_option(arguments[1], &keeper, &mask) ||
        !parse_option(arguments[2], &keeper, &priorities))
        return NULL;
    if (!learn_layout(self)) return NULL;
    CLEANUP(leaves_free) struct leaves leaves = {0};
    if (!extends && find_leaves(self, arguments[0], &leaves))
        return none_if(tensord_writer_add_leaves(self->writer, leaves.arrays, leaves.count,
                                                 mask.array, priorities.array));
    // The framework chooses the dtype of a first row's Python floats. Later ones lose no precision.
    AUTO_VALUE tensord_value *steps = NULL;
    bool done = parse_data(arguments[0], Py_None, self->layout ? NUMPY : self->home.framework,
                           &keeper, &steps) &&
                succeeded((extends ? tensord_writer_extend : tensord_writer_add)(
                    self->writer, steps, mask.array, priorities.array));
    return done ? Py_NewRef(Py_None) : NULL;
}

static PyObject *add_method(Steps *self, PyObject *const *arguments, Py_ssize_t count) {
    return add_steps(self, arguments, count, false);
}

static PyObject *extend_method(Steps *self, PyObject *const *arguments, Py_ssize_t count) {
    return add_steps(self, arguments, count, true);
}

static PyObject *end_episode_method(Steps *self, PyObject *object) {
    AUTO_OBJECT Keeper keeper = NULL;
    struct option mask;
    return parse_option(object, &keeper, &mask)
               ? none_if(tensord_writer_end_episode(self->writer, mask.array))
               : NULL;
}

static PyMethodDef methods[] = {
    {"_add", METHOD(add_method), METH_FASTCALL, NULL},
    {"_extend", METHOD(extend_method), METH_FASTCALL, NULL},
    {"_end_episode", METHOD(end_episode_method), METH_O, NULL},
    {0},
};

PyType_Spec writer_spec = {"tensord._native.Steps", sizeof(Steps), 0,
                           Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
                           (PyType_Slot[]){
                               {Py_tp_new, steps_new},
                               {Py_tp_dealloc, steps_dealloc},
                               {Py_tp_methods, methods},
                               {0},
                           }};
