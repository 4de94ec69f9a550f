#include "client/c/shelf.h"

#include "client/c/wait.h"
#include "shm/pool.h"

enum { SHELF_BYTES = 32 << 20, NOTICE_BYTES = 64 };

// Returns whether the hold is still this process's.
static bool take_back(tensord_store *store, int at, struct held_block **block) {
    struct shelved *shelved = &store->shelved;
    struct held_block *taken = *block = shelved->blocks[at];
    memmove(shelved->blocks + at, shelved->blocks + at + 1,
            (size_t)(--shelved->count - at) * sizeof(struct held_block *));
    shelved->bytes -= taken->storage.size;
    shelved->slots &= ~(UINT64_C(1) << taken->slot);
    if (atomic_exchange(&store->channel.shelf->holds[taken->slot], 0)) return true;
    store->hold_count--;
    block_forget(taken);
    return false;
}

static void release(tensord_store *store, int at) {
    struct held_block *block = NULL;
    if (take_back(store, at, &block)) block_release(block);
}

// The daemon may still be on its way through the slots, and must find the rest where they are.
static void forget_those_taken(tensord_store *store) {
    for (int at = store->shelved.count - 1; at >= 0; at--)
        if (!store->channel.shelf->holds[store->shelved.blocks[at]->slot]) release(store, at);
}

// If a request that is under way may still use the block, a release must queue behind it.
static bool may_shelve(const struct held_block *block) {
    tensord_store *store = block->store;
    return block->is_reusable && !block->is_published && block->epoch == store->epoch &&
           block->storage.size <= SHELF_BYTES && store->channel.shelf &&
           !(store->calls && block->was_named) && !store->closed && !store->failure &&
           buffer_reserve(&store->channel.out, NOTICE_BYTES);
}

bool shelf_put(struct held_block *block) {
    if (!may_shelve(block)) return false;
    tensord_store *store = block->store;
    struct shelved *shelved = &store->shelved;
    struct shelf *shelf = store->channel.shelf;
    if (!shelf->is_watched) forget_those_taken(store);
    while (shelved->count == SHELF_SLOTS || shelved->bytes + block->storage.size > SHELF_BYTES)
        release(store, 0);
    block->slot = __builtin_ctzll(~shelved->slots);
    shelved->slots |= UINT64_C(1) << block->slot;
    shelved->bytes += block->storage.size;
    shelved->blocks[shelved->count++] = block;
    shelf->holds[block->slot] = block->hold_id;
    if (shelf->is_watched) return true;
    shelf->is_watched = true;
    notice_send(store, OP_SHELVED, 0, NULL);
    return true;
}

// By address, so that in a loop each leaf gets the block that it had before, in whichever order
// they were dropped. Its parts are then in the caches of the CPUs that will write them.
static int find_lowest(const struct shelved *shelved, int64_t size) {
    int lowest = -1;
    for (int at = 0; at < shelved->count; at++) {
        const struct storage *block = &shelved->blocks[at]->storage;
        if (block->size == size &&
            (lowest < 0 ||
             (uintptr_t)block->data < (uintptr_t)shelved->blocks[lowest]->storage.data))
            lowest = at;
    }
    return lowest;
}

// None that is larger than the pool would give, since the result may be kept for good.
struct held_block *shelf_take(tensord_store *store, int64_t size) {
    struct held_block *block = NULL;
    for (int at; (at = find_lowest(&store->shelved, pool_block_size(size))) >= 0;)
        if (take_back(store, at, &block)) return block;
    return NULL;
}

void shelf_release_near(tensord_store *store, int64_t size) {
    for (int at = store->shelved.count - 1; at >= 0; at--) {
        int64_t own = store->shelved.blocks[at]->storage.size;
        if (own / 2 < size && size / 2 < own) release(store, at);
    }
}

void shelf_clear(tensord_store *store) {
    while (store->shelved.count) release(store, store->shelved.count - 1);
}
