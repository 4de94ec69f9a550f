#include "tensor/node.h"

#include <stdalign.h>
#include <string.h>

// Where empty leaves point, and what leaf_zeros reads. Never written.
static alignas(256) char zeros[16];

static atomic_uint_fast64_t next_identity = 1;

static void heap_destroy(struct storage *storage) { free(storage); }

struct storage *storage_on_heap(int64_t size) {
    struct heap_storage {
        struct storage storage;
        alignas(max_align_t) char data[];
    } *heap = malloc(sizeof *heap + (size_t)size);
    if (!heap) return NULL;
    heap->storage = (struct storage){1, heap->data, size, heap_destroy};
    return &heap->storage;
}

static void free_children(struct node *branch) {
    if (branch->children) free(branch->children - branch->vacated);
}

void node_unref(struct node *node) {
    // Nobody can add to the last reference, so that one needs no locked instruction.
    if (atomic_load_explicit(&node->refs, memory_order_acquire) > 1 &&
        atomic_fetch_sub_explicit(&node->refs, 1, memory_order_acq_rel) > 1)
        return;
    if (is_leaf(node)) {
        storage_unref(node->storage);
    } else {
        for (int at = 0; at < node->count; at++) node_unref(node->children[at]);
        keys_unref(node->keys);
        free_children(node);
    }
    free(node);
}

static tensord_status node_new(tensord_kind kind, int ndim, const int64_t *shape,
                               struct node **out) {
    TRY(shape_check(ndim, shape));
    struct node *node = malloc(sizeof *node + 2 * (size_t)ndim * sizeof *shape);
    if (!node) return FAIL_NOMEM();
    memset(node, 0, sizeof *node);
    atomic_init(&node->refs, 1);
    node->kind = kind;
    node->ndim = ndim;
    for (int dim = 0; dim < ndim; dim++) node->shape[dim] = shape[dim];
    *out = node;
    return TENSORD_OK;
}

tensord_status leaf_new(tensord_dtype dtype, int ndim, const int64_t *shape, const int64_t *strides,
                        struct node **leaf) {
    TRY(node_new(TENSORD_LEAF, ndim, shape, leaf));
    int64_t *own = (*leaf)->shape + ndim;
    if (!strides || !shape_numel(ndim, shape)) strides_contiguous(ndim, shape, own);
    else
        for (int dim = 0; dim < ndim; dim++) own[dim] = strides[dim];
    (*leaf)->dtype = dtype;
    (*leaf)->data = zeros;
    return TENSORD_OK;
}

void leaf_place(struct node *leaf, struct storage *storage, char *data) {
    if (!node_numel(leaf)) return;
    if (storage) leaf->device = storage->device;
    leaf->storage = storage_ref(storage);
    leaf->data = data;
}

tensord_status leaf_from_layout(const struct layout *layout, struct node **leaf) {
    const struct node *base = layout->leaf;
    TRY(leaf_new(base->dtype, layout->ndim, layout->shape, layout->strides, leaf));
    (*leaf)->flags = base->flags;
    (*leaf)->device = base->device;
    (*leaf)->is_refillable = true;
    if (node_numel(*leaf))
        leaf_place(*leaf, base->storage, base->data + layout->offset * dtype_size(base->dtype));
    return TENSORD_OK;
}

tensord_status leaf_zeros(tensord_dtype dtype, int device, const struct shape *shape,
                          struct node **leaf) {
    static const int64_t still[TENSORD_MAX_DIMS];
    TRY(leaf_new(dtype, shape->ndim, shape->sizes, still, leaf));
    (*leaf)->device = device;
    return TENSORD_OK;
}

int leaf_memory(const struct node *leaf) {
    return leaf->data == zeros ? TENSORD_CPU : leaf->device;
}

