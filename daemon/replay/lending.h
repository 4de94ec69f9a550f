// Cells on the host that writers fill themselves, and the rows that come back in them.
//
// Only cells beyond the buffer's capacity are lent, so a writer that keeps them costs nobody a row.
#pragma once

#include "daemon/replay/table.h"

// Takes up to `count` cells, or none if it can spare too few to be worth asking for.
int64_t lend_cells(struct table *table, int64_t count, cell_id *cells);
// For those that come back without a row.
void lent_drop(struct table *table, int64_t count, const cell_id *cells);

// Rows in lent cells, which continue a writer's episodes in turn.
struct run {
    int64_t count;
    const cell_id *cells;
    double priority;
    struct episode *episodes;
    int64_t environments, environment; // how many there are, and that of the first row
};

// Evicts as it must.
void lent_insert(struct table *table, struct run run);
