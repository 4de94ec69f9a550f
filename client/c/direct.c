#include "client/c/direct.h"

#include "client/c/blocks.h"
#include "client/c/local.h"

// Beyond this a round trip no longer shows, and the daemon's workers share the CPUs out better.
enum { MOST_BYTES = 32 << 20, MOST_COST = 256 << 20 };
// Planning keeps the runtime waiting, takes heap that no budget guards here, and is wasted if the
// result turns out too large.
enum { MOST_INDEX_BYTES = 4 << 20, MOST_ENTRIES = 1 << 16 };

// The writes to what a step reads, as the board has them at one moment.
struct writes {
    tensord_store *store;
    const struct storage *last;
    uint64_t sum; // of words that only grow while no write is under way
    bool is_under_way;
};

static tensord_status note_writes(struct node *leaf, void *context) {
    struct writes *writes = context;
    const struct held_block *block = block_in(writes->store, leaf->storage);
    if (!block || leaf->storage == writes->last) return TENSORD_OK;
    uint64_t word = writes->store->board[block->board_word];
    writes->last = leaf->storage;
    writes->sum += word;
    writes->is_under_way |= word % WRITE_ENDED != 0;
    return TENSORD_OK;
}

static struct writes writes_to(tensord_store *store, const struct node_list *sources,
                               const struct index *index) {
    struct writes writes = {store};
    for (int at = 0; at < sources->count; at++)
        tree_visit(sources->nodes[at], note_writes, &writes);
    for (int at = 0; at < index->count; at++)
        if (index->items[at].array) note_writes(index->items[at].array, &writes);
    return writes;
}

// The planner reads an index where it is. One that lies in the store can be written to as well.
static bool locate_index(tensord_store *store, const struct index *index) {
    int64_t combinations = 1; // as many as broadcasting can give
    const struct node *last = NULL;
    for (int at = 0; at < index->count; at++) {
        struct node *array = index->items[at].array;
        if (!array) continue;
        if (array->device || leaf_bytes(array) > MOST_INDEX_BYTES || !leaf_is_contiguous(array) ||
            (uintptr_t)array->data % (uintptr_t)dtype_size(array->dtype))
            return false;
        bool is_paired =
            last && last->dtype == array->dtype && has_shape(last, array->ndim, array->shape);
        if (!is_paired && (combinations *= node_numel(array)) > MOST_INDEX_BYTES) return false;
        last = array;
        if (array->storage || !node_numel(array)) continue;
        struct storage *block = block_at(store, array->data, leaf_bytes(array));
        if (block) leaf_place(array, block, array->data);
        storage_unref(block);
    }
    return true;
}

// A write that was interrupted still happens, and what follows it must see it.
static bool has_abandoned_write(const tensord_store *store) {
    const struct call *call = store->calls;
    while (call && (call->op != OP_ASSIGN || call->state != CALL_ABANDONED)) call = call->next;
    return call;
}

// Keeps this process's other threads from writing to private memory, which the board would miss.
static bool begin_reading(tensord_store *store) {
    pthread_mutex_lock(&store->lock);
    bool may_read = !store->writing && !has_abandoned_write(store) && store_seems_served(store);
    store->readers += may_read;
    pthread_mutex_unlock(&store->lock);
    return may_read;
}

static void end_reading(tensord_store *store, int generation, int64_t rows) {
    pthread_mutex_lock(&store->lock);
    if (generation == store->generation) store->readers--; // or a hook has forked meanwhile
    if (store->channel.shelf) store->channel.shelf->rows += (uint64_t)rows;
    pthread_mutex_unlock(&store->lock);
}

static tensord_status refuse_view(struct node *leaf, void *context) {
    (void)context;
    return leaf->data && node_numel(leaf) ? STATUS_DEFER : TENSORD_OK;
}

static tensord_status run(tensord_store *store, const struct node_list *sources,
                          const struct step *step, struct node_list *results) {
    struct writes before = writes_to(store, sources, &step->index);
    if (before.is_under_way) return STATUS_DEFER;
    AUTO_PLAN struct plan plan = local_plan(store);
    plan.allowance = MOST_COST;
    tensord_status status = step_apply(step, sources, &plan, results);
    // A write may have shown the planner a bad index, so the daemon has the last word.
    if (status) return status == TENSORD_E_NOMEM ? status : STATUS_DEFER;
    if (plan.bytes > MOST_BYTES) return STATUS_DEFER;
    TRY(tree_visit(results->nodes[0], refuse_view, NULL));
    TRY(local_place(store, &plan, false));
    TRY(local_run(store, &plan, false));
#ifndef __SANITIZE_THREAD__ // which refuses fences
    atomic_thread_fence(memory_order_acquire);
#endif
    struct writes after = writes_to(store, sources, &step->index);
    return after.is_under_way || after.sum != before.sum ? STATUS_DEFER : TENSORD_OK;
}

tensord_status derive_directly(tensord_store *store, const struct moment *sources, size_t count,
                               const struct step *step, tensord_value **result) {
    if (!store) return STATUS_DEFER;
    AUTO_FREE struct node **nodes = malloc(count * sizeof(struct node *));
    if (!nodes) return FAIL_NOMEM();
    int64_t entries = 0;
    for (size_t at = 0; at < count; at++) {
        nodes[at] = sources[at].node;
        entries += node_weight(nodes[at]).entries;
        if (on_gpu(nodes[at]) || entries > MOST_ENTRIES) return STATUS_DEFER;
    }
    if (!locate_index(store, &step->index)) return STATUS_DEFER;
    TRY(board_ensure(store));
    int generation = store->generation;
    if (!begin_reading(store)) return STATUS_DEFER;
    AUTO_LIST struct node_list results = {0};
    tensord_status status = run(store, &(struct node_list){(int)count, 0, nodes}, step, &results);
    struct node *made = status ? NULL : results.nodes[0];
    end_reading(store, generation, !made ? 0 : made->ndim ? made->shape[0] : 1);
    return made ? value_new(store, node_ref(made), result) : status;
}
