#include "client/c/replay/writer.h"

#include <inttypes.h>

#include "client/c/local.h"
#include "client/c/rows.h"
#include "client/c/wait.h"
#include "shm/host.h"

enum { SMALL_ENTRY = 512 };
// A ring is filled a piece at a time, and the daemon told of each, so that the two work at once.
enum { PIECES = 4, POLL_NANOSECONDS = 50000 };
enum { MOST_PIECE_ROWS = 1024 };

tensord_status tensord_writer_open(tensord_replay *replay, int64_t environments,
                                   tensord_writer **writer) {
    if (environments < 0 || environments > MAX_ENVIRONMENTS)
        return FAIL(TENSORD_E_VALUE, "a writer has up to %d environments, not %" PRId64,
                    MAX_ENVIRONMENTS, environments);
    tensord_writer *made = malloc(sizeof *made);
    if (!made) return FAIL_NOMEM();
    *made = (tensord_writer){replay_ref(replay), environments ? environments : 1, environments > 0,
                             replay->store->generation, PTHREAD_MUTEX_INITIALIZER};
    *writer = made;
    return TENSORD_OK;
}

static void close_ring(tensord_writer *writer) {
    storage_unref(writer->block); // first, so that the daemon can take the stock back at once
    hold_unref(writer->lease);
    stock_free(&writer->stock);
    packer_free(&writer->packer);
    writer->lease = NULL;
    writer->block = NULL;
    writer->written = writer->read = writer->nudged = 0;
    writer->slot = writer->unheard = 0;
}

void tensord_writer_close(tensord_writer *writer) {
    if (!writer) return;
    close_ring(writer);
    tensord_replay_close(writer->replay);
    free(writer);
}

static tensord_status open_ring(tensord_writer *writer) {
    tensord_replay *replay = writer->replay;
    TRY(packer_init(&writer->packer, replay->packing, replay->device, writer->environments));
    TRY(local_reserve(replay->store, TENSORD_CPU, 1, &writer->packer.geometry.block_bytes,
                      &writer->block));
    writer->ring = (struct step_ring *)writer->block->data;
    AUTO_CALL struct call *call = NULL;
    TRY(service_call(replay->value, OP_WRITER, 2, &call));
    write_uint(&call->writer, call->blocks.name(&call->blocks, writer->block));
    write_int(&call->writer, writer->environments);
    replay->store->has_leases = true;
    TRY(call_run(&call));
    return call_take_hold(call, &call->value, &writer->lease);
}

// The child of a fork starts episodes of its own, on a ring of its own.
static void lock(tensord_writer *writer) {
    int generation = writer->replay->store->generation;
    if (writer->generation != generation) {
        values_lock();
        if (writer->generation != generation) {
            pthread_mutex_init(&writer->lock, NULL);
            close_ring(writer);
        }
        writer->generation = generation;
        values_unlock();
    }
    if (!pthread_mutex_trylock(&writer->lock)) return;
    void *paused = runtime_pause();
    pthread_mutex_lock(&writer->lock);
    runtime_resume(paused);
}

static tensord_status admit(tensord_store *store, uint64_t lease, bool heeds_limit) {
    AUTO_CALL struct call *call = NULL;
    TRY(call_new(store, OP_ADMIT, 2, &call));
    write_uint(&call->writer, lease);
    write_bool(&call->writer, heeds_limit);
    return service_wait(&call, heeds_limit ? "learners to catch up with samples_per_insert"
                                           : "room in the buffer");
}

// With the lock held, which it lets go of while it waits for learners.
static tensord_status get_ready(tensord_writer *writer) {
    tensord_store *store = writer->replay->store;
    TRY(value_check_writable(writer->replay->value));
    TRY(store_check_alive(store));
    if (!writer->lease) {
        tensord_status status = open_ring(writer);
        if (status) close_ring(writer);
        TRY(status);
    }
    if (!writer->ring->is_limited) return TENSORD_OK;
    uint64_t lease = writer->lease->id;
    pthread_mutex_unlock(&writer->lock);
    tensord_status status = admit(store, lease, true);
    lock(writer);
    return status;
}

static int64_t piece_of(const tensord_writer *writer) {
    return (writer->packer.geometry.capacity + PIECES - 1) / PIECES;
}

static bool has_room(const tensord_writer *writer, int64_t count) {
    return writer->written - writer->read + (uint64_t)count <=
           (uint64_t)writer->packer.geometry.capacity;
}

