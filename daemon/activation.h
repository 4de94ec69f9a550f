// Socket activation: a listening socket that a service manager has passed on.
#pragma once

#include "proto/endpoint.h"

// Leaves `socket` and `path` alone if none was passed to this process.
tensord_status activation_take(int *socket, char path[SOCKET_PATH_BYTES]);

// The whole number in an environment variable, or -1.
int64_t environment_number(const char *name);
