#include "client/c/device.h"

#include "client/c/intake.h"
#include "client/c/reaper.h"
#include "shm/host.h"

// An empty leaf on the host that takes another's place, so that a step moves none of its bytes.
static tensord_status hollow_out(struct node *leaf, struct node **hollow) {
    struct shape shape;
    TRY(shape_splice(leaf->ndim, leaf->shape, leaf->ndim, 0, &(struct shape){1, {0}}, &shape));
    TRY(leaf_zeros(leaf->dtype, TENSORD_CPU, &shape, hollow));
    (*hollow)->flags = leaf->flags;
    return TENSORD_OK;
}

static tensord_status keep_side(struct node *leaf, void *keeps_gpu, struct node **result) {
    if ((leaf->device != TENSORD_CPU) != *(bool *)keeps_gpu) return hollow_out(leaf, result);
    *result = node_ref(leaf);
    return TENSORD_OK;
}

static tensord_status one_side(const struct moment *sources, size_t count, bool keeps_gpu,
                               struct node_list *trees) {
    for (size_t at = 0; at < count; at++) {
        struct node *tree = sources[at].node;
        if (keeps_gpu && !on_host(tree)) node_ref(tree);
        else TRY(tree_map(tree, keep_side, &keeps_gpu, &tree));
        TRY(node_list_add(trees, tree));
    }
    return TENSORD_OK;
}

// Puts together the two results of one step.
static tensord_status zip(struct node *from_gpu, struct node *from_host, struct node **whole) {
    if (from_gpu->kind != from_host->kind ||
        (!is_leaf(from_gpu) && from_gpu->count != from_host->count))
        return FAIL(TENSORD_E_MISMATCH, "the parts have one key on different devices");
    if (is_leaf(from_gpu)) {
        *whole = node_ref(from_gpu->device ? from_gpu : from_host);
        return TENSORD_OK;
    }
    AUTO_NODE struct node *branch = NULL;
    TRY(branch_like(from_gpu, &branch));
    for (int at = 0; at < from_gpu->count; at++) {
        struct node *child = NULL;
        TRY_UNDER(branch_key(branch, at),
                  zip(from_gpu->children[at], from_host->children[at], &child));
        TRY(branch_add(branch, child));
    }
    *whole = node_take(&branch);
    return TENSORD_OK;
}

// Host leaves still go to the daemon, so that no write can tear them.
static tensord_status add_host_side(tensord_store *store, const struct moment *sources,
                                    size_t count, const struct step *step, host_deriver *derive,
                                    struct node **result) {
    AUTO_LIST struct node_list trees = {0};
    AUTO_FREE struct moment *hollowed = calloc(count, sizeof *hollowed);
    if (!hollowed) return FAIL_NOMEM();
    TRY(one_side(sources, count, false, &trees));
    for (size_t at = 0; at < count; at++) hollowed[at].node = trees.nodes[at];
    AUTO_VALUE tensord_value *from_host = NULL;
    struct node *whole = NULL;
    TRY(derive(store, hollowed, count, step, &from_host));
    TRY(zip(*result, from_host->node, &whole));
    node_replace(result, whole);
    return TENSORD_OK;
}

tensord_status derive_on_device(tensord_store *store, const struct moment *sources, size_t count,
                                const struct step *step, host_deriver *derive,
                                tensord_value **result) {
    AUTO_LIST struct node_list trees = {0};
    AUTO_LIST struct node_list results = {0};
    AUTO_PLAN struct plan plan = local_plan(store);
    TRY(one_side(sources, count, true, &trees));
    TRY(step_apply(step, &trees, &plan, &results));
    TRY(local_place(store, &plan, false));
    TRY(local_run(store, &plan, false));
    bool is_mixed = false;
    for (size_t at = 0; at < count; at++) is_mixed |= on_host(sources[at].node);
    if (is_mixed) TRY(add_host_side(store, sources, count, step, derive, &results.nodes[0]));
    return value_new(store, node_ref(results.nodes[0]), result);
}

tensord_status device_move(tensord_value *value, int device, tree_mover *move,
                           tensord_value **result) {
    static const char *const followers[] = {"weights", "mask"};
    AUTO_MOMENT struct moment tree = {0};
    AUTO_NODE struct node *extras = value->extras ? node_ref(value->extras) : NULL;
    TRY(value_moment(value, &tree));
    TRY(move(value->store, device, &tree.node));
    for (size_t at = 0; extras && at < sizeof followers / sizeof *followers; at++) {
        struct node *found = dict_find(extras, followers[at]);
        if (!found || found->device == device) continue;
        AUTO_NODE struct node *leaf = node_ref(found);
        TRY(move(value->store, device, &leaf));
        TRY(dict_put(&extras, followers[at], leaf));
    }
    TRY(value_new(value->store, node_take(&tree.node), result));
    (*result)->extras = node_take(&extras);
    (*result)->is_sample = value->is_sample;
    return TENSORD_OK;
}

