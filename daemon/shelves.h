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
// Clears them if a request that runs on the loop thread could otherwise find the store full.
void shelves_make_way(struct server *server);
// Adds the rows that a client has gathered itself to the meters.
void shelf_count_rows(struct connection *connection);
