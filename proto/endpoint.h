// Where a daemon listens, and who is at the other end.
#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include "tensor/error.h"

enum { SOCKET_PATH_BYTES = sizeof((struct sockaddr_un){0}.sun_path) };

tensord_status endpoint_address(const char *path, struct sockaddr_un *address);

// The socket of the user's own daemon, or of the batch job's, in a folder that only the user has.
tensord_status endpoint_default(char path[SOCKET_PATH_BYTES]);
// A socket in a new private folder.
tensord_status endpoint_private(char path[SOCKET_PATH_BYTES]);
// Removes a private socket, its lock file and its folder.
void endpoint_remove_private(const char *path);

struct lock_path {
    char chars[SOCKET_PATH_BYTES + 8];
};
struct lock_path endpoint_lock_path(const char *path);

// `path` is for the error message.
tensord_status endpoint_peer(int socket, const char *path, struct ucred *peer);
