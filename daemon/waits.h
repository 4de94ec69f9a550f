// Reports who waits for what: the waiters, and the tasks that another is in the way of.
#pragma once

#include "daemon/server.h"

int64_t waits_count(struct server *server);
// Writes one list, of as many as surely fit in a reply.
void waits_write(struct server *server, struct writer *writer);