void layout_of(struct node *node, struct layout *layout) {
    layout->leaf = node;
    layout->offset = 0;
    layout->ndim = node->ndim;
    for (int dim = 0; dim < node->ndim; dim++) {
        layout->shape[dim] = node->shape[dim];
        layout->strides[dim] = is_leaf(node) ? leaf_strides(node)[dim] : 0;
    }
}

void node_seed_identities(uint64_t seed) { next_identity = seed; }

static int capacity_for(int needed, int count) {
    return needed > 2 * count ? needed : 2 * count + 6;
}

static tensord_status reserve_children(struct node *branch, int needed) {
    if (needed <= branch->capacity) return TENSORD_OK;
    int capacity = capacity_for(needed, branch->count);
    struct node **children = malloc((size_t)capacity * sizeof(struct node *));
    if (!children) return FAIL_NOMEM();
    for (int at = 0; at < branch->count; at++) children[at] = branch->children[at];
    free_children(branch);
    branch->children = children;
    branch->capacity = capacity;
    branch->vacated = 0;
    return TENSORD_OK;
}

tensord_status dict_new(int ndim, const int64_t *batch_size, struct keys *keys,
                        struct node **dict) {
    AUTO_NODE struct node *made = NULL;
    TRY(node_new(TENSORD_DICT, ndim, batch_size, &made));
    made->identity = atomic_fetch_add_explicit(&next_identity, 1, memory_order_relaxed);
    made->keys = keys_ref(keys);
    if (keys) TRY(reserve_children(made, keys->count));
    *dict = node_take(&made);
    return TENSORD_OK;
}

tensord_status lazy_new(int ndim, const int64_t *batch_size, int stack_dim, struct node **lazy) {
    if (batch_size[stack_dim] > TENSORD_MAX_LEAVES)
        return FAIL(TENSORD_E_LIMIT, "a lazy stack of batch size %s; the limit is %d members",
                    SHAPE(ndim, batch_size), TENSORD_MAX_LEAVES);
    TRY(dict_new(ndim, batch_size, NULL, lazy));
    (*lazy)->kind = TENSORD_LAZY_STACK;
    (*lazy)->stack_dim = stack_dim;
    return TENSORD_OK;
}

tensord_status branch_like(const struct node *model, struct node **branch) {
    TRY(dict_new(model->ndim, model->shape, model->keys, branch));
    (*branch)->kind = model->kind;
    (*branch)->stack_dim = model->stack_dim;
    (*branch)->identity = model->identity;
    if (!model->weight.leaves) (*branch)->weight.devices = model->weight.devices;
    return TENSORD_OK;
}

struct weight node_weight(const struct node *node) {
    if (is_leaf(node)) return (struct weight){1, 1, 0, DEVICE_BIT(node->device)};
    struct weight weight = node->weight;
    weight.entries++;
    return weight;
}

tensord_status weight_check(struct weight weight) {
    if (weight.depth > TENSORD_MAX_DEPTH)
        return FAIL(TENSORD_E_LIMIT, "nested too deeply; the limit is %d levels",
                    TENSORD_MAX_DEPTH);
    if (weight.leaves > TENSORD_MAX_LEAVES)
        return FAIL(TENSORD_E_LIMIT, "too many leaves; the limit is %d", TENSORD_MAX_LEAVES);
    if (weight.entries > TENSORD_MAX_ENTRIES)
        return FAIL(TENSORD_E_LIMIT, "too many entries in all; the limit is %d",
                    TENSORD_MAX_ENTRIES);
    return TENSORD_OK;
}

// What `branch` weighs once a child of weight `before` weighs `after`. Maxima only grow here.
static struct weight exchanged(const struct node *branch, struct weight before,
                               struct weight after) {
    struct weight weight = branch->weight;
    weight.entries += after.entries - before.entries;
    weight.devices |= after.devices;
    if (!is_lazy(branch)) weight.leaves += after.leaves - before.leaves;
    else if (after.leaves > weight.leaves) weight.leaves = after.leaves;
    if (after.depth >= weight.depth) weight.depth = after.depth + 1;
    return weight;
}

