// What follows from the rows' priorities and episodes: the lotteries, the largest and the lowest.
#pragma once

#include "daemon/replay/table.h"

// The private memory that all this takes for each cell.
int64_t priorities_cell_bytes(const struct table *table);
tensord_status priorities_open(struct table *table);
// Makes room for this many cells.
tensord_status priorities_fit(struct table *table, int64_t count);
void priorities_free(struct table *table);

// Whether there is nothing to keep up, so that the default priority and every weight are 1.
bool priorities_are_idle(const struct table *table);
// To follow a change of the table's length. A row that is removed must still have its links.
void priorities_insert(struct table *table, cell_id row, double priority);
void priorities_remove(struct table *table, cell_id row);
// Rows that are 0 are passed over. Of two priorities for one row, the later wins.
void priorities_update(struct table *table, int64_t count, const cell_id *rows,
                       const double *priorities);

// The first use of a length takes a pass over the rows. From then on it is kept up to date.
tensord_status lottery_for(struct table *table, int64_t length, struct lottery **lottery);
// Enters every row in a lottery that has none yet.
void lottery_fill(struct table *table, int number);
// The smallest chance in the lottery over this row's.
double lottery_rarity(const struct lottery *lottery, cell_id row);
