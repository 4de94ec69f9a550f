// Writing in place.
#include "client/c/blocks.h"
#include "client/c/derive.h"
#include "client/c/intake.h"
#include "tensor/assign.h"

struct write {
    tensord_value *value;
    struct moment target;
    const struct index *index;
    struct moment source;
    bool source_is_outside; // so it must be staged before the daemon can read it
};

static const struct index whole;

static void write_free(struct write *write) {
    moment_free(&write->target);
    moment_free(&write->source);
}

static bool has_requests(const tensord_store *store) {
    const struct call *call = store->calls;
    while (call && call->is_ahead) call = call->next;
    return call || store->kept_out;
}

// Nobody else can see memory that only this process holds, so that needs no staging and no daemon.
// Requests from other threads are kept out meanwhile.
static bool begin_private(const struct write *write) {
    tensord_store *store = write->value->store;
    pthread_mutex_lock(&store->lock);
    bool may_write = !has_requests(store) && !store->readers && !store->writing && !store->closed &&
                     !store->failure && blocks_are_private(store, write->target.node) &&
                     blocks_are_private(store, write->source.node);
    store->writing |= may_write;
    pthread_mutex_unlock(&store->lock);
    return may_write;
}

static void end_private(tensord_store *store) {
    pthread_mutex_lock(&store->lock);
    store->writing = false;
    pthread_cond_broadcast(&store->changed);
    pthread_mutex_unlock(&store->lock);
}

// Gives STATUS_DEFER if the two sides overlap. The runtime resumes last, since it may end a thread
// that outlives the interpreter.
static tensord_status write_privately(const struct write *write) {
    AUTO_PLAN struct plan plan = kernel_plan(0);
    bool overlaps = false;
    tensord_status status =
        assign_plan(write->target.node, write->index, write->source.node, &plan, &overlaps);
    if (!status && overlaps) status = STATUS_DEFER;
    void *paused = runtime_pause_for(status ? 0 : plan.cost);
    if (!status) kernel_run(&plan, &transient_threads);
    end_private(write->value->store);
    runtime_resume(paused);
    return status;
}

static tensord_status stage(struct write *write) {
    if (is_plain_number(write->source.node)) return TENSORD_OK;
    if (!write->source_is_outside && !on_gpu(write->source.node)) return TENSORD_OK;
    moment_unkeep(&write->source);
    tensord_status status = intake_tree(write->value->store, INTAKE_SEND, &write->source.node);
    if (status == TENSORD_E_FULL)
        return FAIL(status, "a write to shared data needs room for a copy of its source: %s",
                    error_message());
    TRY(status);
    write->source_is_outside = false;
    return TENSORD_OK;
}

static tensord_status copy_source(struct write *write) {
    moment_unkeep(&write->source);
    TRY(intake_tree(write->value->store, INTAKE_COPY, &write->source.node));
    write->source_is_outside = false;
    return TENSORD_OK;
}

static tensord_status write_through_daemon(struct write *write) {
    TRY(stage(write));
    AUTO_VALUE tensord_value *root = value_attached_root(write->value);
    AUTO_CALL struct call *call = NULL;
    TRY(call_new(write->value->store, OP_ASSIGN, 5, &call));
    write_source(call, &write->target);
    write_index(&call->writer, write->index, &call->blocks);
    if (is_plain_number(write->source.node)) write_plain_number(&call->writer, write->source.node);
    else write_source(call, &write->source);
    if (root) write_uint(&call->writer, root->attachment->record->id);
    else write_nil(&call->writer);
    write_bool(&call->writer, true); // only the leaves on the host
    TRY(call_run(&call));
    if (root) value_saw_version(root, read_uint(&call->value));
    return TENSORD_OK;
}

static bool is_private(const struct write *write) {
    tensord_store *store = write->value->store;
    pthread_mutex_lock(&store->lock);
    bool answer = blocks_are_private(store, write->target.node);
    pthread_mutex_unlock(&store->lock);
    return answer;
}

// Waits for the kernel if another process can see the result, or the caller owns the source.
static tensord_status launch_write(struct write *write, bool *overlaps) {
    tensord_store *store = write->value->store;
    AUTO_PLAN struct plan plan = local_plan(store);
    plan.skipped_devices = DEVICE_BIT(TENSORD_CPU);
    TRY(assign_plan(write->target.node, write->index, write->source.node, &plan, overlaps));
    if (*overlaps) return TENSORD_OK;
    TRY(local_place(store, &plan, true));
    return local_run(store, &plan,
                     !is_private(write) ||
                         (write->source_is_outside && on_gpu(write->source.node)));
}

// Writes the leaves on the host, and has the daemon announce a new version.
static tensord_status finish_in_daemon(struct write *write) {
    if (on_host(write->target.node)) return write_through_daemon(write);
    AUTO_VALUE tensord_value *root = value_attached_root(write->value);
    if (!root) return TENSORD_OK;
    CLEANUP(write_free) struct write nothing = {write->value, .index = &whole};
    TRY(dict_new(0, NULL, NULL, &nothing.target.node));
    nothing.source.node = node_ref(nothing.target.node);
    return write_through_daemon(&nothing);
}

