#include "client/c/intake.h"

#include "client/c/blocks.h"
#include "client/c/derive.h"

// More than this is cheaper to stage in a block than to push through the lane.
enum { INLINE_BYTES = 24 << 10 };

struct intaker {
    tensord_store *store;
    enum intake how;
    int device;
    tensord_store *sibling; // another connection to the same daemon, which some leaves are of
    bool has_strangers;     // leaves that are not where they belong
    int64_t outside_bytes;
    struct plan *plan;
};

static int device_for(const struct intaker *intaker, const struct node *leaf) {
    return intaker->device == TENSORD_ANY_DEVICE ? leaf->device : intaker->device;
}

// Whether the intake leaves a leaf that is in the store where it is.
static bool may_share(const struct intaker *intaker, struct node *leaf) {
    if (intaker->how <= INTAKE_OWN && leaf->flags & TENSORD_READONLY) return false;
    if (intaker->how != INTAKE_PASS) return true;
    pthread_mutex_lock(&intaker->store->lock);
    bool passes = !leaf->is_refillable && blocks_are_private(intaker->store, leaf);
    pthread_mutex_unlock(&intaker->store->lock);
    return passes;
}

static bool is_stored(const struct intaker *intaker, struct node *leaf) {
    if (leaf->device != device_for(intaker, leaf)) return false;
    if (!may_share(intaker, leaf)) return false;
    if (!node_numel(leaf)) return true;
    return block_in(intaker->store, leaf->storage) &&
           (intaker->how != INTAKE_INDEX || leaf_is_contiguous(leaf));
}

static bool is_sibling(const tensord_store *store, const tensord_store *other) {
    return other && other != store && other->instance == store->instance && !other->closed;
}

// An array that a caller describes may well be one that the store gave out.
static tensord_status recognise(struct node *leaf, void *context, struct node **result) {
    struct intaker *intaker = context;
    int64_t size = dtype_size(leaf->dtype);
    int64_t span = leaf->storage ? 0 : strides_span(leaf->ndim, leaf->shape, leaf_strides(leaf));
    struct storage *block = span > 0 && (uintptr_t)leaf->data % (uintptr_t)size == 0
                                ? block_at(intaker->store, leaf->data, span * size)
                                : NULL;
    if (block) {
        tensord_status status = tree_flagged(leaf, 0, result);
        if (!status) leaf_place(*result, block, leaf->data);
        storage_unref(block);
        TRY(status);
    } else {
        *result = node_ref(leaf);
    }
    tensord_store *holder = block_holder(leaf->storage);
    if (is_sibling(intaker->store, holder)) intaker->sibling = holder;
    if (is_stored(intaker, *result)) return TENSORD_OK;
    intaker->has_strangers = true;
    if (intaker->outside_bytes <= INLINE_BYTES) intaker->outside_bytes += leaf_bytes(leaf);
    return TENSORD_OK;
}

static bool goes_inline(const struct intaker *intaker) {
    return intaker->how >= INTAKE_SEND && intaker->outside_bytes <= INLINE_BYTES;
}

// Two connections to one daemon share data the way two processes do.
static tensord_status pass_over(tensord_store *store, tensord_value *value, struct moment *moment) {
    AUTO_VALUE tensord_value *ours = NULL;
    TRY(value_pass(value, store, &ours));
    return value_moment(ours, moment);
}

static bool is_of_sibling(struct node *leaf, const void *intaker) {
    return block_in(((const struct intaker *)intaker)->sibling, leaf->storage);
}

static tensord_status take_from_sibling(struct node **leaves, const void *context) {
    const struct intaker *intaker = context;
    AUTO_VALUE tensord_value *theirs = NULL;
    AUTO_MOMENT struct moment ours = {0};
    TRY(value_new(intaker->sibling, node_ref(*leaves), &theirs));
    TRY(pass_over(intaker->store, theirs, &ours));
    node_replace(leaves, node_take(&ours.node));
    return TENSORD_OK;
}

