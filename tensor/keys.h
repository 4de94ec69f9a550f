// The keys of one level of a TensorDict, in insertion order, with constant-time lookup.
// Views and results share their source's table; it changes in place only while unshared.
#pragma once

#include <stdatomic.h>

#include "tensor/error.h"

struct key_entry {
    uint32_t offset, length, hash, slot;
};

struct keys {
    atomic_int refs;
    int count, capacity;
    uint32_t text_used, text_capacity;
    uint32_t *slots; // 2 * capacity of them, open-addressed: an entry's place in `room` plus one
    char *text;
    struct key_entry *entries; // in `room`, after the places that removals have left at its front
    struct key_entry room[];
};

// NULL is the empty table throughout.
struct keys *keys_ref(struct keys *keys);
void keys_unref(struct keys *keys);
#define AUTO_KEYS CLEANUP(keys_drop)
static inline void keys_drop(struct keys **keys) { keys_unref(*keys); }

static inline int keys_count(const struct keys *keys) { return keys ? keys->count : 0; }
static inline const char *keys_at(const struct keys *keys, int position) {
    return keys->text + keys->entries[position].offset;
}

// The position of a key, or -1.
int keys_find(const struct keys *keys, const char *key, size_t length);
// The position in `keys` of the key at `position` in `other`; quick when their orders agree.
int keys_match(const struct keys *keys, const struct keys *other, int position);

// Checks a name or one part of a key.
tensord_status name_check(const char *name, size_t length);
// These replace `*keys` by a copy if it is shared. An appended key must be new.
tensord_status keys_append(struct keys **keys, const char *key, size_t length);
// Moves the keys before it or those after it, whichever are fewer.
tensord_status keys_remove(struct keys **keys, int position);
