#include "tensor/keys.h"

#include <string.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

enum { LEAST_SLOTS = 16 };

struct keys *keys_ref(struct keys *keys) {
    if (keys) atomic_fetch_add_explicit(&keys->refs, 1, memory_order_relaxed);
    return keys;
}

void keys_unref(struct keys *keys) {
    if (keys && atomic_fetch_sub_explicit(&keys->refs, 1, memory_order_acq_rel) == 1) free(keys);
}

static uint32_t slot_mask(const struct keys *keys) { return 2 * (uint32_t)keys->capacity - 1; }

static bool entry_is(const struct keys *keys, int position, const char *key, size_t length) {
    return keys->entries[position].length == length &&
           memcmp(keys_at(keys, position), key, length) == 0;
}

int keys_find(const struct keys *keys, const char *key, size_t length) {
    if (!keys) return -1;
    uint32_t hash = (uint32_t)XXH3_64bits(key, length);
    for (uint32_t slot = hash;; slot++) {
        int position = (int)keys->slots[slot & slot_mask(keys)] - 1;
        if (position < 0) return -1;
        if (keys->entries[position].hash == hash && entry_is(keys, position, key, length))
            return position;
    }
}

int keys_match(const struct keys *keys, const struct keys *other, int position) {
    if (keys == other) return position;
    const char *key = keys_at(other, position);
    size_t length = other->entries[position].length;
    if (keys && position < keys->count && entry_is(keys, position, key, length)) return position;
    return keys_find(keys, key, length);
}

tensord_status name_check(const char *name, size_t length) {
    if (length > TENSORD_MAX_NAME)
        return FAIL(TENSORD_E_LIMIT, "a name or key of %zu bytes; the limit is %d", length,
                    TENSORD_MAX_NAME);
    if (length && memchr(name, 0, length))
        return FAIL(TENSORD_E_VALUE, "a name or key cannot contain a NUL character");
    return TENSORD_OK;
}

static void index_entry(struct keys *keys, int position) {
    uint32_t slot = keys->entries[position].hash;
    while (keys->slots[slot & slot_mask(keys)]) slot++;
    keys->slots[slot & slot_mask(keys)] = (uint32_t)position + 1;
}

// Those that follow it without a gap may have been pushed past its slot, so they are placed anew.
static void unindex_entry(struct keys *keys, int position) {
    uint32_t mask = slot_mask(keys);
    uint32_t slot = keys->entries[position].hash;
    while (keys->slots[slot & mask] != (uint32_t)position + 1) slot++;
    keys->slots[slot & mask] = 0;
    for (uint32_t moved; (moved = keys->slots[++slot & mask]);) {
        keys->slots[slot & mask] = 0;
        index_entry(keys, (int)moved - 1);
    }
}

static void push(struct keys *keys, const char *key, uint32_t length, uint32_t hash) {
    keys->entries[keys->count] = (struct key_entry){keys->text_used, length, hash};
    memcpy(keys->text + keys->text_used, key, length);
    keys->text[keys->text_used + length] = '\0';
    keys->text_used += length + 1;
    index_entry(keys, keys->count++);
}

// A copy, without the key at `skipped`, that has room for one more key of `length` bytes.
static struct keys *rebuilt(const struct keys *old, int skipped, size_t length) {
    int count = keys_count(old);
    int capacity = LEAST_SLOTS / 2;
    while (capacity <= count) capacity *= 2;
    size_t text = 2 * length + 96;
    for (int at = 0; at < count; at++) text += 2 * ((size_t)old->entries[at].length + 1);
    size_t slots = 2 * (size_t)capacity * sizeof(uint32_t);
    struct keys *keys =
        malloc(sizeof *keys + (size_t)capacity * sizeof *keys->entries + slots + text);
    if (!keys) return NULL;
    *keys = (struct keys){.refs = 1, .capacity = capacity, .text_capacity = (uint32_t)text};
    keys->slots = memset(keys->entries + capacity, 0, slots);
    keys->text = (char *)keys->slots + slots;
    for (int at = 0; at < count; at++)
        if (at != skipped)
            push(keys, keys_at(old, at), old->entries[at].length, old->entries[at].hash);
    return keys;
}

tensord_status keys_append(struct keys **keys, const char *key, size_t length) {
    TRY(name_check(key, length));
    struct keys *old = *keys;
    struct keys *table = old;
    if (!old || old->refs > 1 || old->count == old->capacity ||
        old->text_capacity - old->text_used <= length)
        table = rebuilt(old, -1, length);
    if (!table) return FAIL_NOMEM();
    push(table, key, (uint32_t)length, (uint32_t)XXH3_64bits(key, length));
    if (table != old) keys_unref(old); // only now, since `key` may point into it
    *keys = table;
    return TENSORD_OK;
}

tensord_status keys_remove(struct keys **keys, int position) {
    struct keys *table = *keys;
    if (table->refs > 1) {
        if (!(table = rebuilt(*keys, position, 0))) return FAIL_NOMEM();
        keys_unref(*keys);
        *keys = table;
        return TENSORD_OK;
    }
    unindex_entry(table, position);
    // The key's text stays until the table is next rebuilt.
    memmove(table->entries + position, table->entries + position + 1,
            (size_t)(--table->count - position) * sizeof *table->entries);
    if (position == table->count) return TENSORD_OK;
    uint32_t *end = table->slots + slot_mask(table) + 1;
    for (uint32_t *line = table->slots; line < end; line += LEAST_SLOTS) // so that it is vectorised
        for (int at = 0; at < LEAST_SLOTS; at++) line[at] -= (int)line[at] > position;
    return TENSORD_OK;
}