// Replaces `*tree` by one whose leaves are this connection's wherever they are the daemon's.
static tensord_status recognise_all(struct intaker *intaker, struct node **tree) {
    do {
        struct node *known = NULL;
        if (intaker->sibling)
            TRY(tree_edit_leaves(tree, is_of_sibling, take_from_sibling, intaker));
        *intaker =
            (struct intaker){intaker->store, intaker->how, intaker->device, .plan = intaker->plan};
        TRY(tree_map(*tree, recognise, intaker, &known));
        node_replace(tree, known);
    } while (intaker->sibling);
    return TENSORD_OK;
}

// The daemon copies what is its own already, in one request, so that no write can tear it.
static bool is_for_daemon(struct node *leaf, const void *context) {
    const struct intaker *intaker = context;
    bool must_copy = intaker->how == INTAKE_COPY || !may_share(intaker, leaf);
    return must_copy && !leaf->device && !device_for(intaker, leaf) &&
           block_in(intaker->store, leaf->storage);
}

tensord_status clone_leaves(struct node **leaves, const void *store) {
    return derive_node((tensord_store *)store, leaves, &(struct step){.kind = STEP_COPY});
}

static tensord_status clone_in_daemon(struct node **leaves, const void *intaker) {
    return clone_leaves(leaves, ((const struct intaker *)intaker)->store);
}

static tensord_status copy_if_outside(struct node *leaf, void *context, struct node **result) {
    const struct intaker *intaker = context;
    bool stays = intaker->how == INTAKE_COPY
                     ? is_for_daemon(leaf, intaker) // and so a copy by now
                     : is_stored(intaker, leaf) ||
                           (goes_inline(intaker) && !leaf->device && leaf_is_contiguous(leaf));
    if (!stays) return plan_copy_to(intaker->plan, leaf, device_for(intaker, leaf), result);
    *result = node_ref(leaf);
    return TENSORD_OK;
}

tensord_status intake_tree_to(tensord_store *store, enum intake how, int device,
                              struct node **tree) {
    struct gpu_uuid exists;
    if (device != TENSORD_ANY_DEVICE && device != TENSORD_CPU) TRY(gpu_uuid_of(device, &exists));
    AUTO_PLAN struct plan plan = local_plan(store);
    struct intaker intaker = {store, how, how >= INTAKE_SEND ? TENSORD_CPU : device, .plan = &plan};
    AUTO_NODE struct node *known = node_ref(*tree);
    TRY(recognise_all(&intaker, &known));
    AUTO_NODE struct node *taken =
        how == INTAKE_COPY || intaker.has_strangers ? NULL : node_ref(known);
    if (!taken) {
        TRY(tree_edit_leaves(&known, is_for_daemon, clone_in_daemon, &intaker));
        TRY(tree_map(known, copy_if_outside, &intaker, &taken));
    }
    if (!is_leaf(taken) && !taken->weight.leaves && device != TENSORD_ANY_DEVICE) {
        TRY(branch_unshare(&taken));
        taken->weight.devices = device ? DEVICE_BIT(device) : 0;
    }
    TRY(local_place(store, &plan, goes_inline(&intaker)));
    TRY(local_run(store, &plan, on_gpu(known))); // the caller may free its own memory next
    node_replace(tree, node_take(&taken));
    return TENSORD_OK;
}

static tensord_status refuse_readonly(struct node *leaf, void *context) {
    (void)context;
    return leaf->flags & TENSORD_READONLY ? STATUS_DEFER : TENSORD_OK;
}

tensord_status intake_value_to(tensord_store *store, enum intake how, int device,
                               tensord_value *value, struct moment *moment) {
    bool passes = store && is_sibling(store, value->store);
    TRY(passes ? pass_over(store, value, moment) : value_moment(value, moment));
    if (!store) return TENSORD_OK;
    if ((passes || value->store == store) && how > INTAKE_PASS &&
        (device == TENSORD_ANY_DEVICE || device == sole_device(node_devices(moment->node))) &&
        (how != INTAKE_OWN || !tree_visit(moment->node, refuse_readonly, NULL)))
        return TENSORD_OK;
    moment_unkeep(moment);
    return intake_tree_to(store, how, device, &moment->node);
}

bool tensord_owns(tensord_store *store, const tensord_array *array) {
    AUTO_NODE struct node *leaf = NULL;
    AUTO_NODE struct node *known = NULL;
    return !leaf_of(array, &leaf) &&
           !recognise(leaf, &(struct intaker){store, INTAKE_SHARE}, &known) && known->storage;
}
