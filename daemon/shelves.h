// Takes back the blocks that clients have shelved: soon, and at once where they could be missed.
#pragma once

#include <pthread.h>
#include <uv.h>

#include "daemon/list.h"

struct connection;
struct server;

// A worker that is short of memory asks the loop thread to clear them. They then stay clear while
// there are tasks, or clients could fill them again before it has tried once more.
enum shelving { SHELVING_ALLOWED, SHELVING_TO_STOP, SHELVING_STOPPED };

struct shelves {
    struct link watched; // of connections
    uv_timer_t clearing;
    pthread_t loop_thread;
    _Atomic enum shelving shelving;
};

void shelves_clear(struct server *server);
// The host pool's reclaimer, for any thread. Its context is the server.
void shelves_reclaim(void *context);
// For the loop thread: when a worker has asked, and before waiting for one that might.
void shelves_stop(struct server *server);
// Adds the rows that a client has gathered itself to the meters.
void shelf_count_rows(struct connection *connection);