// Brings the maxima down after the loss of an entry. Most often, the first of the others is as deep
// and on the same devices, and nothing changes.
static void recount_maxima(struct node *dict, struct weight lost) {
    int depth = lost.depth + 1 < dict->weight.depth ? dict->weight.depth : 0;
    uint64_t devices = dict->weight.leaves ? dict->weight.devices & ~lost.devices : 0;
    for (int at = 0; at < dict->count; at++) {
        if (depth == dict->weight.depth && devices == dict->weight.devices) return;
        struct weight entry = node_weight(dict->children[at]);
        if (entry.depth >= depth) depth = entry.depth + 1;
        devices |= entry.devices;
    }
    dict->weight.depth = depth;
    dict->weight.devices = devices;
}

void dict_reweigh(struct node *dict, struct weight before, const struct node *child) {
    struct weight after = node_weight(child);
    dict->weight = exchanged(dict, before, after);
    if (after.depth < before.depth || before.devices & ~after.devices) recount_maxima(dict, before);
}

static bool is_member_of(const struct node *member, const struct node *lazy) {
    int dim = lazy->stack_dim;
    return !is_leaf(member) && member->ndim == lazy->ndim - 1 &&
           shape_equal(dim, member->shape, lazy->shape) &&
           shape_equal(member->ndim - dim, member->shape + dim, lazy->shape + dim + 1);
}

static tensord_status child_check(const struct node *branch, const struct node *child) {
    if (is_lazy(branch)) {
        if (is_member_of(child, branch)) return TENSORD_OK;
        return FAIL(TENSORD_E_MISMATCH, "batch size %s does not fit a stack of %s on dimension %d",
                    NODE_SHAPE(child), NODE_SHAPE(branch), branch->stack_dim);
    }
    if (starts_with(child, branch->ndim, branch->shape) || is_unbatched(child)) return TENSORD_OK;
    return FAIL(TENSORD_E_MISMATCH, "shape %s does not start with the batch size %s",
                NODE_SHAPE(child), NODE_SHAPE(branch));
}

tensord_status branch_add(struct node *branch, struct node *child) {
    AUTO_NODE struct node *owned = child;
    struct weight weight = exchanged(branch, (struct weight){0}, node_weight(child));
    TRY_UNDER(branch_key(branch, branch->count), child_check(branch, child));
    TRY(weight_check(weight));
    TRY(reserve_children(branch, branch->count + 1));
    branch->children[branch->count++] = node_take(&owned);
    branch->weight = weight;
    return TENSORD_OK;
}

tensord_status branch_unshare(struct node **branch) {
    const struct node *shared = *branch;
    if (shared->refs == 1) return TENSORD_OK;
    AUTO_NODE struct node *copy = NULL;
    TRY(branch_like(shared, &copy));
    TRY(reserve_children(copy, shared->count));
    for (int at = 0; at < shared->count; at++) copy->children[at] = node_ref(shared->children[at]);
    copy->count = shared->count;
    copy->weight = shared->weight;
    node_replace(branch, node_take(&copy));
    return TENSORD_OK;
}

tensord_status branch_renew(struct node **branch) {
    TRY(branch_unshare(branch));
    (*branch)->identity = atomic_fetch_add_explicit(&next_identity, 1, memory_order_relaxed);
    return TENSORD_OK;
}

struct node *dict_find(const struct node *dict, const char *key) {
    int position = keys_find(dict->keys, key, strlen(key));
    return position < 0 ? NULL : dict->children[position];
}

