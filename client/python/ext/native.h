// tensord._native: translates between Python objects and libtensord, and holds no tensor logic.
//
// The GIL stays held during calls. libtensord lets go of it, through its hooks, before it sleeps
// or copies much, so a quick call never has to win it back from another thread.
#pragma once

#define Py_LIMITED_API 0x030b0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tensord.h>

#define CLEANUP(function) __attribute__((cleanup(function)))
#define AUTO_OBJECT CLEANUP(object_drop) __attribute__((unused))
static inline void object_drop(PyObject **object) { Py_XDECREF(*object); }
#define AUTO_VALUE CLEANUP(handle_value_drop)
static inline void handle_value_drop(tensord_value **value) { tensord_free(*value); }

#define AUTO_BLOCK CLEANUP(block_drop)
static inline void block_drop(void *pointer) { PyMem_Free(*(void **)pointer); }

#define METHOD(function) ((PyCFunction)(void (*)(void))(function))

// In the order of tensord._arrays.FRAMEWORKS.
enum framework { NUMPY, TORCH, JAX };

// Where results belong, and what their leaves become.
struct home {
    PyObject *store;
    enum framework framework;
};

typedef struct {
    PyObject ob_base;
    tensord_store *store;
    enum framework framework;
} Store;

static inline struct home home_of(Store *self) {
    return (struct home){(PyObject *)self, self->framework};
}

typedef struct {
    PyObject ob_base;
    tensord_value *value;
    struct home home;
    // What has been made of the entries so far, so that getting a key twice gives one object.
    tensord_entries entries;
    PyObject **objects;
    int capacity;
    PyObject *batch_size;
} Handle;

typedef struct {
    PyObject ob_base;
    tensord_value *value;
    struct home home;
    tensord_queue *queue; // one of these
    tensord_replay *replay;
} Service;

typedef struct {
    PyObject ob_base;
    tensord_stream *stream; // NULL after the last batch
    struct home home;
    PyObject *maker; // see tensord._transform
    double timeout, beta;
    int callers;
} Stream;

// module.c

extern PyTypeObject *store_type, *handle_type, *leaf_type, *stream_type, *dict_class, *lazy_class;
extern PyObject *service_classes; // by kind, from TENSORD_QUEUE on
// The last step of a dealloc.
void object_free(void *object);
// Raises unless `status` is TENSORD_OK, and returns whether it is.
bool succeeded(tensord_status status);
// None, or NULL with an exception.
PyObject *none_if(tensord_status status);
__attribute__((format(printf, 2, 3))) PyObject *fail(tensord_status status, const char *format,
                                                     ...);
// Calls a function of tensord._arrays, which has the slow and rare conversions.
PyObject *call_helper(const char *name, const char *format, ...);
static inline void *stream_pointer(intptr_t handle) {
    return (void *)handle; // NOLINT(performance-no-int-to-ptr)
}
PyObject *text_of(const char *string);
PyObject *tuple_of(int count, const int64_t *values);

// arrays.c

bool arrays_init(void);
PyObject *use_torch(PyObject *module, PyObject *tensor_type);
PyObject *use_numpy_dtype(PyObject *module, PyObject *name);

// export.c

extern PyType_Spec leaf_spec;
// Each takes over `array`.
PyObject *leaf_object(tensord_array *array);
PyObject *framework_array(tensord_array *array, enum framework framework);

// borrow.c

// An array that lives in Python, for as long as its object does.
struct borrowed {
    tensord_array array;
    union {
        int64_t strides[TENSORD_MAX_DIMS];
        int64_t integer;
        double real;
        bool truth;
        char number[16];
    };
};
// Returns false, with no exception, unless it is a plain ndarray, tensor or DLPack capsule.
bool borrow_array(PyObject *object, struct borrowed *borrowed);
// The same for a Python or numpy number, which is copied and loses no precision.
bool borrow_number(PyObject *object, struct borrowed *borrowed);
bool is_plain_array(PyObject *object, enum framework framework);

// arguments.c. Those that return bool raise if false.

struct key {
    int depth;
    const char *parts[TENSORD_MAX_DEPTH + 1];
};
bool is_key(PyObject *object);
bool parse_name(PyObject *object, const char **name);
// None gives NULL.
bool parse_optional_name(PyObject *object, const char **name);
bool parse_key(PyObject *object, struct key *key);
// From a tuple. `*keys` is one block that starts with the tensord_keys.
bool parse_keys(PyObject *names, void **keys, size_t *count);

