// The Python objects that a handle has made of its entries, kept in step with its keys.
#include "native.h"

// A handle's objects, while they are out of it. Freeing one can run any code, so they are freed
// only once the handle is whole again.
struct objects {
    PyObject **items;
    int capacity;
};

static struct objects take_objects(Handle *self) {
    struct objects objects = {self->objects, self->capacity};
    self->objects = NULL;
    self->capacity = 0;
    return objects;
}

static void objects_free(struct objects *objects) {
    for (int at = 0; at < objects->capacity; at++) Py_XDECREF(objects->items[at]);
    PyMem_Free(objects->items);
}

static bool make_room(Handle *self, int count) {
    if (count <= self->capacity) return true;
    int capacity = count > 2 * self->capacity ? count : 2 * self->capacity;
    PyObject **objects = PyMem_Realloc(self->objects, (size_t)capacity * sizeof(PyObject *));
    if (!objects) return PyErr_NoMemory();
    memset(objects + self->capacity, 0, (size_t)(capacity - self->capacity) * sizeof(PyObject *));
    self->objects = objects;
    self->capacity = capacity;
    return true;
}

static Handle *as_handle(PyObject *object) {
    return object && PyObject_TypeCheck(object, handle_type) ? (Handle *)object : NULL;
}

bool sync_entries(Handle *self) {
    if (tensord_entries_are_current(&self->entries, self->value)) return true;
    tensord_entries now;
    if (!succeeded(tensord_entries_open(self->value, &now))) return false;
    CLEANUP(tensord_entries_close) tensord_entries before = self->entries;
    CLEANUP(objects_free) struct objects old = take_objects(self);
    self->entries = now;
    Py_CLEAR(self->batch_size);
    for (int at = 0; at < old.capacity && at < before.count; at++) {
        int position = old.items[at] ? tensord_entries_follow(&before, at, &now) : -1;
        if (position < 0) continue;
        // One that has seen its entry gone stays apart, even if that has been put back since.
        Handle *nested = as_handle(old.items[at]);
        if (nested && !tensord_follow_parent(nested->value)) continue;
        if (!make_room(self, now.count)) return false;
        self->objects[position] = old.items[at];
        old.items[at] = NULL;
    }
    return true;
}

bool handle_edited(Handle *self, tensord_status status) {
    // At once, so that the memory of entries that are gone is freed now.
    return succeeded(status) && (!self->entries.node || sync_entries(self));
}

void forget_entries(Handle *self) {
    struct objects objects = take_objects(self);
    objects_free(&objects);
    tensord_entries_close(&self->entries);
    Py_CLEAR(self->batch_size);
}

bool inherit_arrays(Handle *self, const Handle *source) {
    if (!source->objects) return true;
    if (!sync_entries(self) || !make_room(self, self->entries.count)) return false;
    for (int at = 0; at < source->capacity && at < source->entries.count; at++) {
        if (!source->objects[at] || tensord_entries_kind(&source->entries, at) != TENSORD_LEAF)
            continue;
        int position = tensord_entries_follow(&source->entries, at, &self->entries);
        if (position >= 0) self->objects[position] = Py_NewRef(source->objects[at]);
    }
    return true;
}

PyObject *fetch_entry(Handle *self, tensord_key key) {
    tensord_value *entry = NULL;
    if (!succeeded(tensord_entry(self->value, key, &entry))) return NULL;
    if (tensord_kind_of(entry) != TENSORD_LEAF) return handle_new(self->home, entry);
    tensord_array array;
    tensord_status status = tensord_leaf(entry, NULL, &array);
    tensord_free(entry);
    return succeeded(status) ? framework_array(&array, self->home.framework) : NULL;
}

PyObject *entry_at(Handle *self, const tensord_entries *entries, int position) {
    uint64_t stamp = entries->stamp;
    PyObject *object = made_object(self, entries, position);
    if (object) return object;
    tensord_array array;
    if (tensord_entries_leaf(entries, position, &array)) {
        object = framework_array(&array, self->home.framework);
    } else {
        object = fetch_entry(self, TENSORD_KEY(tensord_entries_key(entries, position)));
        if (tensord_entries_kind(entries, position) == TENSORD_LEAF) return object; // a fresh stack
    }
    if (!object || !self->entries.node || self->entries.stamp != stamp) return object;
    if (!make_room(self, entries->count)) Py_CLEAR(object);
    else if (!self->objects[position]) self->objects[position] = Py_NewRef(object);
    return object;
}

PyObject *find_entry(Handle *self, tensord_key key) {
    if (!sync_entries(self)) return NULL;
    int position = tensord_entries_find(&self->entries, *key, strlen(*key));
    if (position < 0) return NULL;
    if (key[1] && tensord_entries_kind(&self->entries, position) == TENSORD_LEAF) return NULL;
    PyObject *entry = made_object(self, &self->entries, position);
    if (!entry) {
        AUTO_ENTRIES tensord_entries entries = tensord_entries_share(&self->entries);
        entry = entry_at(self, &entries, position);
    }
    if (!entry || !key[1]) return entry;
    PyObject *inner =
        PyObject_TypeCheck(entry, handle_type) ? find_entry((Handle *)entry, key + 1) : NULL;
    Py_DECREF(entry);
    return inner;
}

// Holding on to the old entries would make an edit copy them all. So for an edit whose effect on
// positions is known, the objects are put aside, and are still good if no other edit came between.
struct aside {
    struct objects objects;
    PyObject *batch_size;
    uint64_t stamp;
};

