// Whether the program that answers at a socket is the one that the user meant.
#pragma once

#include "tensor/error.h"

// One of the same user's always is. Another user's is if no stranger can have planted the path.
tensord_status trust_daemon(int socket, const char *path);
