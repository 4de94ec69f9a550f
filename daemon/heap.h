// Keeps the daemon's own memory, which has the names, key trees and queue items, within what the
// machine has. Whatever would stay there is refused a little before the fence of shm/spare.h, so
// that there is still room to read and to delete.
#pragma once

#include <uv.h>

#include "daemon/meters.h"

struct server;

struct heap {
    uv_check_t waking;
    uv_timer_t resting; // since the last request
    bool is_large;
    int64_t next_look; // the heap cannot have run short before this time
    enum shortage { PLENTY, SHORT, SHORT_AND_GROWING } shortage;
    int64_t taken_when_short;
};

void heap_watch(struct server *server);
tensord_status heap_admit(struct server *server, struct timing call);
// Gives unused memory back to the system, and words the refusal that a client is to get.
tensord_status heap_refuse(struct server *server);
