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
// For each row from `first` on: ENTRY_ROW, and the flags that say how it ends its episode.
void packer_flag_rows(const struct packer *packer, int64_t first, int64_t count, uint8_t *flags);
// Puts the row's rewards after the entry's head, if they are summed.
void packer_note_rewards(const struct packer *packer, int64_t row, struct entry *entry);
// Fills in consecutive entries from the rows from `first` on. Their heads must have been set.
void packer_pack(struct packer *packer, int64_t first, int64_t count, char *entries);

// placing.c

// Lays rows out as in their cells, `step` bytes apart.
void packer_lay_out(const struct packer *packer, int64_t first, int64_t count, char *to,
                    int64_t step);
// Writes rows to the cells at these addresses, on the host, past the cache.
void packer_place(const struct packer *packer, int64_t first, int64_t count,
                  struct cell_memory memory, const int64_t *addresses);
