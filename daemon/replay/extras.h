// What a reply has beside a batch: a dict of leaves, which the daemon fills and never reads back.
#pragma once

#include "daemon/replay/table.h"

// Adds a leaf that the plan is to allocate on the host, and gives it borrowed.
tensord_status extras_plan(struct node **extras, const char *name, tensord_dtype dtype,
                           const struct shape *shape, struct plan *plan, struct node **leaf);

// For a client that launches copies on a GPU. "blocks" has a leaf over each of the table's, and
// "starts" is planned for their addresses, which extras_write_starts fills in.
tensord_status extras_plan_blocks(struct node **extras, const struct table *table,
                                  struct plan *plan);
void extras_write_starts(struct node *extras, const struct table *table);
// Adds "token", a new block on the table's GPU. Its release, like that of any there, waits for the
// client's work and outlasts its connection, so a pin can last as long as it does.
tensord_status extras_add_token(struct node **extras, const struct table *table);
