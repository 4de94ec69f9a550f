// Single-use references that carry a handle from one process to another.
#pragma once

#include "daemon/server.h"

struct ticket {
    uint64_t number; // first, so that a pointer to a number is a search key
    struct link link;
    uint64_t expiry;   // in the loop's milliseconds
    struct node *tree; // one of these two is set
    struct record *record;
};

void tickets_free(struct server *server);
