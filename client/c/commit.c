// Takes an edit of a value through to its root and, if that is attached, to the daemon's record.
#include "client/c/blocks.h"
#include "client/c/value.h"
#include "proto/key.h"
#include "tensor/patch.h"

// What an attached root has yet to commit: a new tree, or else a patch.
struct pending {
    tensord_value *root;
    uint64_t revision;
    size_t room;
    struct moment tree;
    struct patch patch;
    const char **key; // the patch's own is borrowed from values that may go once the lock is free
};

static void pending_free(struct pending *pending) {
    moment_free(&pending->tree);
    node_drop(&pending->patch.entry);
    free(pending->key);
    tensord_free(pending->root);
}

static void await_commit(struct pending *pending, tensord_value *root) {
    pending->root = value_ref(root);
    pending->revision = root->attachment->revision;
    pending->room = root->attachment->room;
}

// With the lock held, down to the commits

// Replaces `*node`, a new version of `value`, by the root's new version.
static tensord_status graft(const tensord_value *value, struct node **node) {
    for (; value->parent; value = value->parent) {
        AUTO_NODE struct node *parent = node_ref(value->parent->node);
        if (value->key && !starts_with(*node, parent->ndim, parent->shape))
            return FAIL(TENSORD_E_MISMATCH, "batch size %s does not start with its parent's, %s",
                        NODE_SHAPE(*node), NODE_SHAPE(parent));
        TRY(value->key ? tree_set(&parent, value->key, *node)
                       : tree_set_member(&parent, value->member, *node));
        node_replace(node, node_take(&parent));
    }
    return TENSORD_OK;
}

static tensord_status edit_whole(tensord_value *value, tree_edit *edit, const void *context,
                                 struct pending *pending) {
    AUTO_NODE struct node *tree = node_ref(value->node);
    TRY(edit(&tree, context));
    if (tree == value->node) return TENSORD_OK;
    TRY(graft(value, &tree));
    tensord_value *root = root_of(value);
    if (root->attachment) {
        pending->tree.node = node_take(&tree);
        await_commit(pending, root);
    } else {
        value_install(root, node_take(&tree), NULL);
    }
    return TENSORD_OK;
}

// Starts the patch's key with the way from the root to `value`, if that leads through dicts alone.
static bool find_way(const tensord_value *value, struct patch *patch) {
    if (value->node->kind != TENSORD_DICT) return false;
    if (!value->parent) return true;
    if (!value->key || !find_way(value->parent, patch)) return false;
    for (tensord_key part = value->key; *part; part++) patch->key[patch->depth++] = *part;
    return true;
}

static void retake_nodes(tensord_value *value, bool has_changed) {
    if (value->parent) {
        retake_nodes(value->parent, has_changed);
        value->node = node_ref(tree_peek(value->parent->node, value->key));
    }
    if (has_changed) value_install(value, node_ref(value->node), NULL);
    if (value->parent) value->parent_stamp = value->parent->stamp;
}

// The values on the way let go of their nodes meanwhile, since any that is shared would be copied.
static tensord_status apply_patch(tensord_value *value, tensord_key key, struct node *entry) {
    tensord_value *root = value;
    for (; root->parent; root = root->parent) node_unref(root->node);
    tensord_status status = tree_patch(&root->node, key, entry);
    retake_nodes(value, !status);
    return status;
}

static tensord_status edit_locked(tensord_value *value, tensord_key key, tree_edit *edit,
                                  const void *context, struct pending *pending) {
    TRY(check_branch(value->node));
    TRY(value_check_writable(value));
    tensord_value *root = root_of(value);
    if (root == value && !value->attachment) { // in place, unless someone else has this version
        TRY(edit(&value->node, context));
        value_install(value, node_ref(value->node), NULL);
        return TENSORD_OK;
    }
    struct patch *patch = &pending->patch;
    if (!key || (root->attachment && !root->attachment->room) || !find_way(value, patch))
        return edit_whole(value, edit, context, pending);
    bool changes = false;
    TRY(patch_plan(patch, value->node, key, edit, context, &changes));
    if (!changes) return TENSORD_OK;
    if (!root->attachment) return apply_patch(value, patch->key, patch->entry);
    if (!(pending->key = key_copy(patch->key))) return FAIL_NOMEM();
    await_commit(pending, root);
    return TENSORD_OK;
}

// The commits

static tensord_status commit_begin(const struct pending *pending, struct node *source,
                                   size_t arguments, struct call **call) {
    const tensord_value *root = pending->root;
    if (source) TRY(blocks_publish(root->store, source));
    TRY(call_new(root->store, OP_COMMIT, arguments, call));
    write_uint(&(*call)->writer, root->attachment->record->id);
    write_uint(&(*call)->writer, pending->revision);
    if (source) write_tree(&(*call)->writer, source, &(*call)->blocks);
    else write_nil(&(*call)->writer);
    return TENSORD_OK;
}

static tensord_status commit_tree(struct pending *pending) {
    tensord_value *root = pending->root;
    AUTO_CALL struct call *call = NULL;
    TRY(commit_begin(pending, pending->tree.node, 3, &call));
    size_t length = buffer_length(&call->frame);
    TRY(call_expect_holds(call, 1));
    TRY(call_run(&call));
    struct reader fields = read_list(&call->value);
    TRY(call_take_hold(call, &fields, &pending->tree.kept));
    uint64_t revision = read_uint(&fields);
    values_lock();
    value_install_revision(root, revision, &pending->tree);
    if (root->attachment->revision == revision && length < MAX_FRAME)
        root->attachment->room = MAX_FRAME - length;
    values_unlock();
    value_saw_version(root, revision);
    return TENSORD_OK;
}

// Gives STATUS_DEFER if the tree might grow too large for one message.
static tensord_status commit_patch(tensord_value *value, const struct pending *pending) {
    tensord_value *root = pending->root;
    AUTO_CALL struct call *call = NULL;
    TRY(commit_begin(pending, pending->patch.entry, 4, &call));
    write_key(&call->writer, pending->key);
    size_t length = buffer_length(&call->frame);
    if (length > pending->room) return STATUS_DEFER;
    TRY(call_run(&call));
    uint64_t revision = read_uint(&call->value);
    TRY(read_check(&call->value, "reply"));
    values_lock();
    // Should it fail here, or another thread have refreshed, the handle follows as any other does.
    if (root->attachment->revision == pending->revision &&
        !apply_patch(value, pending->key, pending->patch.entry)) {
        root->attachment->revision = revision;
        root->attachment->room = pending->room - length;
        if (revision > root->attachment->seen) root->attachment->seen = revision;
    }
    values_unlock();
    value_saw_version(root, revision);
    return TENSORD_OK;
}

tensord_status value_edit_key(tensord_value *value, tensord_key key, tree_edit *edit,
                              const void *context) {
    for (;;) {
        CLEANUP(pending_free) struct pending pending = {0};
        TRY(value_lock_current(value));
        tensord_status status = edit_locked(value, key, edit, context, &pending);
        values_unlock();
        if (!pending.root) return status;
        status = pending.tree.node ? commit_tree(&pending) : commit_patch(value, &pending);
        if (status == STATUS_DEFER) key = NULL;
        else if (status == TENSORD_E_CONFLICT) TRY(value_refresh(pending.root));
        else return status;
    }
}

tensord_status value_edit(tensord_value *value, tree_edit *edit, const void *context) {
    return value_edit_key(value, NULL, edit, context);
}
