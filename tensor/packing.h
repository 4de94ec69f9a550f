// How a replay buffer lays rows out, and the plans that read them back.
//
// A row's leaves lie together in one cell, so that a sample takes few cache misses. A leaf made of
// frames is instead a list of cells, which other rows may share. Cells of one size form a group,
// and group 0 has the rows. An address counts CELL_UNITs from a base, so it can span blocks.
#pragma once

#include "tensor/plan.h"

enum { CELL_UNIT = 16, MAX_FRAMES = 1024 };

enum role {
    ROLE_NEXT = 1, // an n-step sample takes it from the last of its steps
    ROLE_DONE = 2, // ends the episode
    ROLE_TERMINATED = 4,
    ROLE_TRUNCATED = 8,
    ROLE_REWARD = 16, // an n-step sample sums it
};

// One leaf of a row.
struct field {
    struct node *model;
    unsigned roles;
    int group, depth; // its frames; both 0 if it lies in the row's cell

    int64_t bytes;
    int64_t offset; // in the row's cell, or among the row's frames
};

struct packing {
    struct node *model; // with no rows: its first dimension is 0
    int field_count;
    struct field *fields; // in the order of tree_visit

    int group_count, frame_count;
    int64_t *widths;            // of each group's cells
    int *frame_fields;          // for each frame of a row
    const struct field *reward; // NULL unless returns are summed
    int64_t reward_count;
    bool has_done, has_terminated;
};

// Lists the fields. Their roles, groups and depths are the caller's to set before packing_finish.
// packing_free must follow, even after a failure.
tensord_status packing_begin(struct packing *packing, struct node *model);
tensord_status packing_finish(struct packing *packing);
void packing_free(struct packing *packing);

static inline const struct field *frame_field(const struct packing *packing, int frame) {
    return &packing->fields[packing->frame_fields[frame]];
}
static inline int64_t frame_bytes(const struct field *field) { return field->bytes / field->depth; }

// Where a sample's rows are, as arrays over one piece of memory that starts with the addresses.
struct picked {
    int64_t count, address_count;
    int64_t *rows, *last_rows;
    int64_t *frames;             // a field's start at its offset times `count`, and go row by row
    double *returns, *discounts; // NULL unless they are summed
};

// The 8-byte words that it takes, and the arrays over them.
int64_t picked_words(const struct packing *packing, int64_t count, bool sums);
struct picked picked_over(const struct packing *packing, int64_t count, bool sums, void *words);

struct cell_memory {
    char *base;
    int device;
};

// Plans a batch whose leading sizes are `lead`. On the host, `picked` may be filled in afterwards.
tensord_status packing_gather(const struct packing *packing, struct cell_memory memory,
                              const struct picked *picked, const struct shape *lead,
                              struct plan *plan, struct node **batch);
// Plans writing each row of `values` to the field's place in the cell at that address.
tensord_status packing_scatter(const struct field *field, struct cell_memory memory,
                               const int64_t *addresses, struct node *values, struct plan *plan);
