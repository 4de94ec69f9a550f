// The key tree. A node is a leaf, a dict or a lazy stack, and is counted.
//
// A node that is shared never changes, so holding one names a version for good. Invariants, which
// the constructors enforce:
//  - every batched entry of a dict starts with the dict's batch size;
//  - the members of a lazy stack are dicts or lazy stacks whose batch size is the stack's without
//    `stack_dim`;
//  - no tree is past the limits in tensord_types.h.
#pragma once

#include "tensor/dtype.h"
#include "tensor/keys.h"
#include "tensor/layout.h"

// The memory under leaves. Whoever provides it embeds this as the first member of its own record.
struct storage {
    atomic_int refs;
    char *data;
    int64_t size;
    void (*destroy)(struct storage *storage);
    int device;
};

#define DEVICE_BIT(device) (UINT64_C(1) << (device))

// What a subtree counts against the limits, and where it is.
struct weight {
    int leaves, entries, depth;
    uint64_t
        devices; // a DEVICE_BIT for each that has a leaf; without leaves, for where they are to go
};

struct node {
    atomic_int refs;
    tensord_kind kind;
    int ndim;
    union {
        struct {
            tensord_dtype dtype;
            unsigned flags;
            int device;
            bool is_refillable;      // a view, or zeros to fill; a queue copies such a leaf
            struct storage *storage; // NULL if empty, not placed yet, or in the caller's memory
            char *data;
        };
        struct {
            int count, capacity, stack_dim;
            int vacated; // the places before `children` in its allocation, which removals have left
            struct weight weight;
            uint64_t identity; // the same in every version of one dict, in every process
            struct keys *keys;
            struct node **children;
        };
    };
    int64_t shape[]; // or the batch size; a leaf's strides follow
};

struct node_list {
    int count, capacity;
    struct node **nodes;
};

static inline struct storage *storage_ref(struct storage *storage) {
    if (storage) atomic_fetch_add_explicit(&storage->refs, 1, memory_order_relaxed);
    return storage;
}

static inline void storage_unref(struct storage *storage) {
    if (storage && atomic_fetch_sub_explicit(&storage->refs, 1, memory_order_acq_rel) == 1)
        storage->destroy(storage);
}

// Private memory, for data that travels inside a message. NULL if there is none.
struct storage *storage_on_heap(int64_t size);

static inline struct node *node_ref(struct node *node) {
    atomic_fetch_add_explicit(&node->refs, 1, memory_order_relaxed);
    return node;
}
void node_unref(struct node *node);

#define AUTO_NODE CLEANUP(node_drop)
static inline void node_drop(struct node **node) {
    if (*node) node_unref(*node);
}

// Moves a reference out of an AUTO_NODE variable.
static inline struct node *node_take(struct node **node) {
    struct node *taken = *node;
    *node = NULL;
    return taken;
}

// Releases `*slot` and gives it `node`'s reference.
static inline void node_replace(struct node **slot, struct node *node) {
    node_drop(slot);
    *slot = node;
}

static inline bool is_leaf(const struct node *node) { return node->kind == TENSORD_LEAF; }
static inline bool is_lazy(const struct node *node) { return node->kind == TENSORD_LAZY_STACK; }
static inline bool is_unbatched(const struct node *node) {
    return is_leaf(node) && (node->flags & TENSORD_UNBATCHED);
}
static inline int64_t node_numel(const struct node *node) {
    return shape_numel(node->ndim, node->shape);
}
static inline bool starts_with(const struct node *node, int ndim, const int64_t *sizes) {
    return node->ndim >= ndim && shape_equal(ndim, node->shape, sizes);
}
static inline bool has_shape(const struct node *node, int ndim, const int64_t *sizes) {
    return node->ndim == ndim && shape_equal(ndim, node->shape, sizes);
}
static inline uint64_t node_devices(const struct node *node) {
    return is_leaf(node) ? DEVICE_BIT(node->device) : node->weight.devices;
}
static inline bool on_host(const struct node *node) {
    return node_devices(node) & DEVICE_BIT(TENSORD_CPU);
}
static inline bool on_gpu(const struct node *node) {
    return node_devices(node) > DEVICE_BIT(TENSORD_CPU);
}
// TENSORD_ANY_DEVICE if there are several. A tree without leaves is on the CPU.
static inline int sole_device(uint64_t devices) {
    if (devices & (devices - 1)) return TENSORD_ANY_DEVICE;
    return devices ? __builtin_ctzll(devices) : TENSORD_CPU;
}
#define NODE_SHAPE(node) SHAPE((node)->ndim, (node)->shape)

