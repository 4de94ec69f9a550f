// Which rows each rank takes at each step. Both follow from the position alone, so a rank needs
// neither memory for an order nor word from the others, and can start anywhere.
#pragma once

#include "tensor/error.h"

// Rows `first` to `first + count` of the permutation of `length` rows that `key` picks.
void shuffled_rows(uint64_t key, int64_t length, int64_t first, int64_t count, int64_t *rows);

struct sharing {
    int64_t batch_size, world_size;
    bool drops_last;
};

// Fails if `left` rows cannot give every rank the same number of batches, none of them empty.
tensord_status sharing_check(const struct sharing *sharing, int64_t left);
int64_t sharing_steps(const struct sharing *sharing, int64_t left);
// The rows that all ranks together take in the next step.
int64_t sharing_next(const struct sharing *sharing, int64_t left);
// Where a rank's part of a step's rows starts. The next rank's start is its end.
int64_t sharing_start(const struct sharing *sharing, int64_t rows, int64_t rank);
