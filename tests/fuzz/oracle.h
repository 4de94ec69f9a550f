// What steps and assignments should do, worked out one element at a time with no planner.
//
// A TensorDict is reduced to a grid: for each position of its batch, a hash of the keys, shapes and
// bytes that are there. Then every step is a step on one plain array, however the tree is laid out.
#pragma once

#include "tensor/step.h"

struct grid {
    struct shape shape;
    uint64_t *cells; // NULL if the tree is too large to go through
};

struct grid grid_of(const struct node *tree);
#define AUTO_GRID CLEANUP(grid_free)
static inline void grid_free(struct grid *grid) { free(grid->cells); }

// For a step that has succeeded and converted no dtype.
void check_step(const struct step *step, const struct node_list *sources,
                const struct node_list *results);
// For `target[index] = source` with the same entries on both sides, given their grids from before.
void check_assignment(struct grid *target, const struct index *index, const struct grid *source,
                      const struct node *written);
