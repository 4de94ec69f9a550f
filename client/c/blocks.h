// The daemon's blocks as this process holds them.
#pragma once

#include "client/c/mappings.h"

// There is one for each block, however many replies have granted it.
struct held_block {
    struct storage storage;
    tensord_store *store;
    struct mapping *mapping;
    uint64_t hold_id, epoch;
    atomic_bool is_published; // other processes may reach it
    bool is_of_buffer;    // a replay buffer on a GPU has it too, so giving it back frees nothing
    atomic_int pinned_by; // the device through whose context it is pinned
    struct held_block *next_dropped;
    atomic_bool was_named; // in a request, since it was last filled
    int board_word;
    bool is_reusable; // it was reserved for a plan's output, so the daemon has no use of its own
                      // for it
    int slot;         // on the shelf
};

// NULL unless the storage is a block.
tensord_store *block_holder(struct storage *storage);
// NULL unless the storage is a block of this store.
struct held_block *block_in(const tensord_store *store, struct storage *storage);

// Maps the blocks that a reply has granted.
tensord_status blocks_adopt(struct call *call);
// A new reference to the block that holds these bytes, or NULL.
struct storage *block_at(tensord_store *store, const char *start, int64_t length);
// With the lock held: gives up the hold and frees the block. Its use of the store is the caller's.
void block_release(struct held_block *block);
// Likewise, for a hold that the daemon has ended itself.
void block_forget(struct held_block *block);
// Sets those of `blocks` for which there is one on the shelf, and returns how many are left NULL.
int blocks_reuse(tensord_store *store, int count, const int64_t *sizes, struct storage **blocks);
size_t blocks_count_pinned(tensord_store *store, struct node *tree);
// Writes a list of the holds on the tree's pinned blocks.
void blocks_write_pinned(struct call *call, struct node *tree);
// To be called before a tree is named or sent. Waits for GPU work if it has leaves there.
tensord_status blocks_publish(tensord_store *store, struct node *tree);
// With the lock held: whether no other process can reach any of the tree.
bool blocks_are_private(tensord_store *store, struct node *tree);
