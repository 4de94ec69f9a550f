// What a writer asks for: its ring, leave to go on, and cells to fill.
#include <inttypes.h>

#include "daemon/replay/extras.h"
#include "daemon/replay/lending.h"
#include "daemon/replay/writers.h"
#include "daemon/tasks.h"

// How far writers may run ahead under samples_per_insert, unless `lead` says.
enum { LEAD_ROWS = 256, LEAD_SHARE_OF_MIN_SIZE = 10 };

// If some of its rows have found no room yet, a later drain frees it.
static void writer_end(struct lease *lease) {
    struct row_writer *writer = (struct row_writer *)lease;
    struct record *record = writer->replay->waiting.owner;
    writer->ring->is_closed = 1;
    writers_drain(writer->replay);
    writer->is_closed = true;
    if (writer->read == writer->written) writer_free(writer);
    record_unref(record);
}

tensord_status serve_writer(struct request *request) {
    struct replay *replay = NULL;
    void *held = NULL;
    TRY(read_replay(request, &replay));
    TRY(read_held(request, HOLD_BLOCK, &held));
    uint64_t count = read_uint(&request->arguments);
    TRY(arguments_end(request));
    if (!replay->table) return FAIL(TENSORD_E_VALUE, "the buffer has not been sized");
    const struct packing *packing = &replay->table->packing;
    struct ring_geometry geometry = ring_geometry_of(packing, replay->on_gpu);
    struct storage *block = held;
    if (block->device || block->size < geometry.block_bytes || count - 1 >= MAX_ENVIRONMENTS)
        return FAIL(TENSORD_E_VALUE, "a writer needs a ring of %s, and 1 to %d environments",
                    BYTES(geometry.block_bytes), MAX_ENVIRONMENTS);
    struct row_writer *writer = malloc(sizeof *writer);
    if (!writer) return FAIL_NOMEM();
    *writer = (struct row_writer){
        {1, writer_end},
        .replay = replay,
        .block = storage_ref(block),
        .ring = (struct step_ring *)block->data,
        .geometry = geometry,
        .environment_count = (int64_t)count,
        .episodes = calloc(count, sizeof(struct episode)),
        .frames = calloc(count * (size_t)packing->frame_count + 1, sizeof(cell_id)),
        .reserved = calloc((size_t)packing->group_count, sizeof(struct reserved))};
    *writer->ring =
        (struct step_ring){.wants_nudge = 1, .is_limited = replay->limits.samples_per_insert > 0};
    link_append(&replay->writers, &writer->link);
    record_ref(replay->waiting.owner);
    bool is_whole = writer->episodes && writer->frames && writer->reserved;
    tensord_status status = table_claim_frames(replay->table, writer->environment_count);
    if (!is_whole) status = FAIL_NOMEM();
    if (!status) reply_hold(request, HOLD_LEASE, writer);
    lease_unref(&writer->lease);
    return status;
}

static tensord_status read_writer(struct request *request, struct row_writer **writer) {
    struct lease *lease = NULL;
    TRY(read_lease(request, writer_end, &lease));
    *writer = (struct row_writer *)lease;
    writers_drain((*writer)->replay);
    if (!(*writer)->is_broken) return TENSORD_OK;
    return FAIL(TENSORD_E_PROTOCOL, "the writer's ring held a malformed entry");
}

// One may cross with `leave`, so that its writer has ended.
tensord_status serve_nudge(struct request *request) {
    struct row_writer *writer = NULL;
    read_writer(request, &writer);
    return arguments_end(request);
}

// Writers are let in while a sampler waits, so that no sizes can make the two wait for each other.
static bool has_run_ahead(const struct replay *replay) {
    const tensord_replay_limits *limits = &replay->limits;
    int64_t lead = limits->min_size / LEAD_SHARE_OF_MIN_SIZE;
    int64_t room = replay->settings.capacity - limits->min_size; // more would replace unseen rows
    if (lead < LEAD_ROWS) lead = LEAD_ROWS;
    if (lead > room) lead = room;
    if (limits->lead) lead = limits->lead;
    return limits->samples_per_insert > 0 && replay->table->length >= limits->min_size &&
           replay->credit >= (double)(limits->min_size + lead) * limits->samples_per_insert &&
           replay->credit >= (double)replay->last_sample && !replay_waiting(replay, &sample_kind);
}

struct admission {
    struct waiter waiter;
    struct row_writer *writer;
    bool heeds_limit;
};

