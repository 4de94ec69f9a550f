// The part of a lane where a client leaves blocks that it has done with, but may want again.
//
// Whichever end empties a slot first has the hold: the client to fill the block anew, or the daemon
// to release it. So neither waits for the other, and a stalled client keeps no memory.
#pragma once

#include "shm/ring.h"

enum { SHELF_SLOTS = 64 };

struct shelf {
    // Set by the client, which then sends `shelved`. Cleared by the daemon before it empties all.
    alignas(CACHE_LINE) atomic_uint is_watched;
    _Atomic uint64_t rows; // that the client has gathered itself, until the daemon counts them
    alignas(CACHE_LINE) _Atomic uint64_t holds[SHELF_SLOTS];
};
