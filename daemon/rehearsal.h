// For a request whose reply may be large: it makes sure of the reply before it changes anything.
#pragma once

#include "daemon/request.h"

// Any reply has this much room, which is enough for a few numbers or a short message.
enum { REPLY_ROOM = 512 };

// Whether the reply, as written so far, will succeed. If not, returning TENSORD_OK fails it.
bool reply_is_sure(struct request *request);

// Writes a reply with `write` and takes it back, which leaves the memory that it needs.
tensord_status reply_rehearse(struct request *request,
                              void (*write)(struct request *request, const void *context),
                              const void *context);
