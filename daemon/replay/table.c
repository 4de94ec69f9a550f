#include "daemon/replay/table.h"

#include <inttypes.h>
#include <string.h>

#include "daemon/replay/priorities.h"

// What growing leaves free, or else a buffer that filled the store could not be sampled.
enum { HEADROOM_SHARE = 8, MOST_HEADROOM = 256 << 20 };
enum { PREFETCHED_CELLS = 32 };

// The private memory for each cell of a group.
static int64_t cell_bookkeeping(const struct table *table, int64_t group) {
    const struct packing *packing = &table->packing;
    int64_t bytes = sizeof *table->groups->refs + sizeof *table->groups->freed;
    if (group) return bytes;
    return bytes + (int64_t)sizeof *table->rows + priorities_cell_bytes(table) +
           packing->frame_count * (int64_t)sizeof *table->frames +
           packing->reward_count * (int64_t)sizeof *table->rewards;
}

static int64_t bookkeeping(const struct table *table) {
    int64_t bytes = (table->settings.capacity + table->bucket_mask + 1) * (int64_t)sizeof(cell_id);
    for (int group = 0; group < table->packing.group_count; group++) {
        const struct cells *cells = &table->groups[group];
        bytes +=
            cell_bookkeeping(table, group) * (cells->count ? cells->count : cells->first_count);
    }
    return bytes;
}

tensord_status table_charge(struct table *table, int64_t more) {
    return pool_charge(table->host, bookkeeping(table) + more, &table->charge);
}

static tensord_status fit_rows(struct table *table, int64_t count) {
    const struct packing *packing = &table->packing;
    int64_t before = table->groups[0].count;
    TRY(array_grow(&table->rows, before, count, sizeof *table->rows));
    TRY(array_grow(&table->frames, before, count, (size_t)packing->frame_count * sizeof(cell_id)));
    TRY(array_grow(&table->rewards, before, count, (size_t)packing->reward_count * sizeof(double)));
    return priorities_fit(table, count);
}

static tensord_status add_block(struct table *table, int64_t group, struct storage *given,
                                struct runner *runner) {
    struct cells *cells = &table->groups[group];
    if (!group) TRY(fit_rows(table, cells_grown(cells)));
    TRY(cells_grow(cells, given, table->pool, runner));
    table->squeezed = NULL;
    const struct storage *block = cells->blocks[cells->block_count - 1];
    if (!table->memory.base || (uintptr_t)block->data < (uintptr_t)table->memory.base)
        table->memory = (struct cell_memory){block->data, block->device};
    return TENSORD_OK;
}

tensord_status table_grow(struct table *table, int64_t group) {
    TRY(table_charge(table, table->groups[group].more_count * cell_bookkeeping(table, group)));
    tensord_status status = add_block(table, group, NULL, &transient_threads);
    table_charge(table, 0);
    return status;
}

// Asks for the cells too if they share the budget, so that a refusal comes before any work.
static tensord_status charge_first(struct table *table, bool with_cells) {
    double cell_bytes = 0;
    for (int group = 0; with_cells && group < table->packing.group_count; group++)
        cell_bytes += (double)table->groups[group].width * table->groups[group].first_count;
    if (cell_bytes > 0x1p62) return FAIL(TENSORD_E_FULL, "that is more than any store holds");
    tensord_status status = table_charge(table, (int64_t)cell_bytes);
    if (status != TENSORD_E_FULL) return status ? status : table_charge(table, 0);
    return FAIL(status, "%s; keeping track of the rows takes %s of that", error_message(),
                BYTES(bookkeeping(table)));
}

static tensord_status zeroed_cells(cell_id **array, int64_t count) {
    if (!(*array = calloc((size_t)count, sizeof **array))) return FAIL_NOMEM();
    array_occupy(*array, 0, count, sizeof **array);
    return TENSORD_OK;
}

