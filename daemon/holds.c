#include "daemon/holds.h"

#include <string.h>

#include "daemon/catalog.h"

static void retain(const struct hold *hold) {
    if (hold->kind == HOLD_BLOCK) storage_ref(hold->object);
    if (hold->kind == HOLD_TREE) node_ref(hold->object);
    if (hold->kind == HOLD_RECORD) record_ref(hold->object);
    if (hold->kind == HOLD_LEASE && hold->object) lease_ref(hold->object);
}

static void let_go(const struct hold *hold) {
    if (hold->kind == HOLD_BLOCK) storage_unref(hold->object);
    if (hold->kind == HOLD_TREE) node_unref(hold->object);
    if (hold->kind == HOLD_RECORD) record_unref(hold->object);
    if (hold->kind == HOLD_LEASE && hold->object) lease_unref(hold->object);
}

uint64_t holds_add(struct holds *holds, enum hold_kind kind, void *object) {
    if (!holds->first_free && holds->length == holds->capacity) {
        if (holds->capacity > UINT32_MAX / 4) return 0;
        uint32_t capacity = 2 * holds->capacity + 16;
        struct hold *table = realloc(holds->table, capacity * sizeof *table);
        if (!table) return 0;
        holds->table = table;
        holds->capacity = capacity;
    }
    uint32_t id = holds->first_free;
    if (id) holds->first_free = holds->table[id - 1].next_free;
    else id = ++holds->length;
    holds->table[id - 1] = (struct hold){kind, 0, object};
    retain(&holds->table[id - 1]);
    holds->count++;
    return id;
}

void *holds_find(const struct holds *holds, uint64_t id, enum hold_kind kind) {
    return id - 1 < holds->length && holds->table[id - 1].kind == kind ? holds->table[id - 1].object
                                                                       : NULL;
}

bool holds_release(struct holds *holds, uint64_t id) {
    if (id - 1 >= holds->length || holds->table[id - 1].kind == HOLD_FREE) return false;
    let_go(&holds->table[id - 1]);
    holds->table[id - 1] = (struct hold){HOLD_FREE, holds->first_free, NULL};
    holds->first_free = (uint32_t)id;
    holds->count--;
    return true;
}

tensord_status holds_copy(const struct holds *holds, struct holds *copy) {
    if (!holds->length) return TENSORD_OK;
    struct hold *table = malloc(holds->length * sizeof *table);
    if (!table) return FAIL_NOMEM();
    memcpy(table, holds->table, holds->length * sizeof *table);
    *copy = (struct holds){table, holds->length, holds->length, holds->count, holds->first_free};
    for (struct hold *hold = table; hold < table + holds->length; hold++) {
        if (hold->kind == HOLD_LEASE) hold->object = NULL;
        retain(hold);
    }
    return TENSORD_OK;
}

void holds_freeze(const struct holds *holds) {
    for (uint32_t at = 0; at < holds->length; at++)
        if (holds->table[at].kind == HOLD_BLOCK) retain(&holds->table[at]);
}

void holds_end_leases(struct holds *holds) {
    for (uint32_t at = 0; at < holds->length; at++) {
        struct hold *hold = &holds->table[at];
        if (hold->kind != HOLD_LEASE) continue;
        let_go(hold);
        hold->object = NULL;
    }
}

void holds_free(struct holds *holds) {
    for (uint32_t at = 0; at < holds->length; at++) let_go(&holds->table[at]);
    free(holds->table);
    *holds = (struct holds){0};
}
