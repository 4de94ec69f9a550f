#include "tensor/keys.h"

#include <string.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

enum { LEAST_CAPACITY = 8 };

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
        uint32_t place = keys->slots[slot & slot_mask(keys)];
        if (!place) return -1;
        int position = (int)(&keys->room[place - 1] - keys->entries);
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

static void index_entry(struct keys *keys, struct key_entry *entry) {
    uint32_t slot = entry->hash;
    while (keys->slots[slot & slot_mask(keys)]) slot++;
    entry->slot = slot & slot_mask(keys);
    keys->slots[entry->slot] = (uint32_t)(entry - keys->room) + 1;
}

// Those that follow it without a gap may have been pushed past its slot, so they are placed anew.
static void unindex_entry(struct keys *keys, const struct key_entry *entry) {
    uint32_t slot = entry->slot;
    keys->slots[slot] = 0;
    for (uint32_t moved; (moved = keys->slots[++slot & slot_mask(keys)]);) {
        keys->slots[slot & slot_mask(keys)] = 0;
        index_entry(keys, &keys->room[moved - 1]);
    }
}

static void shift_entries(struct keys *keys, struct key_entry *first, int count, int by) {
    for (int at = 0; at < count; at++) keys->slots[first[at].slot] += (uint32_t)by;
    memmove(first + by, first, (size_t)count * sizeof *first);
}

static void push(struct keys *keys, const char *key, uint32_t length, uint32_t hash) {
    keys->entries[keys->count] = (struct key_entry){keys->text_used, length, hash};
    memcpy(keys->text + keys->text_used, key, length);
    keys->text[keys->text_used + length] = '\0';
    keys->text_used += length + 1;
    index_entry(keys, &keys->entries[keys->count++]);
}

static size_t slot_bytes(int capacity) { return 2 * (size_t)capacity * sizeof(uint32_t); }

// Its slots are not set.
static struct keys *table_new(int capacity, size_t text) {
    struct keys *keys =
        malloc(sizeof *keys + (size_t)capacity * sizeof *keys->room + slot_bytes(capacity) + text);
    if (!keys) return NULL;
    *keys = (struct keys){.refs = 1, .capacity = capacity, .text_capacity = (uint32_t)text};
    keys->entries = keys->room;
    keys->slots = (uint32_t *)(keys->room + capacity);
    keys->text = (char *)keys->slots + slot_bytes(capacity);
    return keys;
}

// A compact copy that has room for one more key of `length` bytes.
static struct keys *rebuilt(const struct keys *old, size_t length) {
    int count = keys_count(old);
    int capacity = LEAST_CAPACITY;
    // With slack, so that removing and appending by turns does not rebuild it each time.
    while (capacity <= count + count / 4) capacity *= 2;
    size_t text = 2 * length + 96;
    for (int at = 0; at < count; at++) text += 2 * ((size_t)old->entries[at].length + 1);
    struct keys *keys = table_new(capacity, text);
    if (!keys) return NULL;
    memset(keys->slots, 0, slot_bytes(capacity));
    for (int at = 0; at < count; at++)
        push(keys, keys_at(old, at), old->entries[at].length, old->entries[at].hash);
    return keys;
}

static bool has_room(const struct keys *keys, size_t length) {
    return keys && keys->entries + keys->count < keys->room + keys->capacity &&
           keys->text_capacity - keys->text_used > length;
}

// Far quicker than rebuilding it.
static struct keys *copied(const struct keys *old) {
    struct keys *keys = table_new(old->capacity, old->text_capacity);
    if (!keys) return NULL;
    keys->count = old->count;
    keys->text_used = old->text_used;
    keys->entries += old->entries - old->room;
    memcpy(keys->entries, old->entries, (size_t)old->count * sizeof *keys->entries);
    memcpy(keys->slots, old->slots, slot_bytes(old->capacity));
    memcpy(keys->text, old->text, old->text_used);
    return keys;
}

tensord_status keys_append(struct keys **keys, const char *key, size_t length) {
    TRY(name_check(key, length));
    struct keys *old = *keys;
    struct keys *table = old;
    if (!has_room(old, length)) table = rebuilt(old, length);
    else if (old->refs > 1) table = copied(old);
    if (!table) return FAIL_NOMEM();
    push(table, key, (uint32_t)length, (uint32_t)XXH3_64bits(key, length));
    if (table != old) keys_unref(old); // only now, since `key` may point into it
    *keys = table;
    return TENSORD_OK;
}

tensord_status keys_remove(struct keys **keys, int position) {
    struct keys *table = *keys;
    if (table->refs > 1) {
        if (!(table = copied(*keys))) return FAIL_NOMEM();
        keys_unref(*keys);
        *keys = table;
    }
    // The key's text stays until the table is next rebuilt.
    unindex_entry(table, &table->entries[position]);
    int after = --table->count - position;
    if (position < after) shift_entries(table, table->entries++, position, 1);
    else shift_entries(table, table->entries + position + 1, after, -1);
    return TENSORD_OK;
}
