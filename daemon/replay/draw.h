// Chooses the rows of a sample, and works out where their bytes are.
#pragma once

#include "daemon/replay/priorities.h"

struct drawing {
    struct table *table;
    struct lottery *lottery; // NULL if every row has the same chance, or none is involved
    uint64_t key, *drawn;    // of the random numbers
    int64_t count, length;   // of windows; a single row is one of length 1

    // What is filled in. All but the first two may be NULL.
    struct picked picked;
    int64_t *ids;
    double *rarities;
    struct pin *pin; // has room for the rows, and if returns are summed for twice as many
    // Of all that could be drawn, as it was before the draw. Without priorities, each weighs 1.
    double summed_weight, least_weight;
};

#define FAIL_EMPTY()                                                                               \
    FAIL(TENSORD_E_VALUE,                                                                          \
         "the buffer is empty; add rows first, or make it with min_size to have samples wait")

// Whether the table can give that many. The error says why not.
tensord_status draw_check(const struct drawing *drawing);
// Cannot fail after draw_check. `starts` is scratch for `count` numbers.
void draw(struct drawing *drawing, int64_t *starts);
// Fills in the sample for the windows from `first` on, given where they start, which it may change.
void draw_record(struct drawing *drawing, int64_t first, int64_t count, int64_t *starts);
