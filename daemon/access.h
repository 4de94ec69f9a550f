// Who gets in: the daemon's own user, and the members of one group if it has been given one.
#pragma once

#include <sys/types.h>

#include "tensor/error.h"

#define NO_GROUP ((gid_t) - 1)

// A group's name, or else its number.
tensord_status access_parse_group(const char *text, gid_t *group);

// Goes by the credentials that the other end had when it connected or made the socket pair.
tensord_status access_check(int socket, const char *path, gid_t group, pid_t *pid);
