// Takes rows in from the writers' rings.
#include "daemon/replay/writers.h"

#include "daemon/replay/lending.h"
#include "shm/host.h"
#include "shm/isa.h"

// The bytes of a ring are in another CPU's cache.
enum { PREFETCH_AHEAD = 2048 };
enum { STREAMED_WIDTH = 4096 };

static char *first_entry(const struct row_writer *writer) {
    return writer->ring->entries + writer->slot * writer->geometry.entry_bytes;
}

// A client whose lease has ended may still be writing to them, but only while it has its ring.
static void give_back_reserved(struct row_writer *writer) {
    struct table *table = writer->replay->table;
    int64_t count = 0;
    for (int group = 0; group < table->packing.group_count; group++)
        count += writer->reserved[group].end - writer->reserved[group].first;
    struct pin *pin = count ? pin_new(count) : NULL;
    for (int group = 0; group < table->packing.group_count; group++) {
        struct reserved *reserved = &writer->reserved[group];
        for (int64_t at = reserved->first; pin && at < reserved->end; at++)
            pin->cells[pin->count++] = (struct pinned){(uint32_t)group, reserved->cells[at]};
        free(reserved->cells);
    }
    if (pin) pin->is_loan = !writer->replay->on_gpu;
    table_unpin(table, pin, writer->block->refs > 1 ? writer->block : NULL);
}

void writer_free(struct row_writer *writer) {
    struct table *table = writer->replay->table;
    int frame_count = table->packing.frame_count;
    for (int64_t at = 0; writer->frames && at < writer->environment_count * frame_count; at++)
        table_unref(table, table_frame_group(table, (int)(at % frame_count)), writer->frames[at]);
    if (writer->reserved) give_back_reserved(writer);
    table_claim_frames(table, -writer->environment_count);
    link_remove(&writer->link);
    storage_unref(writer->block);
    free(writer->episodes);
    free(writer->frames);
    free(writer->reserved);
    free(writer);
}

void writers_free(struct replay *replay) {
    LIST_EACH(&replay->writers) writer_free(CONTAINER_OF(link, struct row_writer, link));
}

// Checks the codes, and counts the new cells of each group.
static bool count_cells(const struct table *table, const frame_code *codes, const cell_id *before,
                        int *counts) {
    int frame_count = table->packing.frame_count;
    for (int group = 0; group < table->packing.group_count; group++) counts[group] = !group;
    for (int at = 0; at < frame_count; at++) {
        int same = codes[at] - 1;
        if (codes[at] == FRAME_NEW) counts[table_frame_group(table, at)]++;
        else if (same >= frame_count + at || (same < frame_count && !before[same]) ||
                 table_frame_group(table, same % frame_count) != table_frame_group(table, at))
            return false;
    }
    return true;
}

static void fill_cell(const struct cells *cells, cell_id cell, const char *bytes) {
    if (cells->width < STREAMED_WIDTH) {
        memcpy(cells_data(cells, cell), bytes, (size_t)cells->width);
    } else { // it will not be read soon, and need not be read first
        isa_best()->stream(cells_data(cells, cell), bytes, (size_t)cells->width);
        isa_best()->fence();
    }
}

// On the host, fills it from the entry's bytes.
static cell_id new_cell(struct row_writer *writer, uint32_t group, const char *bytes) {
    struct table *table = writer->replay->table;
    if (writer->replay->on_gpu)
        return writer->reserved[group].cells[writer->reserved[group].first++];
    struct cells *cells = &table->groups[group];
    cell_id cell = group ? cells_take(cells) : table_take_row(table);
    fill_cell(cells, cell, bytes);
    return cell;
}

static void take_frames(struct row_writer *writer, const frame_code *codes, cell_id *before,
                        cell_id *frames) {
    struct table *table = writer->replay->table;
    int frame_count = table->packing.frame_count;
    const char *bytes = first_entry(writer) + writer->geometry.frames;
    for (int at = 0; at < frame_count; at++) {
        uint32_t group = table_frame_group(table, at);
        int same = codes[at] - 1;
        if (codes[at] == FRAME_NEW) {
            frames[at] = new_cell(writer, group, bytes);
            bytes += table->groups[group].width;
        } else {
            frames[at] = same < frame_count ? before[same] : frames[same - frame_count];
            table->groups[group].refs[frames[at]]++;
        }
        table->groups[group].refs[frames[at]]++; // the environment's
    }
    for (int at = 0; at < frame_count; at++) {
        table_unref(table, table_frame_group(table, at), before[at]);
        before[at] = frames[at];
    }
}

// `row` is the last of the entry's `count`.
static void note_rows(struct replay *replay, struct table *table, int64_t count, cell_id row,
                      const struct entry *entry, const char *bytes) {
    int64_t width = table->packing.reward_count;
    if (width)
        memcpy(table->rewards + row * width, bytes + sizeof *entry, (size_t)width * sizeof(double));
    table->rows[row].is_terminal = entry->flags & ENTRY_TERMINAL;
    replay->server->meters.rows_added += (uint64_t)count;
    replay->credit += (double)count * replay->limits.samples_per_insert;
}

