#pragma once

#include "client/c/call.h"

tensord_status call_send(struct call *call);
// Sends the call unless it has been, and waits for its reply. Sets `*call` to NULL if it gives up.
tensord_status call_exchange(struct call **call);
bool call_is_answered(struct call *call);
// Leaves the call to the connection if its reply is still to come, and says whether it has.
bool call_abandon(struct call *call);

// These need the store's lock. A notice never waits.
void notice_send(tensord_store *store, enum op op, size_t count, const uint64_t *arguments);
void release_send(tensord_store *store, uint64_t id);
// Makes sure that the holds so far and `more` can be released without allocating. Each call makes
// room for a few.
enum { SPARE_RELEASES = 16 };
bool releases_reserve(tensord_store *store, size_t more);
tensord_status lane_ensure(tensord_store *store);
