// Which rows each rank takes at each step. Both follow from the position alone, so a rank needs
// neither memory for an order nor word from the others, and can start anywhere.
#pragma once

#include "tensor/error.h"

// Rows `first` to `first + count` of the permutation of `length` rows that `key` picks.
void shuffled_rows(uint64_t key, int64_t length, int64_t first, int64_t count, int64_t *rows);
// The same for any positions below `length`, each of which is replaced by its row; and the reverse.
void shuffle_positions(uint64_t key, int64_t length, int64_t count, int64_t *rows);
void unshuffle_rows(uint64_t key, int64_t length, int64_t count, int64_t *rows);

struct sharing {
    int64_t batch_size, world_size;
    bool drops_last;
    int64_t pace; // the steps of an epoch, where other shards decide that; else 0
};

// Fails if `left` rows cannot give every rank the same number of batches, none of them empty.
tensord_status sharing_check(const struct sharing *sharing, int64_t left);
int64_t sharing_steps(const struct sharing *sharing, int64_t left);
// Fails if `length` rows cannot keep the pace, in batches that are neither empty nor too large.
tensord_status sharing_check_pace(const struct sharing *sharing, int64_t length);
// The rows that all ranks together have taken after that many steps at the pace.
int64_t sharing_paced(const struct sharing *sharing, int64_t length, int64_t steps);
// The rows that they take in the next step, having taken `rows` in `steps`.
int64_t sharing_next(const struct sharing *sharing, int64_t length, int64_t rows, int64_t steps);
// Where a rank's part of a step's rows starts. The next rank's start is its end.
int64_t sharing_start(const struct sharing *sharing, int64_t rows, int64_t rank);
