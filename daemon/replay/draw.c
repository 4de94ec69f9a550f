#include "daemon/replay/draw.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "shm/ring.h"
#include "tensor/random.h"

enum { SMALL_CELL = 512 };
// What is prefetched stays in the nearer caches for only so many rows.
enum { RECORDED_AT_ONCE = 256, MOST_PREFETCHED_CELLS = 4096, PREFETCHED_PLACES = 64 };

static bool draws_distinct(const struct table *table) {
    return table->settings.sampler >= TENSORD_SAMPLE_WITHOUT_REPLACEMENT;
}

tensord_status draw_check(const struct drawing *drawing) {
    const struct table *table = drawing->table;
    if (!table->length) return FAIL_EMPTY();
    int64_t most = table->settings.max_samples ? table->samples_left : INT64_MAX;
    if (draws_distinct(table)) most = table->length;
    if (drawing->count > most)
        return FAIL(TENSORD_E_VALUE,
                    "asked for %" PRId64 " rows, and the buffer can give only %" PRId64,
                    drawing->count, most);
    if (drawing->lottery && pyramid_top(&drawing->lottery->weights) == 0)
        return FAIL(TENSORD_E_VALUE,
                    "no episode in the buffer has %" PRId64
                    " steps in a row; pad would allow fewer",
                    drawing->length);
    return TENSORD_OK;
}

// Sums over as many of n steps as the episode has so far, and returns the last of them.
static cell_id sum_rewards(struct drawing *drawing, int64_t at, cell_id row) {
    const struct table *table = drawing->table;
    int64_t width = table->packing.reward_count;
    double *sums = drawing->picked.returns + at * width;
    for (int64_t part = 0; part < width; part++) sums[part] = table->rewards[row * width + part];
    double discount = table->settings.gamma;
    for (int64_t step = 1; step < table->settings.n_step && table->rows[row].next; step++) {
        row = table->rows[row].next;
        for (int64_t part = 0; part < width; part++)
            sums[part] += discount * table->rewards[row * width + part];
        discount *= table->settings.gamma;
    }
    drawing->picked.discounts[at] = row && !table->rows[row].is_terminal ? discount : 0;
    if (drawing->pin && row) table_pin_row(drawing->table, drawing->pin, row);
    return row;
}

static void record_returns_and_frames(struct drawing *drawing, int64_t at, cell_id row) {
    const struct table *table = drawing->table;
    struct picked *picked = &drawing->picked;
    cell_id last = picked->returns ? sum_rewards(drawing, at, row) : row;
    if (picked->returns) picked->last_rows[at] = table_address(table, 0, last);
    for (int frame = 0; frame < table->packing.frame_count; frame++) {
        const struct field *field = frame_field(&table->packing, frame);
        cell_id cell = table_frames(table, field->roles & ROLE_NEXT ? last : row)[frame];
        picked->frames[field->offset * picked->count + at * field->depth + frame - field->offset] =
            table_address(table, field->group, cell);
    }
}

// The copy goes leaf by leaf, and would otherwise wait for each part of a small cell in turn.
static void prefetch_cell(const struct table *table, cell_id row) {
    const struct cells *cells = &table->groups[0];
    if (table->memory.device || cells->width > SMALL_CELL) return;
    const char *data = cells_data(cells, row);
    for (int64_t at = 0; at < cells->width; at += CACHE_LINE) __builtin_prefetch(data + at);
    __builtin_prefetch(data + cells->width - 1);
}

static void prefetch_rows(const struct drawing *drawing, int64_t count, const int64_t *rows) {
    for (int64_t at = 0; at < count; at++) {
        __builtin_prefetch(&drawing->table->rows[rows[at]]);
        if (drawing->pin) __builtin_prefetch(&drawing->table->groups[0].refs[rows[at]]);
        if (drawing->count <= MOST_PREFETCHED_CELLS)
            prefetch_cell(drawing->table, (cell_id)rows[at]);
    }
}

// Row 0 is padding, all of whose cells hold zeros.
static void record_rows(const struct table *table, int64_t count, const int64_t *rows,
                        int64_t stride, int64_t *restrict ids, int64_t *restrict addresses) {
    for (int64_t at = 0; at < count; at++) {
        ids[at * stride] = table->rows[rows[at]].id;
        addresses[at * stride] = table_address(table, 0, (cell_id)rows[at]);
    }
}

