// The real daemon in this process, and a few clients that play a script on sockets to it.
//
// The daemon's loop turns only between the lines of a script, its clock is a counter, and its
// workers run only when the script says so. So an input always does the same, and can have anything
// happen while a large request is under way.
//
// A line is a frame to send, or one of the actions in stage.c. In either, $b0, $t0, $r0 and $l0 are
// the client's last hold on a block, tree, record or lease, and $b1 is the one before. $v is the
// revision of $r0, and $n the number of the last ticket.
#pragma once

#include "daemon/server.h"
#include "tests/fuzz/values.h"

extern struct server *stage;

void stage_open(void);
void stage_play(struct reader script);
// Ends the clients and deletes the names, and then checks that the daemon has nothing left.
void stage_clear(void);
// The replies so far that were failures.
extern int stage_failures;

// Calls `visit` for each script in scripts.txt, which is looked for from the repository's root.
void scripts_each(void (*visit)(const char *text, struct reader script));