// A leaf with no memory yet. NULL strides are contiguous.
tensord_status leaf_new(tensord_dtype dtype, int ndim, const int64_t *shape, const int64_t *strides,
                        struct node **leaf);
// Gives a new leaf its memory. An empty leaf keeps nothing alive.
void leaf_place(struct node *leaf, struct storage *storage, char *data);
// A leaf on the memory that `layout` describes.
tensord_status leaf_from_layout(const struct layout *layout, struct node **leaf);
// A leaf that reads as zeros and takes no memory, as the source of a fill.
tensord_status leaf_zeros(tensord_dtype dtype, int device, const struct shape *shape,
                          struct node **leaf);
// The device that `data` points into, which for leaf_zeros is always the CPU.
int leaf_memory(const struct node *leaf);

static inline const int64_t *leaf_strides(const struct node *leaf) {
    return leaf->shape + leaf->ndim;
}
static inline int64_t leaf_bytes(const struct node *leaf) {
    return node_numel(leaf) * dtype_size(leaf->dtype);
}
static inline bool leaf_is_contiguous(const struct node *leaf) {
    return strides_are_contiguous(leaf->ndim, leaf->shape, leaf_strides(leaf));
}

// A branch's layout is its batch size, with strides of 0.
void layout_of(struct node *node, struct layout *layout);

// Makes identities differ from those of other processes.
void node_seed_identities(uint64_t seed);

// An empty dict. With `keys`, which it shares, branch_add must follow for each in order.
tensord_status dict_new(int ndim, const int64_t *batch_size, struct keys *keys, struct node **dict);
// A lazy stack; branch_add must follow for each member.
tensord_status lazy_new(int ndim, const int64_t *batch_size, int stack_dim, struct node **lazy);
// A branch with `model`'s kind, keys and identity, to be filled by branch_add.
tensord_status branch_like(const struct node *model, struct node **branch);
// Takes over the reference to `child`, even on failure.
tensord_status branch_add(struct node *branch, struct node *child);
// The key of a dict's child; NULL in a lazy stack.
static inline const char *branch_key(const struct node *branch, int position) {
    return branch->keys ? keys_at(branch->keys, position) : NULL;
}

// Makes `*branch` safe to change, by replacing it with a shallow copy if it is shared.
tensord_status branch_unshare(struct node **branch);
// Gives `*branch` a new identity, so that it is no version of any other.
tensord_status branch_renew(struct node **branch);
// Accounts for an entry that used to weigh `before` and has been changed in place.
void dict_reweigh(struct node *dict, struct weight before, const struct node *child);
struct weight node_weight(const struct node *node);
tensord_status weight_check(struct weight weight);

// Borrowed; NULL if absent.
struct node *dict_find(const struct node *dict, const char *key);
// These unshare `*dict`, and change nothing if they fail.
tensord_status dict_put(struct node **dict, const char *key, struct node *child);
tensord_status dict_remove(struct node **dict, int position);
// To a key that is new. The entry moves to the end.
tensord_status dict_rename(struct node **dict, int position, const char *key);

// Calls `visit` on each leaf, until one fails.
typedef tensord_status leaf_visitor(struct node *leaf, void *context);
tensord_status tree_visit(struct node *tree, leaf_visitor *visit, void *context);
// The same tree with each leaf replaced by what `map` gives.
typedef tensord_status leaf_mapper(struct node *leaf, void *context, struct node **mapped);
tensord_status tree_map(struct node *tree, leaf_mapper *map, void *context, struct node **mapped);
// The same tree with `flags` added to each leaf.
tensord_status tree_flagged(struct node *tree, unsigned flags, struct node **flagged);

#define AUTO_LIST CLEANUP(node_list_free)
// Takes over the reference to `node`, even on failure.
tensord_status node_list_add(struct node_list *list, struct node *node);
void node_list_free(struct node_list *list);
