// The task that copies rows out of a buffer, for a sample or for reading them back.
#pragma once

#include "daemon/replay/buffer.h"
#include "daemon/replay/draw.h"
#include "daemon/tasks.h"

// The task's work.
struct copying {
    struct plan plan;
    struct drawing drawing;
    struct shape lead;
    struct node *batch, *extras; // on a GPU the client makes the batch, from the extras
    struct storage *token;
    int64_t *scratch; // a number for each window
    int64_t *words;   // under `drawing.picked`
    bool sums, may_go_ahead;
};

// Or NULL.
struct task *copying_task(struct replay *replay, struct drawing drawing);
// All that can fail. Extras of the caller's own must have been planned.
tensord_status copying_prepare(struct server *server, struct copying *copying);
// Makes sure that the reply can be sent, before a draw that uses rows up.
tensord_status copying_rehearse(struct request *request, struct task *task);
// After the draw: on a GPU, tells the client where the rows are.
void copying_hand_over(const struct copying *copying);