// Gives TENSORD_E_FULL, having added nothing, if no cell can be had just now.
static tensord_status take_row(struct row_writer *writer, const struct entry *entry) {
    struct table *table = writer->replay->table;
    const struct packing *packing = &table->packing;
    const char *bytes = first_entry(writer);
    cell_id *before = writer->frames + (int64_t)entry->environment * packing->frame_count;
    bool on_gpu = writer->replay->on_gpu;
    frame_code codes[MAX_FRAMES];
    int counts[MAX_FRAMES + 1];
    memcpy(codes, bytes + writer->geometry.codes, (size_t)packing->frame_count * sizeof *codes);
    if (!count_cells(table, codes, before, counts)) return TENSORD_E_PROTOCOL;
    for (int group = 0; on_gpu && group < packing->group_count; group++)
        if (counts[group] > writer->reserved[group].end - writer->reserved[group].first)
            return TENSORD_E_PROTOCOL;
    if (table->length == table->settings.capacity) table_evict(table);
    for (int group = 0; !on_gpu && group < packing->group_count; group++)
        if (table_make_room(table, group, counts[group])) return TENSORD_E_FULL;

    cell_id row = new_cell(writer, 0, bytes + writer->geometry.row);
    take_frames(writer, codes, before, table_frames(table, row));
    table_continue(table, row, &writer->episodes[entry->environment], entry->priority);
    note_rows(writer->replay, table, 1, row, entry, bytes);
    return TENSORD_OK;
}

// Leaves the entry with the environment of its last row.
static tensord_status take_placed(struct row_writer *writer, struct entry *entry) {
    struct table *table = writer->replay->table;
    struct reserved *lent = &writer->reserved[0];
    int64_t count = 1 + entry->more;
    if (writer->replay->on_gpu || count > lent->end - lent->first ||
        (entry->more && table->packing.reward_count))
        return TENSORD_E_PROTOCOL;
    const cell_id *cells = lent->cells + lent->first;
    lent->first += count;
    if (entry->flags & ENTRY_ROW) {
        lent_insert(table, (struct run){count, cells, entry->priority, writer->episodes,
                                        writer->environment_count, entry->environment});
        note_rows(writer->replay, table, count, cells[count - 1], entry, first_entry(writer));
    } else {
        lent_drop(table, count, cells);
    }
    entry->environment = (entry->environment + entry->more) % (uint32_t)writer->environment_count;
    return TENSORD_OK;
}

// The client can write to the ring, so whatever steers the daemon is copied out and then checked.
static bool read_entry(const struct row_writer *writer, struct entry *entry) {
    memcpy(entry, first_entry(writer), sizeof *entry);
    return entry->environment < writer->environment_count &&
           (entry->priority == -1 || !priority_check(entry->priority));
}

static void prefetch_entries(const struct row_writer *writer) {
    const char *coming = first_entry(writer) + PREFETCH_AHEAD;
    for (int64_t at = 0; at < writer->geometry.entry_bytes && at < PREFETCH_AHEAD; at += CACHE_LINE)
        __builtin_prefetch(coming + at);
}

static void pass_entry(struct row_writer *writer, const struct entry *entry) {
    if (entry->flags & ENTRY_ENDS) {
        writer->episodes[entry->environment].last = 0;
        writer->replay->has_episodes = true;
    }
    writer->read++;
    if (++writer->slot == writer->geometry.capacity) writer->slot = 0;
}

static tensord_status take_entry(struct row_writer *writer) {
    struct entry entry;
    if (!read_entry(writer, &entry)) return TENSORD_E_PROTOCOL;
    if (entry.flags & ENTRY_PLACED) {
        TRY(take_placed(writer, &entry));
    } else if (entry.flags & ENTRY_ROW) {
        prefetch_entries(writer);
        TRY(take_row(writer, &entry));
    }
    struct reserved *rows = writer->reserved;
    if (entry.flags & ENTRY_SKIPS && writer->replay->on_gpu && rows->first < rows->end)
        table_unref(writer->replay->table, 0, rows->cells[rows->first++]);
    pass_entry(writer, &entry);
    return TENSORD_OK;
}

// The short way, for a plain table on the host. It stops at an entry that needs take_entry.
__attribute__((flatten, noinline)) static void take_plain_rows(struct row_writer *restrict writer,
                                                               struct table *restrict table,
                                                               uint64_t end, int64_t until) {
    struct entry entry;
    while (writer->read != end && read_entry(writer, &entry) && entry.time <= until &&
           (entry.flags & (ENTRY_ROW | ENTRY_PLACED)) == ENTRY_ROW) {
        prefetch_entries(writer);
        cell_id row =
            table_continue_plain(table, &writer->episodes[entry.environment], entry.priority);
        if (!row) return;
        fill_cell(&table->groups[0], row, first_entry(writer) + writer->geometry.row);
        note_rows(writer->replay, table, 1, row, &entry, first_entry(writer));
        pass_entry(writer, &entry);
    }
}