struct ints {
    size_t count;
    int64_t *values;
};
static inline void ints_free(struct ints *ints) { PyMem_Free(ints->values); }
#define AUTO_INTS CLEANUP(ints_free)
// A converter for "O&".
int parse_ints(PyObject *object, struct ints *ints);

// Keeps objects alive while libtensord looks at their memory. Starts as NULL.
typedef PyObject *Keeper;

enum { MAX_INDEX_ITEMS = 2 * TENSORD_MAX_DIMS };
struct parsed_index {
    size_t count;
    tensord_index items[MAX_INDEX_ITEMS];
    struct borrowed arrays[MAX_INDEX_ITEMS];
};
bool parse_index(PyObject *object, Keeper *keeper, struct parsed_index *index);

// Anything that can be stored, as a value that points at the objects' own memory.
bool parse_value(PyObject *object, PyObject *key, enum framework framework, Keeper *keeper,
                 tensord_value **value);
// The same for a TensorDict. A batch size of None leaves it its own.
bool parse_data(PyObject *object, PyObject *batch_size, enum framework framework, Keeper *keeper,
                tensord_value **data);
// The same for what is to be written in place, where a lone number keeps all of its precision.
bool parse_source(PyObject *object, PyObject *key, enum framework framework, Keeper *keeper,
                  tensord_value **value);

// One array, or what numpy makes one of.
bool parse_array(PyObject *object, Keeper *keeper, struct borrowed *array);

// handle.c

extern PyType_Spec handle_spec;
// Takes over `value`.
PyObject *handle_new(struct home home, tensord_value *value);
// The same for the result of a call, if that has succeeded.
PyObject *handle_result(struct home home, tensord_status status, tensord_value *value);

PyObject *handle_get(Handle *self, PyObject *const *arguments, Py_ssize_t count);

// entries.c

#define AUTO_ENTRIES CLEANUP(tensord_entries_close)
// Catches up with the value's keys, keeping the objects of the entries that are still there.
bool sync_entries(Handle *self);
// To follow a change of keys. Like `succeeded`.
bool handle_edited(Handle *self, tensord_status status);
void forget_entries(Handle *self);
// Gives a new handle the arrays that `source` has made of the leaves that they share.
bool inherit_arrays(Handle *self, const Handle *source);
// A new reference to what entry_at has made before, or NULL.
static inline PyObject *made_object(const Handle *self, const tensord_entries *entries,
                                    int position) {
    bool is_made = position < self->capacity && self->entries.stamp == entries->stamp;
    return is_made ? Py_XNewRef(self->objects[position]) : NULL;
}
// Making an object can let another thread change the handle, so `entries` is the caller's own.
PyObject *entry_at(Handle *self, const tensord_entries *entries, int position);
// NULL with no exception if there is no such key.
PyObject *find_entry(Handle *self, tensord_key key);
// A new object, whatever has been made before.
PyObject *fetch_entry(Handle *self, tensord_key key);
bool set_array(Handle *self, tensord_key key, PyObject *object, const tensord_array *array);
bool set_value(Handle *self, tensord_key key, tensord_value *entry, tensord_set_mode mode);
bool remove_entry(Handle *self, tensord_key key);
bool rename_entry(Handle *self, tensord_key from, tensord_key to, bool safe);

// listing.c. Each takes `include_nested, leaves_only`.

PyObject *handle_keys(Handle *self, PyObject *const *arguments, Py_ssize_t count);
PyObject *handle_values(Handle *self, PyObject *const *arguments, Py_ssize_t count);
PyObject *handle_items(Handle *self, PyObject *const *arguments, Py_ssize_t count);

// methods.c

extern PyMethodDef handle_methods[];
PyObject *ticket_of(tensord_value *value);
PyObject *join(PyObject *module, PyObject *arguments);

// store.c and stats.c

extern PyType_Spec store_spec;
PyObject *store_stats(Store *self, PyObject *unused);

// stream.c, loader.c, service.c, queue.c, replay.c and writer.c

#define SERVICE_FLAGS (Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION)
extern PyType_Spec stream_spec, epochs_spec, service_spec, queue_spec, replay_spec, writer_spec;
extern PyTypeObject *service_type, *replay_type;
// Without its stream as yet. A negative timeout is the thread's.
Stream *stream_blank(struct home home, double timeout);
// Takes over `value`.
PyObject *service_new(struct home home, tensord_value *value);
PyObject *store_queue(Store *self, PyObject *arguments);
PyObject *store_replay(Store *self, PyObject *arguments);
