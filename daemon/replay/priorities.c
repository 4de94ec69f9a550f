#include "daemon/replay/priorities.h"

#include <math.h>

// A weight is kept within these, so that neither a sum nor a reciprocal overflows. The smallest
// also gives rows with no priority at all an equal chance when there are no others.
#define SMALLEST_WEIGHT 1e-290
#define LARGEST_WEIGHT 1e290

enum { UPDATED_AT_ONCE = 256 };
// A number and its share of the levels above, rounded up.
enum { PYRAMID_CELL_BYTES = 10 };

static bool is_prioritized(const struct table *table) {
    return table->settings.sampler == TENSORD_SAMPLE_PRIORITIZED;
}

static bool has_priorities(const struct table *table) {
    return is_prioritized(table) || table->heap;
}

static int64_t lottery_cell_bytes(const struct table *table) {
    return (1 + is_prioritized(table)) * (int64_t)PYRAMID_CELL_BYTES;
}

int64_t priorities_cell_bytes(const struct table *table) {
    bool has_heap = table->settings.remover == TENSORD_REMOVE_LOWEST;
    int64_t bytes = has_heap ? sizeof *table->heap : 0;
    if (has_heap || is_prioritized(table)) bytes += PYRAMID_CELL_BYTES;
    for (int at = 0; at < LOTTERIES; at++)
        if (table->lotteries[at].length || (!at && is_prioritized(table)))
            bytes += lottery_cell_bytes(table);
    return bytes;
}

tensord_status priorities_open(struct table *table) {
    if (is_prioritized(table)) table->lotteries[0].length = 1;
    if (table->settings.remover != TENSORD_REMOVE_LOWEST) return TENSORD_OK;
    return array_grow(&table->heap, 0, table->settings.capacity, sizeof *table->heap);
}

static tensord_status grow(struct pyramid *pyramid, int64_t count, bool sums) {
    TRY(pyramid_grow(pyramid, count, sums));
    array_occupy(pyramid->levels[0], 0, pyramid->levels[pyramid->top] - pyramid->levels[0],
                 sizeof(double));
    return TENSORD_OK;
}

static tensord_status lottery_fit(const struct table *table, struct lottery *lottery,
                                  int64_t count) {
    TRY(grow(&lottery->weights, count, true));
    return is_prioritized(table) ? grow(&lottery->rarest, count, false) : TENSORD_OK;
}

static void lottery_clear(struct lottery *lottery) {
    pyramid_free(&lottery->weights);
    pyramid_free(&lottery->rarest);
    *lottery = (struct lottery){0};
}

tensord_status priorities_fit(struct table *table, int64_t count) {
    if (has_priorities(table)) TRY(grow(&table->priorities, count, false));
    for (int at = 0; at < LOTTERIES; at++)
        if (table->lotteries[at].length) TRY(lottery_fit(table, &table->lotteries[at], count));
    return TENSORD_OK;
}

void priorities_free(struct table *table) {
    pyramid_free(&table->priorities);
    free(table->heap);
    for (int at = 0; at < LOTTERIES; at++) lottery_clear(&table->lotteries[at]);
}

// Among equals the oldest goes first, or a full buffer would keep replacing its newest row.
static bool goes_before(const struct row *a, const struct row *b) {
    return a->priority != b->priority ? a->priority < b->priority : a->id < b->id;
}

static void heap_set(struct table *table, int64_t place, cell_id cell) {
    table->heap[place] = cell;
    table->rows[cell].heap_place = (uint32_t)place;
}

// Puts `cell` where it belongs, starting from a hole at `place`.
static void heap_settle(struct table *table, int64_t place, cell_id cell) {
    const struct row *rows = table->rows;
    const cell_id *heap = table->heap;
    for (; place && goes_before(&rows[cell], &rows[heap[(place - 1) / 2]]); place = (place - 1) / 2)
        heap_set(table, place, heap[(place - 1) / 2]);
    for (int64_t child; (child = 2 * place + 1) < table->length; place = child) {
        child +=
            child + 1 < table->length && goes_before(&rows[heap[child + 1]], &rows[heap[child]]);
        if (!goes_before(&rows[heap[child]], &rows[cell])) break;
        heap_set(table, place, heap[child]);
    }
    heap_set(table, place, cell);
}

// New rows mostly have the priority of the one before.
static void weigh(struct table *table, struct row *row, double priority) {
    if (priority != table->last_priority || table->last_weight == 0) {
        double weight =
            is_prioritized(table) ? pow(priority + table->settings.eps, table->settings.alpha) : 1;
        table->last_priority = priority;
        table->last_weight = weight < SMALLEST_WEIGHT  ? SMALLEST_WEIGHT
                             : weight > LARGEST_WEIGHT ? LARGEST_WEIGHT
                                                       : weight;
    }
    row->priority = priority;
    row->weight = table->last_weight;
}

static double reciprocal(double weight) { return weight > SMALLEST_WEIGHT ? 1 / weight : 0; }

static void lottery_set(struct table *table, int number, cell_id cell, bool starts) {
    struct lottery *lottery = &table->lotteries[number];
    struct row *row = &table->rows[cell];
    row->starts = (uint8_t)((row->starts & ~(1 << number)) | starts << number);
    pyramid_set(&lottery->weights, cell, starts ? row->weight : 0);
    if (is_prioritized(table))
        pyramid_set(&lottery->rarest, cell, starts ? reciprocal(row->weight) : 0);
}