// Gives how many of `wanted` entries to fill now, which lie one after the other.
static tensord_status await_room(tensord_writer *writer, int64_t wanted, int64_t *count) {
    int64_t bounds[] = {piece_of(writer), writer->packer.geometry.capacity - writer->slot,
                        writer->replay->settings.capacity, MOST_PIECE_ROWS};
    *count = wanted;
    for (size_t at = 0; at < sizeof bounds / sizeof *bounds; at++)
        if (*count > bounds[at]) *count = bounds[at];
    if (has_room(writer, *count)) return TENSORD_OK;
    // A daemon that is at work is about to make room. Asking would wait until it had run dry.
    tensord_store *store = writer->replay->store;
    int64_t end = host_now() + POLL_NANOSECONDS;
    do {
        writer->read = writer->ring->positions.read;
        if (has_room(writer, *count)) return TENSORD_OK;
        cpu_relax();
    } while (channel_is_worth_polling(&store->channel) && host_now() < end);
    TRY(admit(store, writer->lease->id, false));
    writer->read = writer->written;
    return TENSORD_OK;
}

// Tells the daemon once it has `due` entries to take, or a piece of rows, or a sample that waits.
static void commit(tensord_writer *writer, int64_t count, int64_t rows, int64_t due) {
    struct step_ring *ring = writer->ring;
    writer->slot += count;
    if (writer->slot == writer->packer.geometry.capacity) writer->slot = 0;
    ring->positions.written = writer->written += (uint64_t)count;
    bool is_awaited = ring->wants_nudge && atomic_exchange(&ring->wants_nudge, 0);
    writer->unheard += rows;
    if (!is_awaited && writer->written - writer->nudged < (uint64_t)due &&
        writer->unheard < MOST_PIECE_ROWS)
        return;
    writer_note_heard(writer);
    tensord_store *store = writer->replay->store;
    pthread_mutex_lock(&store->lock);
    notice_send(store, OP_NUDGE, 1, &writer->lease->id);
    pthread_mutex_unlock(&store->lock);
}

// The rows of one call, in order of time and then of environment.
struct steps {
    struct shape shape;
    const tensord_array *leaves; // NULL if they only end episodes
    bool *mask;
    double *priorities;
    struct arena arena;
};

static void steps_free(struct steps *steps) {
    free(steps->mask);
    free(steps->priorities);
    arena_free(&steps->arena);
}

static void flag_steps(const tensord_writer *writer, const struct steps *steps, int64_t first,
                       int64_t count, uint8_t *flags) {
    if (steps->leaves) packer_flag_rows(&writer->packer, first, count, flags);
    else memset(flags, ENTRY_ENDS, (size_t)count);
    for (int64_t at = 0; steps->mask && at < count; at++)
        if (!steps->mask[first + at]) flags[at] = steps->leaves ? ENTRY_SKIPS : 0;
}

static double priority_of(const struct steps *steps, int64_t row, uint8_t flags) {
    return steps->priorities && flags & ENTRY_ROW ? steps->priorities[row] : -1;
}

static void fill_entries(tensord_writer *writer, const struct steps *steps, int64_t first,
                         int64_t count) {
    int64_t time = writer->filled_at = host_now();
    // The daemon's CPU has these cache lines. Getting them all at once beats one for each store.
    int64_t entry_bytes = writer->packer.geometry.entry_bytes;
    if (count > 1 && entry_bytes <= SMALL_ENTRY)
        memset(writer_entry(writer, 0), 0, (size_t)(count * entry_bytes));
    uint8_t flags[MOST_PIECE_ROWS];
    flag_steps(writer, steps, first, count, flags);
    uint32_t environment = first ? (uint32_t)(first % writer->environments) : 0;
    for (int64_t at = 0; at < count; at++) {
        *writer_entry(writer, at) =
            (struct entry){time, priority_of(steps, first + at, flags[at]), environment, flags[at]};
        if (++environment == writer->environments) environment = 0;
    }
    if (steps->leaves) packer_pack(&writer->packer, first, count, (char *)writer_entry(writer, 0));
}

// Gives one entry as many of `count` placed rows as it can stand for, and says how many that is.
static int64_t fill_run(const tensord_writer *writer, const struct steps *steps, int64_t first,
                        int64_t count, const uint8_t *flags, struct entry *entry) {
    double priority = priority_of(steps, first, flags[0]);
    int64_t last = 0;
    if (writer->packer.packing->reward_count) count = 1;
    while (last + 1 < count && flags[last] == ENTRY_ROW && flags[last + 1] & ENTRY_ROW &&
           priority_of(steps, first + last + 1, ENTRY_ROW) == priority)
        last++;
    *entry = (struct entry){writer->filled_at, priority, (uint32_t)(first % writer->environments),
                            flags[last] | ENTRY_PLACED, (uint16_t)last};
    packer_note_rewards(&writer->packer, first, entry);
    return last + 1;
}

