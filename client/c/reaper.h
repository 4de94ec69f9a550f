// Gives back blocks that GPU work may still touch.
//
// An array's deleter says nothing of the streams that read it. So a thread waits for all that the
// process has queued, and only then releases. It also unmaps device segments that have gone idle,
// since a mapping keeps their memory, and it ends when it has had nothing to do for a second.
#pragma once

#include "client/c/blocks.h"

// These three need the store's lock.
void reaper_add(tensord_store *store, struct held_block *block);
// Lets go of it after reaper_add. If no thread could be had, it does that thread's work first.
void reaper_unlock(tensord_store *store);
// In the child of a fork, which cannot have queued anything.
void reaper_forget(tensord_store *store);

// Waits until little is left to give back, or with `wholly` nothing.
void reaper_catch_up(tensord_store *store, bool wholly);