static tensord_status attempt_admission(struct request *request, struct waiter *waiter) {
    const struct admission *admission = (struct admission *)waiter;
    struct row_writer *writer = admission->writer;
    writers_drain(writer->replay);
    if (admission->heeds_limit && has_run_ahead(writer->replay)) return STATUS_DEFER;
    if (writer->read != writer->written) return STATUS_DEFER; // for cells that a copy has pinned
    write_nil(&request->writer);
    return TENSORD_OK;
}

static void release_admission(struct waiter *waiter) {
    lease_unref(&((struct admission *)waiter)->writer->lease);
}

static const char *explain_admission(const struct waiter *waiter, const char **name) {
    (void)name;
    const struct admission *admission = (const struct admission *)waiter;
    return admission->heeds_limit && has_run_ahead(admission->writer->replay) ? "samples" : "turn";
}

const struct waiter_kind admission_kind = {sizeof(struct admission), attempt_admission,
                                           release_admission, .explain = explain_admission};

tensord_status serve_admit(struct request *request) {
    struct admission admission = {{&admission_kind}};
    TRY(read_writer(request, &admission.writer));
    admission.heeds_limit = read_bool(&request->arguments);
    TRY(arguments_end(request));
    lease_ref(&admission.writer->lease);
    return waiter_serve(request, &admission.writer->replay->waiting, &admission.waiter);
}

// Cells that an earlier write has left unused come first. On the host it may get fewer.
static tensord_status reserve_cells(struct row_writer *writer, int group, int64_t *count) {
    struct table *table = writer->replay->table;
    struct reserved *reserved = &writer->reserved[group];
    int64_t kept = reserved->end - reserved->first;
    if (kept >= *count) return TENSORD_OK;
    if (kept)
        memmove(reserved->cells, reserved->cells + reserved->first, (size_t)kept * sizeof(cell_id));
    *reserved = (struct reserved){reserved->cells, 0, kept};
    TRY(array_resize(&reserved->cells, *count, sizeof(cell_id)));
    if (!writer->replay->on_gpu) {
        *count = reserved->end += lend_cells(table, *count - kept, reserved->cells + kept);
        return TENSORD_OK;
    }
    TRY(table_make_room(table, group, *count - kept));
    while (reserved->end < *count)
        reserved->cells[reserved->end++] =
            group ? cells_take(&table->groups[group]) : table_take_row(table);
    return TENSORD_OK;
}

static tensord_status reply_cells(struct request *request, const struct row_writer *writer,
                                  const int64_t *counts) {
    const struct table *table = writer->replay->table;
    int groups = table->packing.group_count;
    int64_t total = groups;
    for (int group = 0; group < groups; group++) total += counts[group];
    AUTO_PLAN struct plan plan = task_plan(request->server, INT64_MAX);
    AUTO_NODE struct node *extras = NULL;
    struct node *leaf = NULL;
    TRY(extras_plan(&extras, "addresses", TENSORD_INT64, &(struct shape){1, {total}}, &plan,
                    &leaf));
    TRY(extras_plan_blocks(&extras, table, &plan));
    TRY(task_place(request->server, &plan, NULL));
    extras_write_starts(extras, table);
    int64_t *next = (int64_t *)leaf->data;
    for (int group = 0; group < groups; group++) {
        const struct reserved *reserved = &writer->reserved[group];
        *next++ = table_address(table, group, 0);
        if (counts[group])
            table_addresses(table, group, counts[group], reserved->cells + reserved->first, next);
        next += counts[group];
    }
    write_tree(&request->writer, extras, &request->blocks);
    return TENSORD_OK;
}

tensord_status serve_cells(struct request *request) {
    struct row_writer *writer = NULL;
    int64_t counts[MAX_FRAMES + 1];
    TRY(read_writer(request, &writer));
    struct table *table = writer->replay->table;
    bool on_gpu = writer->replay->on_gpu;
    int groups = read_ints(&request->arguments, MAX_FRAMES + 1, counts);
    request->arguments.failed |= groups != table->packing.group_count;
    TRY(arguments_end(request));
    int64_t most = on_gpu ? writer->geometry.capacity * MAX_FRAMES : MAX_LENT_AT_ONCE;
    for (int group = 0; group < groups; group++)
        if (counts[group] < 0 || counts[group] > most)
            return FAIL(TENSORD_E_VALUE, "a writer asks for 0 to %" PRId64 " cells, not %" PRId64,
                        most, counts[group]);
    table_reap_pins(table);
    // Entries that still wait in the ring may have filled the cells that would come first.
    if (writer->read != writer->written) memset(counts, 0, (size_t)groups * sizeof *counts);
    for (int group = 0; group < groups; group++) TRY(reserve_cells(writer, group, &counts[group]));
    if (on_gpu || counts[0]) return reply_cells(request, writer, counts);
    write_nil(&request->writer);
    return TENSORD_OK;
}