tensord_status table_allocate(struct table *table, struct pool *pool, struct storage *const *blocks,
                              struct runner *runner) {
    const struct packing *packing = &table->packing;
    int64_t capacity = table->settings.capacity;
    table->pool = pool;
    while (table->bucket_mask < capacity - 1) table->bucket_mask = 2 * table->bucket_mask + 1;
    table->groups = calloc((size_t)packing->group_count, sizeof *table->groups);
    if (!table->groups) return FAIL_NOMEM();
    for (int group = 0; group < packing->group_count; group++) {
        cells_init(&table->groups[group], packing->widths[group],
                   capacity + (group ? 2 * packing->frame_count : 0));
        if (blocks) TRY(cells_fit_block(&table->groups[group], blocks[group]));
    }
    TRY(charge_first(table, !blocks && pool == table->host));
    TRY(zeroed_cells(&table->live, capacity));
    TRY(zeroed_cells(&table->buckets, table->bucket_mask + 1));
    TRY(priorities_open(table));
    for (int group = packing->group_count - 1; group >= 0; group--) // frames are the largest
        TRY(add_block(table, group, blocks ? blocks[group] : NULL, runner));
    table->rows[0] = (struct row){-1};
    memset(table->frames, 0, (size_t)packing->frame_count * sizeof(cell_id));
    memset(table->rewards, 0, (size_t)packing->reward_count * sizeof(double));
    return TENSORD_OK;
}

void table_free(struct table *table) {
    if (!table) return;
    LIST_EACH(&table->pins) {
        struct pin *pin = CONTAINER_OF(link, struct pin, link);
        storage_unref(pin->token);
        free(pin);
    }
    for (int group = 0; table->groups && group < table->packing.group_count; group++)
        cells_free(&table->groups[group]);
    priorities_free(table);
    packing_free(&table->packing);
    void *arrays[] = {table->groups,  table->rows, table->frames,
                      table->rewards, table->live, table->buckets};
    for (size_t at = 0; at < sizeof arrays / sizeof *arrays; at++) free(arrays[at]);
    storage_unref(table->charge);
    free(table);
}

int64_t table_bytes(const struct table *table) {
    int64_t bytes = 0;
    for (int group = 0; group < table->packing.group_count; group++)
        bytes += table->groups[group].count * table->groups[group].width;
    return bytes;
}

// A block at a time, for as long as the cells stay in it.
void table_addresses(const struct table *table, int64_t group, int64_t count, const cell_id *cells,
                     int64_t *addresses) {
    const struct cells *own = &table->groups[group];
    int64_t units = own->width / CELL_UNIT;
    for (int64_t at = 0; at < count;) {
        bool is_first = cells[at] < own->first_count;
        cell_id size = is_first ? own->first_count : own->more_count;
        cell_id start = is_first ? 0 : cells[at] - (cells[at] - own->first_count) % size;
        int64_t base = table_address(table, group, start);
        for (; at < count && cells[at] - start < size; at++)
            addresses[at] = base + (cells[at] - start) * units;
    }
}

bool table_may_grow(const struct table *table, int64_t group) {
    const struct cells *cells = &table->groups[group];
    int64_t headroom = least(pool_usage(table->pool).limit / HEADROOM_SHARE, MOST_HEADROOM);
    return pool_has_room(table->pool, cells->more_count * cells->width + headroom);
}

static cell_id next_to_go(const struct table *table) {
    return table->heap ? table->heap[0] : table->oldest;
}

// On the host, new rows can wait in their rings until such a copy has ended.
static bool copies_hold_the_room(const struct table *table) {
    if (table->saves) return true;
    if (table->memory.device) return false;
    const struct cells *rows = &table->groups[0];
    int64_t gone_but_pinned = rows->count - 1 - cells_spare(rows) - table->length - table->lent;
    return gone_but_pinned > 0 || rows->refs[next_to_go(table)] > 1;
}

// Asking the pool for room costs a look at every client, so one refusal does for a whole drain.
static bool try_to_grow(struct table *table, int64_t group) {
    struct cells *cells = &table->groups[group];
    if (cells->refused_in_drain == table->drains) return false;
    if (table_may_grow(table, group) && !table_grow(table, group)) return true;
    cells->refused_in_drain = table->drains;
    return false;
}

bool table_stays_below(struct table *table, int64_t length) {
    return table->squeezed && table->squeezed_length < length &&
           !try_to_grow(table, table->squeezed - table->groups);
}