static tensord_status move_now(tensord_store *store, int device, struct node **tree) {
    return intake_tree_to(store, INTAKE_SHARE, device, tree);
}

tensord_status tensord_to(tensord_value *value, int device, tensord_value **result) {
    if (!value->store) return FAIL(TENSORD_E_VALUE, "only data that is in a store can be moved");
    return device_move(value, device, move_now, result);
}

tensord_status tensord_array_ready(const tensord_array *array, void *stream) {
    return array->device ? gpu_follow(array->device, stream) : TENSORD_OK;
}

struct placing {
    tensord_store *store;
    int device;
    struct plan *plan;
};

// Memory is pinned by the page, and a block smaller than one shares it with others. A read-only
// leaf would reach torch through another mapping than the one that is pinned.
static tensord_status move_if_small(struct node *leaf, void *context, struct node **result) {
    struct placing *placing = context;
    const struct held_block *block = block_in(placing->store, leaf->storage);
    if (block && !leaf->device &&
        (block->storage.size < host_page_size() || leaf->flags & TENSORD_READONLY))
        return plan_clone(leaf, placing->plan, result);
    *result = node_ref(leaf);
    return TENSORD_OK;
}

static tensord_status pin_leaf(struct node *leaf, void *context) {
    const struct placing *placing = context;
    struct held_block *block = block_in(placing->store, leaf->storage);
    int none = 0;
    if (!block || leaf->device || block->storage.size < host_page_size() ||
        !atomic_compare_exchange_strong(&block->pinned_by, &none, placing->device))
        return TENSORD_OK;
    // An earlier hold on the same block may still be pinned, and waiting for the reaper.
    if (block->is_published) reaper_catch_up(placing->store, true);
    void *paused = runtime_pause();
    tensord_status status = gpu_pin(placing->device, block->storage.data, block->storage.size);
    runtime_resume(paused);
    if (status) block->pinned_by = 0;
    return status;
}

tensord_status tensord_pin_memory(tensord_value *value, int device, tensord_value **result) {
    if (!value->store) return FAIL(TENSORD_E_VALUE, "only data that is in a store can be pinned");
    struct gpu_uuid exists;
    TRY(gpu_uuid_of(device, &exists));
    AUTO_MOMENT struct moment tree = {0};
    AUTO_NODE struct node *pinned = NULL;
    AUTO_PLAN struct plan plan = local_plan(value->store);
    struct placing placing = {value->store, device, &plan};
    TRY(value_moment(value, &tree));
    TRY(tree_map(tree.node, move_if_small, &placing, &pinned));
    for (int at = 0; at < plan.block_count; at++)
        if (plan.block_sizes[at] < host_page_size()) plan.block_sizes[at] = host_page_size();
    TRY(local_place(value->store, &plan, false));
    TRY(local_run(value->store, &plan, false));
    TRY(tree_visit(pinned, pin_leaf, &placing));
    TRY(value_new(value->store, node_take(&pinned), result));
    if (value->extras) (*result)->extras = node_ref(value->extras);
    (*result)->is_sample = value->is_sample;
    return TENSORD_OK;
}

static tensord_status plan_move(struct node *leaf, void *context, struct node **moved) {
    struct placing *placing = context;
    if (leaf->device != placing->device)
        return plan_copy_to(placing->plan, leaf, placing->device, moved);
    *moved = node_ref(leaf);
    return TENSORD_OK;
}

// Below this size, the driver copies to its own pinned buffer sooner than it could pin and unpin.
static tensord_status pin_if_large(struct node *leaf, void *placing) {
    enum { WORTH_PINNING = 1 << 20 };
    return leaf_bytes(leaf) < WORTH_PINNING ? TENSORD_OK : pin_leaf(leaf, placing);
}

// The pinned blocks outlast the copies, since the reaper waits for those before it lets go.
tensord_status device_start_upload(tensord_store *store, int device, struct node **tree) {
    AUTO_PLAN struct plan plan = local_plan(store);
    AUTO_NODE struct node *moved = NULL;
    TRY(tree_map(*tree, plan_move, &(struct placing){store, device, &plan}, &moved));
    TRY(tree_visit(*tree, pin_if_large, &(struct placing){store, device}));
    TRY(local_place(store, &plan, false));
    TRY(local_start_uploads(store, &plan));
    node_replace(tree, node_take(&moved));
    return TENSORD_OK;
}
