// A replay buffer's rows: which are live, how old they are, and which follows which.
//
// A row is known by its cell. It has a reference while it is live and one for each pin, and keeps
// its frames for as long as it has any. Nothing here looks at a row's bytes, which may be on a GPU.
#pragma once

#include "daemon/list.h"
#include "daemon/replay/arrays.h"
#include "daemon/replay/cells.h"
#include "tensor/packing.h"
#include "tensor/pyramid.h"

struct row {
    int64_t id; // -1 unless it is live
    double priority, weight;
    cell_id older, newer;   // among all rows
    cell_id previous, next; // within its episode
    cell_id same_bucket;
    uint32_t place, heap_place; // in `live`, and in `heap`
    uint32_t samples;
    uint8_t starts; // a bit for each lottery that it is in
    bool is_terminal;
};

// How far one environment has come.
struct episode {
    cell_id last; // its latest row, if that still has this id and the episode goes on
    int64_t last_id;
};

// The row that its next one follows, or 0.
static inline cell_id episode_latest(struct episode episode, const struct row *rows) {
    return episode.last && rows[episode.last].id == episode.last_id ? episode.last : 0;
}

static inline void bucket_remove(struct row *rows, cell_id *bucket, cell_id cell) {
    while (*bucket != cell) bucket = &rows[*bucket].same_bucket;
    *bucket = rows[cell].same_bucket;
}

// Draws among the rows at which a window of one length starts.
struct lottery {
    int64_t length; // 0 if it is not in use
    uint64_t last_used;
    struct pyramid weights;
    struct pyramid rarest; // their reciprocals, if they differ
};
enum { LOTTERIES = 8 };

// Cells that must not be reused yet, because a copy reads or writes them.
struct pin {
    struct link link;
    struct storage *token; // it lasts until nobody else has this block
    bool is_save;          // it counts among the table's saves
    bool is_loan;          // its cells count among those that are lent
    int64_t count;
    struct pinned {
        uint32_t group;
        cell_id cell;
    } cells[];
};

struct table {
    tensord_replay_settings settings;
    struct packing packing;
    struct pool *pool, *host; // of the cells, and of the charge
    struct storage *charge;   // for all the private arrays
    struct cells *groups;
    struct cell_memory memory; // its base is below every cell
    struct link pins;          // those with a token

    // By cell.
    struct row *rows;
    cell_id *frames;
    double *rewards;

    int64_t length, next_id;
    cell_id *live;  // in no order, except that
    int64_t unseen; // this many at the start are yet to be drawn without replacement
    cell_id oldest, newest;
    cell_id *buckets; // by the low bits of an id
    int64_t bucket_mask;
    int64_t samples_left; // if there is a most for each row
    int64_t evicted_early;
    const struct cells *squeezed; // what rows went early for, since it last grew or was emptied
    int64_t squeezed_length;      // at which the latest went

    uint64_t drains; // of its writers' rings, one of which comes before anything makes room
    int saves;       // under way; each has pinned every row
    int64_t lent;    // cells on the host that writers may be filling

    struct pyramid priorities; // for the largest, if they matter
    cell_id *heap;             // for the lowest, if that is the one to go
    struct lottery lotteries[LOTTERIES];
    uint64_t draws;
    double last_priority, last_weight;
};

// On any thread, once the settings, the packing and `host` are there. table_free must follow
// anyway. `blocks` is NULL, or has the first block of each group with its cells as they were saved.
tensord_status table_allocate(struct table *table, struct pool *pool, struct storage *const *blocks,
                              struct runner *runner);
void table_free(struct table *table);
// Of its cells.
int64_t table_bytes(const struct table *table);
// Charges the budget for the bookkeeping as it is, and for `more` bytes that are about to be taken.
tensord_status table_charge(struct table *table, int64_t more);

static inline cell_id *table_frames(const struct table *table, cell_id row) {
    return table->frames + (int64_t)row * table->packing.frame_count;
}
static inline uint32_t table_frame_group(const struct table *table, int frame) {
    return (uint32_t)frame_field(&table->packing, frame)->group;
}
static inline int64_t table_address(const struct table *table, int64_t group, cell_id cell) {
    return (int64_t)(((uintptr_t)cells_data(&table->groups[group], cell) -
                      (uintptr_t)table->memory.base) /
                     CELL_UNIT);
}

void table_addresses(const struct table *table, int64_t group, int64_t count, const cell_id *cells,
                     int64_t *addresses);

// Whether the store can give a group another block of cells, and still has room for samples.
bool table_may_grow(const struct table *table, int64_t group);
tensord_status table_grow(struct table *table, int64_t group);
// Whether rows have gone early below that length, and it still cannot grow.
bool table_stays_below(struct table *table, int64_t length);
// Makes that many cells of a group spare: by growing, and in a nearly full store by removing rows.
tensord_status table_make_room(struct table *table, int64_t group, int64_t count);
// Counts the frames that this many more environments keep, even if it fails, or with a negative
// number fewer. It grows so that one more row fits beside them, and so no writer can hold up the
// others.
tensord_status table_claim_frames(struct table *table, int64_t environments);
cell_id table_take_row(struct table *table);
void table_unref(struct table *table, int64_t group, cell_id cell);

// Removes the row that is to go first.
void table_evict(struct table *table);
// Makes a row live, after `previous` if that is not 0. A negative priority means the largest.
void table_insert(struct table *table, cell_id row, cell_id previous, double priority);
// Inserts it as the episode's next.
void table_continue(struct table *table, cell_id row, struct episode *episode, double priority);
// Whether a row needs nothing kept up but its links. Adding rows does not end that.
bool table_is_plain(const struct table *table);
// In a plain table: evicts a row if it is full, takes one and continues the episode with it, all at
// once. Gives 0, having done nothing, if room would have to be made.
cell_id table_continue_plain(struct table *table, struct episode *episode, double priority);
void table_remove(struct table *table, cell_id row);
// 0 unless it is live.
cell_id table_find(const struct table *table, int64_t id);
void table_find_all(const struct table *table, int64_t count, const int64_t *ids, cell_id *rows);
void table_swap_places(struct table *table, int64_t a, int64_t b);

// Empty, with room for `most` cells; or NULL.
struct pin *pin_new(int64_t most);
static inline void table_pin_row(struct table *table, struct pin *pin, cell_id row) {
    table->groups[0].refs[row]++;
    pin->cells[pin->count++] = (struct pinned){0, row};
}
// Passes over those that are 0.
void table_pin_rows(struct table *table, struct pin *pin, int64_t count, const int64_t *rows);
// Releases the cells: now, or with a token once nobody else has that.
void table_unpin(struct table *table, struct pin *pin, struct storage *token);
void table_reap_pins(struct table *table);