tensord_status table_make_room(struct table *table, int64_t group, int64_t count) {
    struct cells *cells = &table->groups[group];
    if (cells_spare(cells) >= count) return TENSORD_OK;
    table_reap_pins(table);
    while (cells_spare(cells) < count && try_to_grow(table, group)) {}
    for (; cells_spare(cells) < count && table->length; table->evicted_early++) {
        if (copies_hold_the_room(table))
            return FAIL(TENSORD_E_FULL, "the row that is to go is being copied");
        table->squeezed = cells;
        table->squeezed_length = table->length;
        table_evict(table);
    }
    if (cells_spare(cells) >= count) return TENSORD_OK;
    return FAIL(TENSORD_E_FULL, "the store is too full for the buffer to take even one row");
}

tensord_status table_claim_frames(struct table *table, int64_t environments) {
    const struct packing *packing = &table->packing;
    for (int at = 0; at < packing->frame_count; at++)
        table->groups[table_frame_group(table, at)].claimed += environments;
    for (int group = 1; group < packing->group_count && environments > 0; group++) {
        struct cells *cells = &table->groups[group];
        int64_t lacking = cells->claimed + packing->frame_count + 1 - cells->count;
        if (lacking > INT64_MAX / cells->width ||
            !pool_has_room(table->pool, lacking * cells->width))
            return FAIL(TENSORD_E_FULL,
                        "the store has no room for the latest frames of %" PRId64
                        " more environments",
                        environments);
        while (cells->count <= cells->claimed + packing->frame_count) TRY(table_grow(table, group));
    }
    return TENSORD_OK;
}

cell_id table_take_row(struct table *table) {
    cell_id row = cells_take(&table->groups[0]);
    table->rows[row] = (struct row){-1};
    for (int at = 0; at < table->packing.frame_count; at++) table_frames(table, row)[at] = 0;
    return row;
}

void table_unref(struct table *table, int64_t group, cell_id cell) {
    if (!cells_unref(&table->groups[group], cell) || group) return;
    for (int at = 0; at < table->packing.frame_count; at++)
        cells_unref(&table->groups[table_frame_group(table, at)], table_frames(table, cell)[at]);
}

void table_swap_places(struct table *table, int64_t a, int64_t b) {
    cell_id moved = table->live[a];
    table->live[a] = table->live[b];
    table->live[b] = moved;
    table->rows[table->live[a]].place = (uint32_t)a;
    table->rows[moved].place = (uint32_t)b;
}

// Gives a row its id, and its links by age, within its episode and by id.
static void link_row(struct table *table, cell_id cell, cell_id previous) {
    struct row *row = &table->rows[cell];
    row->id = table->next_id++;
    row->older = table->newest;
    *(row->older ? &table->rows[row->older].newer : &table->oldest) = cell;
    table->newest = cell;
    row->previous = previous;
    if (previous) table->rows[previous].next = cell;
    cell_id *bucket = &table->buckets[row->id & table->bucket_mask];
    row->same_bucket = *bucket;
    *bucket = cell;
}

static void unlink_row(struct table *table, cell_id cell) {
    struct row *row = &table->rows[cell];
    *(row->older ? &table->rows[row->older].newer : &table->oldest) = row->newer;
    *(row->newer ? &table->rows[row->newer].older : &table->newest) = row->older;
    if (row->previous) table->rows[row->previous].next = 0;
    if (row->next) table->rows[row->next].previous = 0;
    bucket_remove(table->rows, &table->buckets[row->id & table->bucket_mask], cell);
    row->id = -1;
}

void table_insert(struct table *table, cell_id cell, cell_id previous, double priority) {
    link_row(table, cell, previous);
    table->live[table->length] = cell;
    table_swap_places(table, table->length++, table->unseen++);
    table->samples_left += table->settings.max_samples;
    priorities_insert(table, cell, priority);
}

void table_continue(struct table *table, cell_id cell, struct episode *episode, double priority) {
    table_insert(table, cell, episode_latest(*episode, table->rows), priority);
    *episode = (struct episode){cell, table->rows[cell].id};
}

bool table_is_plain(const struct table *table) {
    return !table->packing.frame_count && !table->settings.max_samples &&
           table->unseen == table->length && priorities_are_idle(table);
}

