// What the two ends of a replay buffer share: its settings, and the rings that rows arrive on.
#pragma once

#include <inttypes.h>

#include "proto/codec.h"
#include "shm/ring.h"
#include "tensor/packing.h"

enum { MAX_ENVIRONMENTS = 1 << 20, MAX_LENT_AT_ONCE = 1 << 15 };

void write_settings(struct writer *writer, const tensord_replay_settings *settings);
tensord_status read_settings(struct reader *reader, tensord_replay_settings *settings);
void write_limits(struct writer *writer, const tensord_replay_limits *limits);
tensord_status read_limits(struct reader *reader, tensord_replay_limits *limits);
void write_rules(struct writer *writer, const tensord_key_rule *rules, size_t count);
// Two values: the model, and `[roles, group, depth]` for each of its leaves.
void write_packing(struct writer *writer, const struct packing *packing, struct block_names *names);
tensord_status read_packing(struct reader *reader, struct block_names *names,
                            struct packing *packing);

// The tree of arrays that a reply has beside its rows. Each that a client knows is checked, so that
// its elements can be read in sequence.
tensord_status read_extras(struct reader *reader, struct block_names *names, struct node **extras);
// Fails unless they have this one, with `count` elements or, for -1, with any number.
tensord_status extras_expect(const struct node *extras, const char *name, int64_t count);

static inline tensord_status priority_check(double priority) {
    if (priority >= 0 && priority <= 1e300) return TENSORD_OK;
    return FAIL(TENSORD_E_VALUE,
                "a priority must be finite and not negative, and at most 1e300; not %g", priority);
}

// -1 is the id of padding.
static inline tensord_status id_check(int64_t id, int64_t added) {
    if (id >= -1 && id < added) return TENSORD_OK;
    return FAIL(TENSORD_E_INDEX, "no row has ever had the id %" PRId64, id);
}

// One writer's entries, in a block. Raising `written` commits them.
struct step_ring {
    struct ring_positions positions;             // counted in entries
    alignas(CACHE_LINE) atomic_uint wants_nudge; // a sampler waits; cleared by whoever nudges
    atomic_uint is_limited;                      // ask for `admit` before adding
    atomic_uint is_closed; // what is committed from now on may not be taken in
    alignas(CACHE_LINE) char entries[];
};

enum entry_flag {
    ENTRY_ROW = 1,
    ENTRY_ENDS = 2,     // the environment's episode is over
    ENTRY_TERMINAL = 4, // and no reward would have followed
    ENTRY_SKIPS = 8,    // masked out; a cell that was reserved for it is used up
    ENTRY_PLACED = 16,  // on the host: its rows lie in reserved cells, as they always do on a GPU
};

// The rewards follow as doubles, then a frame_code for each frame, the row, and the new frames.
struct entry {
    int64_t time;    // on the monotonic clock, by which the daemon merges the rings
    double priority; // negative for the default
    uint32_t environment;
    uint16_t flags;
    // A placed entry without rewards may be a run: this many rows follow its first, each from the
    // next environment. Only the last can end an episode.
    uint16_t more;
};

// FRAME_NEW, or one more than a position among the frames of the environment's row before, followed
// by those of this row.
typedef uint16_t frame_code;
enum { FRAME_NEW = 0 };

struct ring_geometry {
    int64_t codes, row, frames; // offsets in an entry
    int64_t entry_bytes, capacity, block_bytes;
};

// On a GPU the writer uploads the row itself, so entries have no room for it.
struct ring_geometry ring_geometry_of(const struct packing *packing, bool on_gpu);
