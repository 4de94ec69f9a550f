#include "daemon/replay/lending.h"

// What all writers together may have of a buffer's cells, and the least that pays for a round trip.
enum { LENT_SHARE = 8, MOST_LENT_BYTES = 64 << 20, LEAST_LENT_BYTES = 128 << 10 };
// What a writer gets at a time, so that many can have some. One that is alone may have half, if
// that is more.
enum { PORTION_BYTES = 4 << 20 };
enum { INSERTED_AT_ONCE = 256, PREFETCHED_ROWS = 16 };

// Those that neither a full buffer nor a copy needs. Cell 0 pads, and one more is always spare.
static int64_t lendable(const struct table *table) {
    const struct cells *cells = &table->groups[0];
    return least(cells_spare(cells), cells->count - 2 - table->settings.capacity - table->lent);
}

int64_t lend_cells(struct table *table, int64_t count, cell_id *cells) {
    struct cells *own = &table->groups[0];
    int64_t most = least(table->settings.capacity / LENT_SHARE + 1, MOST_LENT_BYTES / own->width);
    int64_t fewest = least(count, (LEAST_LENT_BYTES - 1) / own->width + 1);
    int64_t portion = (PORTION_BYTES - 1) / own->width + 1;
    count = least(count, !table->lent && most / 2 > portion ? most / 2 : portion);
    count = least(count, most - table->lent);
    // In a store that is nearly full, samples need the spare cells.
    if (count < fewest || table->packing.frame_count || !table_may_grow(table, 0)) return 0;
    while (lendable(table) < count && own->count < own->usual_count + most)
        if (!table_may_grow(table, 0) || table_grow(table, 0)) break;
    count = least(count, lendable(table));
    if (count < fewest) return 0;
    cells_take_many(own, count, cells);
    table->lent += count;
    return count;
}

void lent_drop(struct table *table, int64_t count, const cell_id *cells) {
    for (int64_t at = 0; at < count; at++) cells_unref(&table->groups[0], cells[at]);
    table->lent -= count;
}

// The short way, for a plain table. It works on copies of the table's fields, which then stay in
// registers, and leaves `live` as the general way would: each row takes the last place, and the one
// before it moves to a place that is free. So a seeded sample cannot tell the two apart.

// How many rows can take it at once.
static int64_t plain_count(const struct table *table) {
    if (!table->length || table->live[table->length - 1] != table->newest || !table_is_plain(table))
        return 0;
    int64_t room = table->settings.capacity - table->length;
    return least(INSERTED_AT_ONCE, room ? room : table->length - 1);
}

static void free_places(struct table *table, int64_t count, uint32_t *places) {
    if (table->length < table->settings.capacity) {
        for (int64_t at = 0; at < count; at++) places[at] = (uint32_t)(table->length - 1 + at);
        table->unseen = table->length += count;
        return;
    }
    struct cells cells = table->groups[0];
    struct row *rows = table->rows;
    cell_id *buckets = table->buckets;
    int64_t mask = table->bucket_mask;
    cell_id cell = table->oldest;
    for (int64_t at = 0; at < count; at++) {
        struct row row = rows[cell];
        __builtin_prefetch(&rows[least(cell + INSERTED_AT_ONCE, cells.count)], 1); // a good guess
        if (row.next) rows[row.next].previous = 0;
        bucket_remove(rows, &buckets[row.id & mask], cell);
        rows[cell].id = -1;
        places[at] = row.place;
        cells_unref(&cells, cell);
        cell = row.newer;
    }
    rows[cell].older = 0;
    table->oldest = cell;
    table->groups[0].freed_count = cells.freed_count;
}

static void insert_plain(struct table *table, int64_t count, struct run run) {
    uint32_t places[INSERTED_AT_ONCE];
    free_places(table, count, places);
    struct row *rows = table->rows;
    cell_id *buckets = table->buckets;
    cell_id *live = table->live;
    int64_t mask = table->bucket_mask;
    int64_t id = table->next_id;
    double priority = run.priority < 0 ? 1 : run.priority;
    cell_id older = table->newest;
    for (int64_t at = 0; at < count; at++, id++) {
        __builtin_prefetch(&rows[run.cells[least(at + PREFETCHED_ROWS, run.count - 1)]], 1);
        cell_id cell = run.cells[at];
        struct episode *episode = &run.episodes[run.environment];
        cell_id previous = at < run.environments ? episode_latest(*episode, rows)
                                                 : run.cells[at - run.environments];
        rows[cell] = (struct row){id, priority, 1, older, 0, previous, 0, buckets[id & mask]};
        buckets[id & mask] = cell;
        if (previous) rows[previous].next = cell;
        *episode = (struct episode){cell, id};
        rows[older].newer = cell;
        rows[older].place = places[at];
        live[places[at]] = older;
        older = cell;
        if (++run.environment == run.environments) run.environment = 0;
    }
    rows[older].place = (uint32_t)(table->length - 1);
    table->newest = live[table->length - 1] = older;
    table->next_id = id;
}

static void insert_one(struct table *table, struct run run) {
    if (table->length == table->settings.capacity) table_evict(table);
    table->rows[*run.cells] = (struct row){-1};
    table_continue(table, *run.cells, &run.episodes[run.environment], run.priority);
}

void lent_insert(struct table *table, struct run run) {
    table->lent -= run.count;
    while (run.count) {
        int64_t count = least(run.count, plain_count(table));
        if (count) insert_plain(table, count, run);
        else insert_one(table, run);
        count += !count;
        run.count -= count;
        run.cells += count;
        run.environment = (run.environment + count) % run.environments;
    }
}