// Step by step across the windows, so that the cache misses of following their links overlap. Each
// loop does one thing, and so keeps what it needs in registers.
static void record_some(struct drawing *drawing, int64_t first, int64_t count, int64_t *rows) {
    struct table *table = drawing->table;
    int64_t length = drawing->length;
    bool has_more = drawing->picked.returns || table->packing.frame_count;
    for (int64_t at = 0; at < count && drawing->rarities; at++)
        drawing->rarities[first + at] = lottery_rarity(drawing->lottery, (cell_id)rows[at]);
    for (int64_t step = 0, start = first * length; step < length; step++, start++) {
        record_rows(table, count, rows, length, drawing->ids + start, drawing->picked.rows + start);
        if (drawing->pin) table_pin_rows(table, drawing->pin, count, rows);
        for (int64_t at = 0; at < count && has_more; at++)
            record_returns_and_frames(drawing, start + at * length, (cell_id)rows[at]);
        for (int64_t at = 0; at < count && step + 1 < length; at++)
            rows[at] = table->rows[rows[at]].next;
    }
}

void draw_record(struct drawing *drawing, int64_t first, int64_t count, int64_t *rows) {
    for (int64_t at = 0, some = 0; at < count; at += some) {
        some = count - at < RECORDED_AT_ONCE ? count - at : RECORDED_AT_ONCE;
        prefetch_rows(drawing, some, rows + at);
        record_some(drawing, first + at, some, rows + at);
    }
}

static int64_t random_place(struct drawing *drawing, int64_t bound) {
    return (int64_t)random_below(random_at(drawing->key, (*drawing->drawn)++), (uint64_t)bound);
}

// Rows that have been drawn gather behind the unseen ones. When a round ends within a batch, those
// of this batch are therefore at the very start, and are passed over until the next.
static void draw_unseen(struct drawing *drawing, int64_t count, int64_t *rows) {
    struct table *table = drawing->table;
    int64_t passed = 0;
    for (int64_t at = 0; at < count; at++) {
        if (!table->unseen) {
            table->unseen = table->length;
            passed = at;
        }
        int64_t place = passed + random_place(drawing, table->unseen - passed);
        rows[at] = table->live[place];
        table_swap_places(table, place, --table->unseen);
    }
}

// Each is looked up a while after it was drawn, so that the cache misses overlap.
static void draw_uniform(struct drawing *drawing, int64_t count, int64_t *restrict rows) {
    const cell_id *live = drawing->table->live;
    uint64_t length = (uint64_t)drawing->table->length;
    uint64_t key = drawing->key;
    uint64_t drawn = *drawing->drawn;
    for (int64_t at = 0; at < count + PREFETCHED_PLACES; at++) {
        if (at >= PREFETCHED_PLACES)
            rows[at - PREFETCHED_PLACES] = live[rows[at - PREFETCHED_PLACES]];
        if (at >= count) continue;
        rows[at] = (int64_t)random_below(random_at(key, drawn++), length);
        __builtin_prefetch(&live[rows[at]]);
    }
    *drawing->drawn = drawn;
}

static void choose(struct drawing *drawing, int64_t count, int64_t *rows) {
    const struct table *table = drawing->table;
    if (drawing->lottery) {
        pyramid_draw(&drawing->lottery->weights, drawing->key, *drawing->drawn, count, rows);
        *drawing->drawn += (uint64_t)count;
    } else if (table->settings.sampler == TENSORD_SAMPLE_WITHOUT_REPLACEMENT) {
        draw_unseen(drawing, count, rows);
    } else if (table->settings.sampler == TENSORD_SAMPLE_OLDEST) {
        for (int64_t at = 0; at < count; at++)
            rows[at] = at ? table->rows[rows[at - 1]].newer : table->oldest;
    } else {
        draw_uniform(drawing, count, rows);
    }
}

// Rows with no priority at all do not count for the least, so with only those it is infinite.
static void note_odds(struct drawing *drawing) {
    const struct lottery *lottery = drawing->lottery;
    drawing->summed_weight =
        lottery ? pyramid_top(&lottery->weights) : (double)drawing->table->length;
    double rarest = drawing->rarities && lottery ? pyramid_top(&lottery->rarest) : 1;
    drawing->least_weight = rarest > 0 ? 1 / rarest : INFINITY;
}

// Where a row may come twice and has a most, each draw must know of the one before.
void draw(struct drawing *drawing, int64_t *rows) {
    struct table *table = drawing->table;
    int64_t most = table->settings.max_samples;
    int64_t count = most && !draws_distinct(table) ? 1 : drawing->count;
    // A client has read this memory, so its CPU has the lines. Take them back all at once, or else
    // the stores of the ids wait for each in turn.
    memset(drawing->ids, 0, (size_t)(drawing->count * drawing->length) * sizeof *drawing->ids);
    note_odds(drawing);
    for (int64_t first = 0; first < drawing->count; first += count) {
        choose(drawing, count, rows);
        draw_record(drawing, first, count, rows);
        for (int64_t at = 0; at < count && most; at++) {
            table->samples_left--;
            if (++table->rows[rows[at]].samples == most) table_remove(table, (cell_id)rows[at]);
        }
    }
}