// The daemon says that it stops before its last look, so a row for which this succeeds has been
// seen. One that is killed cannot.
static tensord_status check_heard(tensord_writer *writer) {
    tensord_store *store = writer->replay->store;
    if (!writer->ring->is_closed && !store_has_hung_up(store, writer->filled_at)) return TENSORD_OK;
    return FAIL(TENSORD_E_DISCONNECTED, "the daemon at %s has gone", QUOTED(store->socket));
}

// These two write a piece of the `rows` from `first` on, and give its `count`.

static tensord_status write_to_ring(tensord_writer *writer, const struct steps *steps,
                                    int64_t first, int64_t rows, int64_t *count) {
    struct packer *packer = &writer->packer;
    TRY(await_room(writer, rows, count));
    void *paused = runtime_pause_for(*count * packer->geometry.entry_bytes);
    fill_entries(writer, steps, first, *count);
    runtime_resume(paused);
    tensord_status status =
        packer->on_gpu && steps->leaves
            ? writer_upload(writer, steps->leaves, steps->shape.ndim, first, *count)
            : TENSORD_OK;
    if (status) { // so the daemon has other latest frames than the packer thinks
        memset(packer->has_latest, 0, (size_t)writer->environments * sizeof(bool));
        return status;
    }
    commit(writer, *count, *count, piece_of(writer));
    return TENSORD_OK;
}

// A cell leaves the stock only when its entry is committed, so a failure keeps the two ends agreed.
static tensord_status write_to_stock(tensord_writer *writer, const struct steps *steps,
                                     int64_t first, int64_t rows, int64_t *count) {
    struct stock *stock = &writer->stock;
    *count = rows < stock->count ? rows : stock->count;
    if (*count > MOST_PIECE_ROWS) *count = MOST_PIECE_ROWS;
    void *paused = runtime_pause_for(*count * writer->packer.packing->widths[0]);
    packer_place(&writer->packer, first, *count, stock->memory, stock->addresses);
    runtime_resume(paused);
    uint8_t flags[MOST_PIECE_ROWS];
    flag_steps(writer, steps, first, *count, flags);
    for (int64_t done = 0; done < *count;) {
        int64_t room = 0;
        int64_t entries = 0;
        int64_t before = done;
        TRY(await_room(writer, *count - done, &room));
        writer->filled_at = host_now();
        while (entries < room && done < *count)
            done += fill_run(writer, steps, first + done, *count - done, flags + done,
                             writer_entry(writer, entries++));
        stock->addresses += done - before;
        stock->count -= done - before;
        // These leave the daemon little to do, so it sleeps until the ring is nearly full.
        commit(writer, entries, done - before, writer->packer.geometry.capacity - piece_of(writer));
    }
    return TENSORD_OK;
}

static tensord_status write_steps(tensord_writer *writer, struct steps *steps) {
    if (steps->leaves)
        TRY(packer_read(&writer->packer, writer->replay->store, steps->leaves, &steps->arena));
    int64_t rows = shape_numel(steps->shape.ndim, steps->shape.sizes);
    bool places = steps->leaves && stock_pays(writer, rows);
    for (int64_t first = 0, count = 0; first < rows; first += count) {
        if (places) TRY(stock_refill(writer, rows - first));
        places = places && writer->stock.count;
        TRY((places ? write_to_stock : write_to_ring)(writer, steps, first, rows - first, &count));
        TRY(check_heard(writer));
    }
    return TENSORD_OK;
}

static tensord_status read_mask(tensord_store *store, const tensord_array *mask,
                                struct steps *steps) {
    if (!mask) return TENSORD_OK;
    if (mask->dtype != TENSORD_BOOL)
        return FAIL(TENSORD_E_TYPE, "a mask must hold booleans, not %s",
                    tensord_dtype_name(mask->dtype));
    return rows_read_each(store, "mask", mask, &steps->shape, TENSORD_BOOL, &steps->mask);
}

static tensord_status read_options(tensord_store *store, const tensord_array *mask,
                                   const tensord_array *priorities, struct steps *steps) {
    TRY(read_mask(store, mask, steps));
    if (!priorities) return TENSORD_OK;
    TRY(rows_read_each(store, "priority", priorities, &steps->shape, TENSORD_FLOAT64,
                       &steps->priorities));
    for (int64_t at = shape_numel(steps->shape.ndim, steps->shape.sizes); at--;)
        if (!steps->mask || steps->mask[at]) TRY(priority_check(steps->priorities[at]));
    return TENSORD_OK;
}

static tensord_status add_checked(tensord_writer *writer, struct steps *steps) {
    lock(writer);
    tensord_status status = get_ready(writer);
    if (!status) status = write_steps(writer, steps);
    pthread_mutex_unlock(&writer->lock);
    return status;
}