tensord_status dict_put(struct node **dict, const char *key, struct node *child) {
    size_t length = strlen(key);
    int position = keys_find((*dict)->keys, key, length);
    struct weight before = {0};
    if (position >= 0) before = node_weight((*dict)->children[position]);
    TRY_UNDER(key, child_check(*dict, child));
    TRY_UNDER(key, weight_check(exchanged(*dict, before, node_weight(child))));
    AUTO_NODE struct node *owned = node_ref(child); // first, in case the child is the dict itself
    TRY(branch_unshare(dict));
    struct node *own = *dict;
    if (position < 0) {
        TRY(reserve_children(own, own->count + 1));
        TRY(keys_append(&own->keys, key, length));
        position = own->count++;
        own->children[position] = NULL;
    }
    node_replace(&own->children[position], node_take(&owned));
    dict_reweigh(own, before, child);
    return TENSORD_OK;
}

// Closes the gap from its nearer end.
static struct node *take_child(struct node *dict, int position) {
    struct node **children = dict->children;
    struct node *taken = children[position];
    int after = --dict->count - position;
    if (position < after) {
        memmove(++dict->children, children, (size_t)position * sizeof(struct node *));
        dict->vacated++;
        dict->capacity--;
    } else {
        memmove(children + position, children + position + 1,
                (size_t)after * sizeof(struct node *));
    }
    return taken;
}

tensord_status dict_remove(struct node **dict, int position) {
    TRY(branch_unshare(dict));
    struct node *own = *dict;
    TRY(keys_remove(&own->keys, position));
    AUTO_NODE struct node *removed = take_child(own, position);
    own->weight = exchanged(own, node_weight(removed), (struct weight){0});
    recount_maxima(own, node_weight(removed));
    return TENSORD_OK;
}

tensord_status dict_rename(struct node **dict, int position, const char *key) {
    TRY(branch_unshare(dict));
    struct node *own = *dict;
    TRY(reserve_children(own, own->count + 1));
    TRY(keys_append(&own->keys, key, strlen(key)));
    TRY(keys_remove(&own->keys, position)); // cannot fail, as the table is unshared by now
    struct node *child = take_child(own, position);
    own->children[own->count++] = child;
    return TENSORD_OK;
}

tensord_status tree_visit(struct node *tree, leaf_visitor *visit, void *context) {
    if (is_leaf(tree)) return visit(tree, context);
    for (int at = 0; at < tree->count; at++)
        TRY_UNDER(branch_key(tree, at), tree_visit(tree->children[at], visit, context));
    return TENSORD_OK;
}

tensord_status tree_map(struct node *tree, leaf_mapper *map, void *context, struct node **mapped) {
    if (is_leaf(tree)) return map(tree, context, mapped);
    AUTO_NODE struct node *branch = NULL;
    TRY(branch_like(tree, &branch));
    for (int at = 0; at < tree->count; at++) {
        struct node *child = NULL;
        TRY_UNDER(branch_key(tree, at), tree_map(tree->children[at], map, context, &child));
        TRY(branch_add(branch, child));
    }
    *mapped = node_take(&branch);
    return TENSORD_OK;
}

static tensord_status add_flags(struct node *leaf, void *flags, struct node **flagged) {
    struct layout layout;
    layout_of(leaf, &layout);
    TRY(leaf_from_layout(&layout, flagged));
    (*flagged)->flags |= *(unsigned *)flags;
    return TENSORD_OK;
}

tensord_status tree_flagged(struct node *tree, unsigned flags, struct node **flagged) {
    return tree_map(tree, add_flags, &flags, flagged);
}

tensord_status node_list_add(struct node_list *list, struct node *node) {
    AUTO_NODE struct node *owned = node;
    if (list->count == list->capacity) {
        int capacity = capacity_for(list->count + 1, list->count);
        struct node **grown = realloc(list->nodes, (size_t)capacity * sizeof(struct node *));
        if (!grown) return FAIL_NOMEM();
        list->nodes = grown;
        list->capacity = capacity;
    }
    list->nodes[list->count++] = node_take(&owned);
    return TENSORD_OK;
}

void node_list_free(struct node_list *list) {
    for (int at = 0; at < list->count; at++) node_unref(list->nodes[at]);
    free(list->nodes);
    *list = (struct node_list){0};
}
