// Handles. A value is a variable that holds one version of a key tree.
//
// A root value owns its tree. An attached one follows a record in the daemon. A nested one follows
// an entry of its parent for as long as that is the same dict, and then becomes a root.
#pragma once

#include "client/c/call.h"
#include "tensor/edit.h"

struct attachment {
    struct hold *record;
    int slot;
    _Atomic uint64_t seen; // the board's word for `slot` means nothing new up to here
    uint64_t revision, version;
    size_t room; // the bytes that patches may add to this revision, for it still to fit a message
};

struct tensord_value {
    atomic_int refs;
    tensord_store *store; // NULL for the caller's own memory
    tensord_kind kind;
    bool readonly;
    bool was_nested, is_sample;
    struct attachment *attachment;
    struct node *extras;    // a dict of what a batch has beside its keys, or NULL
    _Atomic uint64_t stamp; // grows when `node` changes; by 1 only for one edit in this process

    // The rest is guarded by the values' lock.
    struct node *node;
    struct hold *kept; // the daemon's copy of `node`, which spares sending it
    bool was_sent;
    tensord_value *parent;
    uint64_t parent_stamp;
    const char **key; // its place in the parent; NULL for a member of a lazy stack
    int member;
};

// A value at one moment.
struct moment {
    struct node *node;
    struct hold *kept;
    uint64_t stamp;
};

#define AUTO_MOMENT CLEANUP(moment_free)
static inline void moment_free(struct moment *moment) {
    node_drop(&moment->node);
    hold_unref(moment->kept);
}

// For a moment whose tree is about to differ from the one that the daemon keeps.
static inline void moment_unkeep(struct moment *moment) {
    hold_unref(moment->kept);
    moment->kept = NULL;
}

static inline tensord_value *value_ref(tensord_value *value) {
    atomic_fetch_add_explicit(&value->refs, 1, memory_order_relaxed);
    return value;
}

static inline tensord_status value_check_writable(const tensord_value *value) {
    return value->readonly ? FAIL(TENSORD_E_READONLY, "the handle is read-only") : TENSORD_OK;
}

static inline bool value_is_service(const tensord_value *value) {
    return value->kind >= TENSORD_QUEUE;
}

static inline tensord_status check_branch(const struct node *node) {
    return is_leaf(node) ? FAIL(TENSORD_E_TYPE, "expected a TensorDict, not a leaf") : TENSORD_OK;
}

static inline tensord_status check_device_number(int device) {
    if (device >= 0 && device < TENSORD_MAX_DEVICES) return TENSORD_OK;
    return FAIL(TENSORD_E_DEVICE, "there is no cuda:%d", device - 1);
}

#define AUTO_VALUE CLEANUP(value_drop)
static inline void value_drop(tensord_value **value) { tensord_free(*value); }

// One allocation, or NULL.
const char **key_copy(tensord_key key);

void values_lock(void);
void values_unlock(void);
// Takes the lock with `value` up to date, unless it fails.
tensord_status value_lock_current(tensord_value *value);
// Fetches the record's tree, if there is a newer one.
tensord_status value_refresh(tensord_value *root);

// These three need the lock.
static inline tensord_value *root_of(tensord_value *value) {
    while (value->parent) value = value->parent;
    return value;
}
// Takes over both references.
void value_install(tensord_value *value, struct node *node, struct hold *kept);
// Takes over `tree`, unless another thread's reply has overtaken it.
void value_install_revision(tensord_value *root, uint64_t revision, struct moment *tree);

// These take over `node`, even if they fail.
tensord_status value_new(tensord_store *store, struct node *node, tensord_value **value);
tensord_status value_new_nested(tensord_value *parent, uint64_t parent_stamp, tensord_key key,
                                int member, struct node *node, tensord_value **value);
// From a reply's `hold, tree`, whose hold stays with the call if this fails; and from its whole
// description of a record.
tensord_status value_from_tree(struct call *call, struct reader *fields, const struct node *similar,
                               tensord_value **value);
tensord_status value_from_record(struct call *call, bool readonly, const struct node *similar,
                                 tensord_value **value);

// Nothing may fail after a call that makes a record, so value_prepare makes the handle beforehand:
// on the tree that is sent, or with NULL for a service. value_attach completes it.
tensord_status value_prepare(struct call *call, struct node *tree, tensord_value **value);
tensord_status value_attach(struct call *call, tensord_value *prepared, tensord_value **value);

// Opens a value through another connection to its daemon, by way of a ticket.
tensord_status value_pass(tensord_value *value, tensord_store *store, tensord_value **passed);

// Maps the board on which attached values watch for changes.
tensord_status board_ensure(tensord_store *store);

// Catches up with the daemon first if it is attached.
tensord_status value_moment(tensord_value *value, struct moment *moment);
// Likewise, and refuses a leaf.
tensord_status value_moment_branch(tensord_value *value, struct moment *moment);
bool value_is_current(tensord_value *value, uint64_t stamp);
// Has the daemon keep a tree: now, or only if it is about to be sent for the second time.
tensord_status moment_keep(tensord_store *store, struct moment *moment);
tensord_status value_keep(tensord_value *value, struct moment *moment);
void write_source(struct call *call, const struct moment *moment);
// The sources of a `derive`, which may refer to the first.
void write_sources(struct call *call, const struct moment *sources, size_t count);

// A new reference to the attached value that this one is, or lies in; or NULL.
tensord_value *value_attached_root(tensord_value *value);
void value_saw_version(tensord_value *root, uint64_t version);

// Applies an edit that needs no daemon, through to the root and, if that is attached, the record.
// It may run more than once, under the values' lock.
tensord_status value_edit(tensord_value *value, tree_edit *edit, const void *context);
// Likewise for an edit that touches nothing but `key`, without a pass over the other keys.
tensord_status value_edit_key(tensord_value *value, tensord_key key, tree_edit *edit,
                              const void *context);

// Takes over the reference to `leaf`.
tensord_array array_of(struct node *leaf);
// A leaf that points at the caller's memory.
tensord_status leaf_of(const tensord_array *array, struct node **leaf);
