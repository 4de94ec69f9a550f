// Who holds how much.
#pragma once

#include "daemon/tickets.h"

// Marks every block that is named or that a client holds, and returns the mark.
uint64_t stats_mark_held(struct server *server);
bool stats_all_marked(const struct ticket *ticket, uint64_t mark);

// All but the name itself. It takes in the rows that a buffer's writers have committed.
void stats_describe(struct server *server, struct record *record, tensord_name_stats *stats);

// Adds the largest holders to the last error's message.
void stats_name_holders(struct server *server);
