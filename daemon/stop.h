// Stopping at a client's request. The answer comes last of all, so that it covers the last save.
#pragma once

#include "tensor/error.h"

struct stop {
    uint64_t id; // of the call; once it is not 0, no other is served
    int socket;  // outlives the connection
};

// Does nothing unless a client has asked. It sees end of file only when this process ends.
void stop_answer(const struct stop *stop, tensord_status status);