// A `count` below 0 means one step, without a dimension for it.
static void steps_init(struct steps *steps, const tensord_writer *writer, int64_t count) {
    steps->shape.ndim = 0;
    if (count >= 0) steps->shape.sizes[steps->shape.ndim++] = count;
    if (writer->is_vector) steps->shape.sizes[steps->shape.ndim++] = writer->environments;
    steps->leaves = NULL;
    steps->mask = NULL;
    steps->priorities = NULL;
    steps->arena = (struct arena){0};
}

static tensord_status collect_leaf(struct node *given, void *context) {
    tensord_array **next = context;
    *(*next)++ = array_of(given);
    return TENSORD_OK;
}

// The first rows size the buffer. A plain dict of theirs has no batch size as yet.
static tensord_status packing_for(tensord_replay *replay, struct node *given,
                                  const struct shape *lead, const struct packing **packing) {
    if ((*packing = replay->packing)) return TENSORD_OK;
    AUTO_NODE struct node *rows = node_ref(given);
    TRY(value_check_writable(replay->value));
    if (!starts_with(rows, lead->ndim, lead->sizes))
        TRY(tree_set_batch_size(&rows, lead->ndim, lead->sizes));
    return replay_packing(replay, rows, lead->ndim, packing);
}

static tensord_status add_tree(tensord_writer *writer, struct node *tree, int64_t count,
                               const tensord_array *mask, const tensord_array *priorities) {
    CLEANUP(steps_free) struct steps steps;
    steps_init(&steps, writer, count);
    TRY(read_options(writer->replay->store, mask, priorities, &steps)); // before keys are fixed
    const struct packing *packing = NULL;
    TRY(packing_for(writer->replay, tree, &steps.shape, &packing));
    AUTO_FREE tensord_array *leaves = malloc((size_t)packing->field_count * sizeof *leaves);
    tensord_array *next = leaves;
    if (!leaves) return FAIL_NOMEM();
    TRY(rows_check(&(struct row_check){writer->replay->store, steps.shape.ndim, steps.shape.sizes,
                                       collect_leaf, &next},
                   packing->model, tree));
    steps.leaves = leaves;
    return add_checked(writer, &steps);
}

tensord_status tensord_writer_add(tensord_writer *writer, tensord_value *step,
                                  const tensord_array *mask, const tensord_array *priorities) {
    AUTO_MOMENT struct moment tree = {0};
    TRY(rows_moment(writer->replay->store, step, &tree));
    return add_tree(writer, tree.node, -1, mask, priorities);
}

tensord_status tensord_writer_extend(tensord_writer *writer, tensord_value *steps,
                                     const tensord_array *mask, const tensord_array *priorities) {
    AUTO_MOMENT struct moment tree = {0};
    TRY(rows_moment(writer->replay->store, steps, &tree));
    const struct node *first = tree.node;
    while (!first->ndim && !is_leaf(first) && first->count) first = first->children[0];
    if (!first->ndim)
        return FAIL(TENSORD_E_MISMATCH,
                    "extend takes rows along a first dimension, and these have none");
    return add_tree(writer, tree.node, first->shape[0], mask, priorities);
}

tensord_status tensord_writer_add_leaves(tensord_writer *writer, const tensord_array *leaves,
                                         size_t count, const tensord_array *mask,
                                         const tensord_array *priorities) {
    const struct packing *packing = NULL;
    TRY(replay_packing(writer->replay, NULL, 0, &packing));
    if (!packing)
        return FAIL(TENSORD_E_VALUE,
                    "the buffer has no keys yet; give it `like`, or add a TensorDict");
    if (count != (size_t)packing->field_count)
        return FAIL(TENSORD_E_MISMATCH, "%zu leaves, where a row has %d", count,
                    packing->field_count);
    CLEANUP(steps_free) struct steps steps;
    steps_init(&steps, writer, -1);
    struct row_check check = {writer->replay->store, steps.shape.ndim, steps.shape.sizes};
    for (size_t at = 0; at < count; at++) {
        tensord_status status = rows_check_array(&check, packing->fields[at].model, &leaves[at]);
        if (status) return rows_name_leaf(status, packing->model, (int)at);
    }
    TRY(read_options(check.store, mask, priorities, &steps));
    steps.leaves = leaves;
    return add_checked(writer, &steps);
}

tensord_status tensord_writer_end_episode(tensord_writer *writer, const tensord_array *mask) {
    CLEANUP(steps_free) struct steps steps;
    steps_init(&steps, writer, -1);
    TRY(store_check_alive(writer->replay->store));
    TRY(read_mask(writer->replay->store, mask, &steps));
    lock(writer);
    tensord_status status = writer->lease ? write_steps(writer, &steps) : TENSORD_OK;
    pthread_mutex_unlock(&writer->lock);
    return status;
}
