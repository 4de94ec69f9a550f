// Takes back the blocks that clients have shelved: soon, and at once where they could be missed.
#pragma once

#include <pthread.h>
#include <uv.h>

#include "daemon/list.h"

struct connection;
struct server;

struct shelves {
    struct link watched; // of connections
    uv_timer_t clearing;
    pthread_t loop_thread;
    _Atomic uint64_t asked, answered; // how often workers have wanted them cleared, and had it
};

void shelves_clear(struct server *server);
// The host pool's reclaimer, for any thread. Its context is the server.
void shelves_reclaim(void *context);
// For the loop thread, when a worker has woken it.
void shelves_answer(struct server *server);
// Before the loop thread waits for the workers, so that none waits for it.
void shelves_stop(struct server *server);
// Adds the rows that a client has gathered itself to the meters.
void shelf_count_rows(struct connection *connection);
