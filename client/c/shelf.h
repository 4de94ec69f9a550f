// Blocks that this process has filled and dropped, kept so that the next result needs no request.
// The daemon may take any of them back. All of these need the store's lock.
#pragma once

#include "client/c/blocks.h"

// Takes over a block that nothing refers to any more, unless it gives false.
bool shelf_put(struct held_block *block);
// A block of `size` bytes with stale contents and no reference, or NULL.
struct held_block *shelf_take(tensord_store *store, int64_t size);
// Releases those that are near `size`, so that the daemon can use memory that is in the cache.
void shelf_release_near(tensord_store *store, int64_t size);
void shelf_clear(tensord_store *store);