static int64_t time_at(const struct row_writer *writer, int64_t slot) {
    int64_t time = 0;
    memcpy(&time, writer->ring->entries + slot * writer->geometry.entry_bytes, sizeof time);
    return time;
}

// Takes the next entry and those after it up to that time, but at most a quarter of the ring, so
// that the client hears of the room.
static tensord_status take_run(struct row_writer *writer, int64_t until) {
    struct table *table = writer->replay->table;
    uint64_t most = (uint64_t)(writer->geometry.capacity < 4 ? 1 : writer->geometry.capacity / 4);
    uint64_t end = writer->written - writer->read < most ? writer->written : writer->read + most;
    bool is_plain = !writer->replay->on_gpu && table_is_plain(table);
    do {
        TRY(take_entry(writer));
        if (is_plain) take_plain_rows(writer, table, end, until);
    } while (writer->read != end && time_at(writer, writer->slot) <= until);
    return TENSORD_OK;
}

// The writers that have entries form a skew heap, by the time of the next one.
static struct row_writer *merged(struct row_writer *a, struct row_writer *b) {
    struct row_writer *top = NULL;
    struct row_writer **slot = &top;
    while (a && b) {
        struct row_writer *first = b->next_time < a->next_time ? b : a;
        b = first == a ? b : a;
        a = first->later[1];
        first->later[1] = first->later[0];
        *slot = first;
        slot = &first->later[0];
    }
    *slot = a ? a : b;
    return top;
}

static struct row_writer *with_writer(struct row_writer *heap, struct row_writer *writer) {
    if (writer->read == writer->written) return heap;
    writer->next_time = time_at(writer, writer->slot);
    writer->later[0] = writer->later[1] = NULL;
    return merged(heap, writer);
}

static void stop_reading(struct row_writer *writer) {
    writer->is_broken = true;
    writer->written = writer->read;
}

static uint64_t committed(struct row_writer *writer) {
    if (writer->is_broken || writer->is_closed) return writer->written;
    uint64_t written = writer->ring->positions.written;
    if (written - writer->read <= (uint64_t)writer->geometry.capacity) return written;
    stop_reading(writer);
    return writer->written;
}

// One add may return, and another begin and return, between the looks at their two rings. So a
// second round also takes whatever began before the first round ended.
static void look_again(struct replay *replay) {
    int64_t now = host_now();
    LIST_EACH(&replay->writers) {
        struct row_writer *writer = CONTAINER_OF(link, struct row_writer, link);
        uint64_t end = committed(writer) - writer->read;
        for (uint64_t at = writer->written - writer->read; at < end; at++, writer->written++)
            if (time_at(writer, (writer->slot + (int64_t)at) % writer->geometry.capacity) > now)
                break;
    }
}

static bool look_at_rings(struct replay *replay) {
    bool has_entries = false;
    int count = 0;
    LIST_EACH(&replay->writers) {
        struct row_writer *writer = CONTAINER_OF(link, struct row_writer, link);
        writer->written = committed(writer);
        has_entries |= writer->written != writer->read;
        count++;
    }
    if (has_entries && count > 1) look_again(replay);
    return has_entries;
}

void writers_drain(struct replay *replay) {
    if (replay->table) replay->table->drains++;
    if (!look_at_rings(replay)) return;
    tensord_status status = TENSORD_OK;
    bool has_taken = false;
    struct row_writer *heap = NULL;
    LIST_EACH(&replay->writers)
        heap = with_writer(heap, CONTAINER_OF(link, struct row_writer, link));
    while (heap && status != TENSORD_E_FULL) {
        struct row_writer *writer = heap;
        heap = merged(writer->later[0], writer->later[1]);
        uint64_t before = writer->read;
        status = take_run(writer, heap ? heap->next_time : INT64_MAX);
        has_taken |= writer->read != before;
        writer->ring->positions.read = writer->read;
        if (status == TENSORD_E_PROTOCOL) stop_reading(writer);
        heap = with_writer(heap, writer);
        if (writer->is_closed && writer->read == writer->written) writer_free(writer);
    }
    if (has_taken) replay_stir(replay);
}

bool writers_listen(struct replay *replay) {
    LIST_EACH(&replay->writers) CONTAINER_OF(link, struct row_writer, link)->ring->wants_nudge = 1;
    int64_t added = replay->table ? replay->table->next_id : 0;
    writers_drain(replay);
    return replay->table && replay->table->next_id != added;
}

bool writers_have_rows_before(const struct replay *replay, int64_t time) {
    LIST_EACH(&replay->writers) {
        const struct row_writer *writer = CONTAINER_OF(link, struct row_writer, link);
        if (writer->read != writer->written && writer->next_time <= time) return true;
    }
    return false;
}

void writers_set_limited(struct replay *replay) {
    LIST_EACH(&replay->writers)
        CONTAINER_OF(link, struct row_writer, link)->ring->is_limited =
            replay->limits.samples_per_insert > 0;
}