// It leaves `live` as the general way would, so that a seeded sample cannot tell them apart.
cell_id table_continue_plain(struct table *table, struct episode *episode, double priority) {
    cell_id cell = table->oldest;
    if (table->length < table->settings.capacity) {
        if (!cells_spare(&table->groups[0])) return 0;
        cell = cells_take(&table->groups[0]);
        table->unseen = ++table->length;
    } else {
        if (table->groups[0].refs[cell] > 1) return 0;
        unlink_row(table, cell);
        cell_id moved = table->live[table->length - 1];
        table->live[table->rows[cell].place] = moved;
        table->rows[moved].place = table->rows[cell].place;
    }
    table->live[table->length - 1] = cell;
    table->rows[cell] =
        (struct row){-1, priority < 0 ? 1 : priority, 1, .place = (uint32_t)(table->length - 1)};
    link_row(table, cell, episode_latest(*episode, table->rows));
    *episode = (struct episode){cell, table->next_id - 1};
    return cell;
}

void table_remove(struct table *table, cell_id cell) {
    struct row *row = &table->rows[cell];
    if (row->place < table->unseen) table_swap_places(table, row->place, --table->unseen);
    table_swap_places(table, row->place, --table->length);
    priorities_remove(table, cell);
    unlink_row(table, cell);
    table->samples_left -= table->settings.max_samples - row->samples;
    table_unref(table, 0, cell);
}

void table_evict(struct table *table) { table_remove(table, next_to_go(table)); }

cell_id table_find(const struct table *table, int64_t id) {
    cell_id cell = table->buckets[id & table->bucket_mask];
    while (cell && table->rows[cell].id != id) cell = table->rows[cell].same_bucket;
    return cell;
}

// In passes, so that many cache misses are under way at once.
void table_find_all(const struct table *table, int64_t count, const int64_t *ids, cell_id *rows) {
    for (int64_t at = 0; at < count; at++)
        __builtin_prefetch(&table->buckets[ids[at] & table->bucket_mask]);
    for (int64_t at = 0; at < count; at++)
        __builtin_prefetch(&table->rows[table->buckets[ids[at] & table->bucket_mask]]);
    for (int64_t at = 0; at < count; at++) rows[at] = table_find(table, ids[at]);
}

struct pin *pin_new(int64_t most) {
    struct pin *pin = malloc(sizeof *pin + (size_t)most * sizeof *pin->cells);
    if (pin) *pin = (struct pin){0};
    return pin;
}

void table_pin_rows(struct table *table, struct pin *pin, int64_t count, const int64_t *rows) {
    uint32_t *refs = table->groups[0].refs;
    struct pinned *next = pin->cells + pin->count;
    for (int64_t at = 0; at < count; at++) {
        if (!rows[at]) continue;
        refs[rows[at]]++;
        *next++ = (struct pinned){0, (cell_id)rows[at]};
    }
    pin->count = next - pin->cells;
}

// Most pinned cells are rows that are still live, which need only a count.
static void unref_pinned(struct table *table, const struct pinned *cells, int64_t count) {
    uint32_t *refs = table->groups[0].refs;
    for (int64_t at = 0; at < count; at++) {
        if (at + PREFETCHED_CELLS < count && !cells[at + PREFETCHED_CELLS].group)
            __builtin_prefetch(&refs[cells[at + PREFETCHED_CELLS].cell], 1);
        if (!cells[at].group && refs[cells[at].cell] > 1) refs[cells[at].cell]--;
        else table_unref(table, cells[at].group, cells[at].cell);
    }
}

void table_unpin(struct table *table, struct pin *pin, struct storage *token) {
    if (!pin) return;
    if (token) {
        pin->token = storage_ref(token);
        link_append(&table->pins, &pin->link);
        return;
    }
    unref_pinned(table, pin->cells, pin->count);
    table->saves -= pin->is_save;
    if (pin->is_loan) table->lent -= pin->count;
    free(pin);
}

void table_reap_pins(struct table *table) {
    LIST_EACH(&table->pins) {
        struct pin *pin = CONTAINER_OF(link, struct pin, link);
        if (pin->token->refs > 1) continue;
        link_remove(link);
        storage_unref(pin->token);
        table_unpin(table, pin, NULL);
    }
}