// The GPU's part comes first, so that it is complete when the daemon announces a new version.
static tensord_status write_on_device(struct write *write) {
    tensord_store *store = write->value->store;
    if (store->closed) return FAIL(TENSORD_E_DISCONNECTED, "the store has been closed");
    // Staged first, so that the host's part neither fails nor sees the GPU's once that is written.
    if (on_host(write->target.node)) TRY(stage(write));
    bool overlaps = false;
    TRY(launch_write(write, &overlaps));
    if (overlaps) {
        TRY(copy_source(write));
        TRY(launch_write(write, &overlaps));
    }
    tensord_status status = finish_in_daemon(write);
    return status ? FAIL(status, "what is on the GPU has been written, but: %s", error_message())
                  : TENSORD_OK;
}

static tensord_status carry_out(struct write *write) {
    if (on_gpu(write->target.node)) return write_on_device(write);
    tensord_status status = STATUS_DEFER;
    if (!on_gpu(write->source.node) && begin_private(write)) status = write_privately(write);
    return status == STATUS_DEFER || status == TENSORD_E_FULL ? write_through_daemon(write)
                                                              : status;
}

static tensord_status check_target(const tensord_value *value) {
    return value->store ? value_check_writable(value)
                        : FAIL(TENSORD_E_VALUE, "only data that is in a store can be written to");
}

static tensord_status begin(struct write *write, tensord_value *source) {
    TRY(check_target(write->value));
    write->source_is_outside = !source->store;
    TRY(intake_value(source->store ? write->value->store : NULL, INTAKE_SEND, source,
                     &write->source));
    return value_moment_branch(write->value, &write->target);
}

static tensord_status add_defaults(struct node **tree, const void *grown) {
    return tree_merge(tree, (struct node *)grown, false);
}

// The write is rehearsed first, so that one that will fail adds no keys. Another process may add
// the same keys meanwhile, and then both write to the entries that came first.
static tensord_status add_missing_keys(struct write *write) {
    AUTO_NODE struct node *grown = node_ref(write->target.node);
    AUTO_PLAN struct plan rehearsal = local_plan(write->value->store);
    bool overlaps = false;
    TRY(assign_add_missing(&grown, write->index, write->source.node, &rehearsal));
    uint64_t devices = node_devices(write->target.node); // new entries join the others, if together
    TRY(intake_tree_to(write->value->store, INTAKE_SHARE,
                       devices ? sole_device(devices) : TENSORD_ANY_DEVICE, &grown));
    TRY(assign_plan(grown, write->index, write->source.node, &rehearsal, &overlaps));
    if (overlaps) TRY(copy_source(write));
    if (on_host(grown)) TRY(stage(write));
    return value_edit(write->value, add_defaults, grown);
}

tensord_status tensord_assign(tensord_value *value, const tensord_index *index, size_t count,
                              tensord_value *source) {
    AUTO_INDEX struct own_index own;
    TRY(own_index_init(&own, index, count));
    CLEANUP(write_free) struct write write = {value, .index = &own.index};
    TRY(begin(&write, source));
    TRY(index_ready(value->store, &own.index));
    tensord_status status = carry_out(&write);
    if (status != TENSORD_E_KEY) return status;
    TRY(add_missing_keys(&write));
    moment_free(&write.target);
    write.target = (struct moment){0};
    if (!(status = value_moment(value, &write.target))) status = carry_out(&write);
    // Others may be writing to the new keys by now, so they must stay.
    return status ? FAIL(status, "each new key has been added, as zeros, but: %s", error_message())
                  : TENSORD_OK;
}

static tensord_status narrow(struct write *write, tensord_key key) {
    moment_unkeep(&write->target);
    return tree_keep(&write->target.node, &key, 1, true);
}

tensord_status tensord_assign_entry(tensord_value *value, tensord_key key, tensord_value *source) {
    CLEANUP(write_free) struct write write = {value, .index = &whole};
    TRY(begin(&write, source));
    if (!key) return carry_out(&write);
    TRY(narrow(&write, key));
    struct node *target = write.target.node;
    AUTO_NODE struct node *entry = NULL;
    TRY(tree_flagged(write.source.node,
                     is_unbatched(tree_peek(target, key)) ? TENSORD_UNBATCHED : 0, &entry));
    moment_free(&write.source);
    write.source = (struct moment){0};
    TRY(dict_new(target->ndim, target->shape, NULL, &write.source.node));
    TRY(tree_set(&write.source.node, key, entry));
    return carry_out(&write);
}

// NULL unless `key` leads through plain dicts to a leaf.
static struct node *plain_leaf(struct node *node, tensord_key key) {
    for (; *key && node && node->kind == TENSORD_DICT; key++) node = dict_find(node, *key);
    return node && !*key && is_leaf(node) ? node : NULL;
}

static void error_under_key(tensord_key key) {
    if (key[1]) error_under_key(key + 1);
    error_under(*key);
}

// A leaf goes by itself, since building and reading dicts around it takes longer than a small fill.
tensord_status tensord_fill_entry(tensord_value *value, tensord_key key,
                                  const tensord_array *number) {
    CLEANUP(write_free) struct write write = {value, .index = &whole, .source_is_outside = true};
    TRY(leaf_of(number, &write.source.node));
    TRY(check_target(value));
    TRY(value_moment_branch(value, &write.target));
    struct node *leaf = key ? plain_leaf(write.target.node, key) : NULL;
    if (leaf) {
        moment_unkeep(&write.target);
        node_replace(&write.target.node, node_ref(leaf));
    } else if (key) {
        TRY(narrow(&write, key));
    }
    tensord_status status = carry_out(&write);
    if (leaf && (status == TENSORD_E_MISMATCH || status == TENSORD_E_READONLY))
        error_under_key(key);
    return status;
}
