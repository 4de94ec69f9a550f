// Takes back the blocks that clients have shelved: soon, and at once where they could be missed.
#pragma once

#include <uv.h>

#include "daemon/list.h"

struct connection;
struct server;

struct shelves {
    struct link watched; // of connections
    uv_timer_t clearing;
};

void shelves_clear(struct server *server);
// The host pool's reclaimer, whose context is the server.
bool shelves_reclaim(void *context);
// Adds the rows that a client has gathered itself to the meters.
void shelf_count_rows(struct connection *connection);
