// The daemon's end of a writer's ring.
//
// An entry that is committed outlives its writer. Rings are drained before anything looks at the
// buffer, so that adding needs neither a reply nor, mostly, a wake-up.
#pragma once

#include "daemon/replay/buffer.h"

// The cells of one group that the client writes to, in the order of their use.
struct reserved {
    cell_id *cells;
    int64_t first, end;
};

struct row_writer {
    struct lease lease;
    struct link link;
    struct replay *replay;
    struct storage *block;
    struct step_ring *ring;
    struct ring_geometry geometry;
    uint64_t read, written; // `written` as last seen
    int64_t slot;           // of the entry at `read`
    int64_t next_time;      // of that entry, as of the latest drain
    struct row_writer *later[2];
    bool is_closed, is_broken;
    int64_t environment_count;
    struct episode *episodes;
    cell_id *frames;           // of each environment's latest row, with a reference each
    struct reserved *reserved; // by group
};

void writer_free(struct row_writer *writer);
