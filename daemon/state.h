// The state folder: a snapshot of each name, read at the start, written at times and at the end.
#pragma once

#include <dirent.h>
#include <uv.h>

#include "daemon/waiters.h"

struct listing {
    struct dirent **entries;
    int count;
};

struct state {
    const char *path; // set once the folder is locked and all of it has been loaded
    int folder;
    uv_timer_t timer;
    struct record **round; // the records that are yet to be saved in this round
    int64_t round_left;
    // Files whose names had gone when the round began. Their data may live on under another name,
    // so they go only once the whole round has succeeded.
    struct listing unnamed;
    uint64_t rounds_begun, rounds_ended, wanted_round;
    int64_t failed_saves, failed_before; // ever, and as of the round's start
    bool last_round_failed;
    struct waitlist waiting; // for a round to end
};

// Fails rather than start without a file's data. state_close must follow anyway.
tensord_status state_open(struct server *server);
// Has a round begin as soon as it can, and gives its number.
uint64_t state_hurry(struct server *server);
// Once no task runs and no client is connected: saves everything that is on the host.
tensord_status state_close(struct server *server);
