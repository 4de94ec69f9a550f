// The listening socket, and the lock that makes its path one daemon's.
#pragma once

#include <sys/stat.h>
#include <uv.h>

#include "proto/endpoint.h"

struct listener {
    const char *path; // set once there is something to close
    int lock, socket; // no lock for an adopted socket
    struct stat file; // that it has bound, or zeros
    uv_poll_t poll;
    uv_timer_t retry;
};

// Fails with TENSORD_E_CONFLICT if another daemon has the path. listener_close must follow anyway.
tensord_status listener_open(struct listener *listener, uv_loop_t *loop, const char *path,
                             gid_t group);
// Serves a service manager's socket. Closing leaves it listening, and clients queue for a
// successor.
tensord_status listener_adopt(struct listener *listener, uv_loop_t *loop, const char *path,
                              int socket);
void listener_close(struct listener *listener);
