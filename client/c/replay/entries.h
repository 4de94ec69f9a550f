// Turns the rows of one call into ring entries. A frame that the daemon has already is only named.
#pragma once

#include "client/c/replay/buffer.h"

// A leaf's rows, contiguous and on the host.
struct column {
    const char *data;
    tensord_dtype dtype;
    int64_t length, step; // of a row: in elements, and in bytes
};

struct packer {
    const struct packing *packing;
    struct ring_geometry geometry;
    bool on_gpu;
    struct column *columns; // by field; on a GPU only those that the daemon or a comparison needs

    int64_t *frame_offsets; // in an environment's copy of its latest frames; the last is its size
    char *latest_frames;
    bool *has_latest;
    frame_code *likely; // what each frame turned out to be the last time
    const char **frames;
};

// packer_free must follow, even after a failure.
tensord_status packer_init(struct packer *packer, const struct packing *packing, bool on_gpu,
                           int64_t environments);
void packer_free(struct packer *packer);

// Sets the columns, from leaves that have been checked. Copies of them go in the arena.
tensord_status packer_read(struct packer *packer, tensord_store *store, const tensord_array *leaves,
                           struct arena *arena);
// Fills in consecutive entries from the rows from `first` on. Their heads must have been set, with
// ENTRY_ROW in those that are wanted.
void packer_pack(struct packer *packer, int64_t first, int64_t count, char *entries);