static void aside_free(struct aside *aside) {
    objects_free(&aside->objects);
    Py_XDECREF(aside->batch_size);
}

static struct aside put_aside(Handle *self) {
    struct aside aside = {take_objects(self), self->batch_size, self->entries.stamp};
    self->batch_size = NULL;
    tensord_entries_close(&self->entries);
    return aside;
}

// Raises if the edit has failed. Returns whether it was made and the objects are back.
static bool bring_back(Handle *self, struct aside *aside, tensord_status status) {
    succeeded(status);
    if (self->entries.node || status == TENSORD_E_INTERRUPTED) return false;
    tensord_entries now;
    if (tensord_entries_open(self->value, &now)) return false;
    if (self->entries.node || now.stamp != aside->stamp + !status) {
        tensord_entries_close(&now);
        return false;
    }
    self->entries = now;
    self->objects = aside->objects.items;
    self->capacity = aside->objects.capacity;
    self->batch_size = aside->batch_size;
    *aside = (struct aside){0};
    return !status;
}

static int position_of(const Handle *self, const char *name) {
    return tensord_entries_find(&self->entries, name, strlen(name));
}

// Before the entry at `key` goes, since its handle then keeps the keys that it last saw.
static void settle_nested(const Handle *self, tensord_key key) {
    int position = self->capacity ? position_of(self, *key) : -1;
    if (position < 0 || position >= self->capacity) return;
    Handle *nested = as_handle(self->objects[position]);
    if (nested && key[1]) settle_nested(nested, key + 1);
    else if (nested) tensord_follow_parent(nested->value);
}

// Takes out the object at `position`, and moves up those after it.
static PyObject *close_gap(Handle *self, int position) {
    if (position >= self->capacity) return NULL;
    PyObject *object = self->objects[position];
    int last = self->entries.count < self->capacity ? self->entries.count : self->capacity - 1;
    memmove(self->objects + position, self->objects + position + 1,
            (size_t)(last - position) * sizeof(PyObject *));
    self->objects[last] = NULL;
    return object;
}

// An edit of a lazy stack may change any position. In a plain dict, a nested key changes none.
static bool is_dict(const Handle *self) { return tensord_kind_of(self->value) == TENSORD_DICT; }

static bool is_stored_as(const Handle *self, int position, const tensord_array *given) {
    CLEANUP(tensord_array_release) tensord_array stored = {0};
    return tensord_entries_leaf(&self->entries, position, &stored) && stored.data == given->data &&
           stored.flags == given->flags;
}

bool set_array(Handle *self, tensord_key key, PyObject *object, const tensord_array *array) {
    if (!is_dict(self)) return handle_edited(self, tensord_set_array(self->value, key, array));
    bool is_plain = is_plain_array(object, self->home.framework);
    if (!sync_entries(self)) return false;
    settle_nested(self, key);
    CLEANUP(aside_free) struct aside aside = put_aside(self);
    if (!bring_back(self, &aside, tensord_set_array(self->value, key, array)) || key[1])
        return !PyErr_Occurred();
    int position = position_of(self, *key);
    if (!make_room(self, self->entries.count)) return false;
    // An array that has been shared, not copied, is from now on the entry's object.
    AUTO_OBJECT PyObject *replaced = self->objects[position];
    self->objects[position] =
        is_plain && is_stored_as(self, position, array) ? Py_NewRef(object) : NULL;
    return true;
}

bool set_value(Handle *self, tensord_key key, tensord_value *entry, tensord_set_mode mode) {
    bool is_known = self->entries.node && is_dict(self) && mode == TENSORD_SET_REPLACE;
    if (is_known && !sync_entries(self)) return false;
    settle_nested(self, key);
    // A replaced entry keeps its object if it turns out to be the same.
    if (!is_known || (!key[1] && position_of(self, *key) >= 0))
        return handle_edited(self, tensord_set(self->value, key, entry, mode));
    CLEANUP(aside_free) struct aside aside = put_aside(self);
    return bring_back(self, &aside, tensord_set(self->value, key, entry, mode)) ||
           !PyErr_Occurred();
}

bool remove_entry(Handle *self, tensord_key key) {
    if (!is_dict(self)) return handle_edited(self, tensord_remove(self->value, key));
    if (!sync_entries(self)) return false;
    settle_nested(self, key);
    int position = position_of(self, *key);
    CLEANUP(aside_free) struct aside aside = put_aside(self);
    if (!bring_back(self, &aside, tensord_remove(self->value, key)) || key[1])
        return !PyErr_Occurred();
    Py_XDECREF(close_gap(self, position));
    return true;
}

bool rename_entry(Handle *self, tensord_key from, tensord_key to, bool safe) {
    if (!sync_entries(self)) return false;
    settle_nested(self, from);
    settle_nested(self, to);
    if (!is_dict(self) || from[1] || to[1] || position_of(self, *to) >= 0)
        return handle_edited(self, tensord_rename(self->value, from, to, safe));
    int position = position_of(self, *from);
    if (!make_room(self, self->entries.count)) return false;
    CLEANUP(aside_free) struct aside aside = put_aside(self);
    if (!bring_back(self, &aside, tensord_rename(self->value, from, to, safe)))
        return !PyErr_Occurred();
    // A nested handle follows the old key, so writes through it would be lost.
    AUTO_OBJECT PyObject *object = close_gap(self, position);
    int last = self->entries.count - 1;
    if (tensord_entries_kind(&self->entries, last) == TENSORD_LEAF)
        self->objects[last] = Py_XNewRef(object);
    return true;
}