bool priorities_are_idle(const struct table *table) {
    for (int at = 0; at < LOTTERIES; at++)
        if (table->lotteries[at].length) return false;
    return !has_priorities(table);
}

void priorities_insert(struct table *table, cell_id cell, double priority) {
    if (priority < 0)
        priority = has_priorities(table) && table->length > 1 ? pyramid_top(&table->priorities) : 1;
    weigh(table, &table->rows[cell], priority);
    if (has_priorities(table)) pyramid_set(&table->priorities, cell, priority);
    if (table->heap) heap_settle(table, table->length - 1, cell);
    for (int number = 0; number < LOTTERIES; number++) {
        int64_t length = table->lotteries[number].length;
        cell_id start = length ? cell : 0; // of the window that this row completes
        while (start && --length) start = table->rows[start].previous;
        if (start) lottery_set(table, number, start, true);
    }
}

void priorities_remove(struct table *table, cell_id cell) {
    if (has_priorities(table)) pyramid_set(&table->priorities, cell, 0);
    if (table->heap && table->heap[table->length] != cell)
        heap_settle(table, table->rows[cell].heap_place, table->heap[table->length]);
    for (int number = 0; number < LOTTERIES; number++) {
        int64_t length = table->lotteries[number].length;
        for (cell_id start = cell; start && length--; start = table->rows[start].previous)
            if (table->rows[start].starts & 1 << number) lottery_set(table, number, start, false);
    }
}

static void reweigh_lottery(struct table *table, int number, int count, const cell_id *cells) {
    struct lottery *lottery = &table->lotteries[number];
    for (int at = 0; at < count; at++) {
        const struct row *row = &table->rows[cells[at]];
        if (!(row->starts & 1 << number)) continue;
        lottery->weights.levels[0][cells[at]] = row->weight;
        pyramid_set(&lottery->rarest, cells[at], reciprocal(row->weight));
    }
    pyramid_refold(&lottery->weights, count, cells);
}

static void update_some(struct table *table, int count, const cell_id *cells,
                        const double *priorities) {
    for (int at = 0; at < count && is_prioritized(table); at++) {
        __builtin_prefetch(&table->priorities.levels[0][cells[at]], 1);
        __builtin_prefetch(&table->lotteries[0].weights.levels[0][cells[at]], 1);
        __builtin_prefetch(&table->lotteries[0].rarest.levels[0][cells[at]], 1);
    }
    for (int at = 0; at < count; at++) {
        if (!cells[at]) continue;
        struct row *row = &table->rows[cells[at]];
        weigh(table, row, priorities[at]);
        if (has_priorities(table)) pyramid_set(&table->priorities, cells[at], row->priority);
        if (table->heap) heap_settle(table, row->heap_place, cells[at]);
    }
    for (int number = 0; number < LOTTERIES && is_prioritized(table); number++)
        if (table->lotteries[number].length) reweigh_lottery(table, number, count, cells);
}

void priorities_update(struct table *table, int64_t count, const cell_id *rows,
                       const double *priorities) {
    for (int64_t at = 0; at < count; at += UPDATED_AT_ONCE)
        update_some(table, count - at < UPDATED_AT_ONCE ? (int)(count - at) : UPDATED_AT_ONCE,
                    rows + at, priorities + at);
}

// Walks each run of rows back from its end, counting how many follow.
void lottery_fill(struct table *table, int number) {
    struct lottery *lottery = &table->lotteries[number];
    for (int64_t at = 0; at < table->length; at++) {
        if (table->rows[table->live[at]].next) continue;
        int64_t run = 1;
        for (cell_id cell = table->live[at]; cell; cell = table->rows[cell].previous, run++) {
            struct row *row = &table->rows[cell];
            row->starts &= (uint8_t)~(1 << number);
            if (run < lottery->length) continue;
            row->starts |= (uint8_t)(1 << number);
            lottery->weights.levels[0][cell] = row->weight;
            if (is_prioritized(table)) lottery->rarest.levels[0][cell] = reciprocal(row->weight);
        }
    }
    pyramid_rebuild(&lottery->weights);
    pyramid_rebuild(&lottery->rarest);
}

static tensord_status lottery_open(struct table *table, struct lottery *lottery, int64_t length) {
    int64_t count = table->groups[0].count;
    tensord_status status = table_charge(table, count * lottery_cell_bytes(table));
    if (!status) status = lottery_fit(table, lottery, count);
    if (status) lottery_clear(lottery);
    else lottery->length = length;
    table_charge(table, 0);
    return status;
}

tensord_status lottery_for(struct table *table, int64_t length, struct lottery **lottery) {
    struct lottery *all = table->lotteries;
    int number = 0;
    int stalest = 1; // the first is kept for single rows
    for (; number < LOTTERIES && all[number].length != length; number++)
        if (number && all[number].last_used < all[stalest].last_used) stalest = number;
    if (number == LOTTERIES) {
        number = stalest;
        lottery_clear(&all[number]);
        TRY(lottery_open(table, &all[number], length));
        lottery_fill(table, number);
    }
    all[number].last_used = ++table->draws;
    *lottery = &all[number];
    return TENSORD_OK;
}

double lottery_rarity(const struct lottery *lottery, cell_id row) {
    double own = lottery->rarest.levels[0][row];
    return own > 0 ? own / pyramid_top(&lottery->rarest) : 1;
}
