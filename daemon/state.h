// The state folder: a snapshot for each name, written now and then and at the end, read at the
// start.
#pragma once

#include <uv.h>

#include "tensor/error.h"

struct server;

struct state {
    const char *path; // set once the folder is locked and all of it has been loaded
    int folder;
    uv_timer_t timer;
    struct record **round; // the records that are yet to be saved in this round
    int64_t round_left;
};

// Fails rather than start without a file's data. state_close must follow anyway.
tensord_status state_open(struct server *server);
// Once no task runs and no client is connected: saves everything that is on the host.
tensord_status state_close(struct server *server);
