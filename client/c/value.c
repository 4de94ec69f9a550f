#include "client/c/value.h"

#include <sys/mman.h>

#include "client/c/blocks.h"
#include "proto/board.h"

// One for all values: it is held only briefly, and a fork must be able to take it.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

void values_lock(void) { pthread_mutex_lock(&lock); }
void values_unlock(void) { pthread_mutex_unlock(&lock); }

tensord_status value_new(tensord_store *store, struct node *node, tensord_value **value) {
    tensord_value *made = malloc(sizeof *made);
    if (!made) {
        node_unref(node);
        return FAIL_NOMEM();
    }
    *made = (tensord_value){1, store_ref(store), node->kind, .node = node};
    *value = made;
    return TENSORD_OK;
}

void tensord_free(tensord_value *value) {
    if (!value || atomic_fetch_sub_explicit(&value->refs, 1, memory_order_acq_rel) > 1) return;
    hold_unref(value->kept);
    if (value->attachment) hold_unref(value->attachment->record);
    node_unref(value->node);
    node_drop(&value->extras);
    tensord_free(value->parent);
    store_unref(value->store);
    free(value->attachment);
    free(value->key);
    free(value);
}

const char **key_copy(tensord_key key) {
    size_t depth = 0;
    size_t bytes = 0;
    for (; key[depth]; depth++) bytes += strlen(key[depth]) + 1;
    const char **copy = malloc((depth + 1) * sizeof *copy + bytes);
    if (!copy) return NULL;
    char *text = (char *)(copy + depth + 1);
    for (size_t at = 0; at < depth; at++) {
        copy[at] = text;
        text = stpcpy(text, key[at]) + 1;
    }
    copy[depth] = NULL;
    return copy;
}

tensord_status value_new_nested(tensord_value *parent, uint64_t parent_stamp, tensord_key key,
                                int member, struct node *node, tensord_value **value) {
    tensord_value *made = NULL;
    TRY(value_new(parent->store, node, &made));
    if (key && !(made->key = key_copy(key))) {
        tensord_free(made);
        return FAIL_NOMEM();
    }
    made->readonly = parent->readonly;
    made->was_nested = true;
    made->parent = value_ref(parent);
    made->parent_stamp = parent_stamp;
    made->member = member;
    *value = made;
    return TENSORD_OK;
}

static tensord_status read_kept_tree(struct call *call, struct reader *fields,
                                     const struct node *similar, struct moment *tree) {
    TRY(call_take_hold(call, fields, &tree->kept));
    return read_tree(fields, &call->blocks, similar, &tree->node);
}

tensord_status value_from_tree(struct call *call, struct reader *fields, const struct node *similar,
                               tensord_value **value) {
    struct reader hold = *fields;
    read_uint(fields);
    struct node *tree = NULL;
    tensord_value *made = NULL;
    TRY(read_tree(fields, &call->blocks, similar, &tree));
    TRY(value_new(call->store, tree, &made));
    tensord_status status = call_take_hold(call, &hold, &made->kept);
    if (status) tensord_free(made);
    else *value = made;
    return status;
}

tensord_status board_ensure(tensord_store *store) {
    if (store->board) return TENSORD_OK;
    AUTO_CALL struct call *call = NULL;
    TRY(call_new(store, OP_BOARD, 0, &call));
    TRY(call_run(&call));
    char *mapped = NULL;
    TRY(board_map(call->fd, &mapped));
    const _Atomic uint64_t *none = NULL;
    if (!atomic_compare_exchange_strong(&store->board, &none, (_Atomic uint64_t *)mapped))
        munmap(mapped, BOARD_BYTES);
    return TENSORD_OK;
}

// Reads what comes before a record's tree, and leaves `*record` at its hold.
static struct reader read_attachment(struct call *call, struct reader *record,
                                     struct attachment *attachment) {
    struct reader fields = *record = read_list(&call->value);
    read_uint(&fields);
    attachment->slot = (int)(read_uint(&fields) % BOARD_WORDS);
    attachment->revision = read_uint(&fields);
    attachment->seen = attachment->version = read_uint(&fields);
    return fields;
}

tensord_status value_from_record(struct call *call, bool readonly, const struct node *similar,
                                 tensord_value **value) {
    TRY(board_ensure(call->store));
    struct reader record;
    struct attachment attachment = {0};
    struct reader fields = read_attachment(call, &record, &attachment);
    AUTO_VALUE tensord_value *made = NULL;
    TRY(value_from_tree(call, &fields, similar, &made));
    made->readonly = readonly;
    if (fields.left) made->kind = (tensord_kind)read_uint(&fields);
    made->attachment = malloc(sizeof attachment);
    if (!made->attachment) return FAIL_NOMEM();
    memcpy(made->attachment, &attachment, sizeof attachment);
    TRY(call_take_hold(call, &record, &made->attachment->record));
    *value = value_ref(made);
    return TENSORD_OK;
}

tensord_status value_prepare(struct call *call, struct node *tree, tensord_value **value) {
    TRY(board_ensure(call->store));
    TRY(call_expect_holds(call, 2));
    if (tree) node_ref(tree);
    else TRY(dict_new(0, NULL, NULL, &tree));
    TRY(value_new(call->store, tree, value));
    return ((*value)->attachment = calloc(1, sizeof(struct attachment))) ? TENSORD_OK
                                                                         : FAIL_NOMEM();
}

tensord_status value_attach(struct call *call, tensord_value *prepared, tensord_value **value) {
    struct reader record;
    struct reader fields = read_attachment(call, &record, prepared->attachment);
    TRY(call_take_hold(call, &record, &prepared->attachment->record));
    TRY(call_take_hold(call, &fields, &prepared->kept));
    if (!skip_nil(&fields)) read_list(&fields);
    if (fields.left) prepared->kind = (tensord_kind)read_uint(&fields);
    *value = value_ref(prepared);
    return TENSORD_OK;
}

void value_install(tensord_value *value, struct node *node, struct hold *kept) {
    node_replace(&value->node, node);
    hold_unref(value->kept);
    value->kept = kept;
    value->was_sent = false;
    value->stamp++;
}

void value_install_revision(tensord_value *root, uint64_t revision, struct moment *tree) {
    struct attachment *attachment = root->attachment;
    if (revision <= attachment->revision) return;
    attachment->revision = revision;
    attachment->room = 0;
    if (revision > attachment->seen) attachment->seen = revision;
    value_install(root, node_take(&tree->node), tree->kept);
    tree->kept = NULL;
}

static bool is_behind(const tensord_value *root) {
    const struct attachment *attachment = root->attachment;
    return attachment && root->store->board[attachment->slot] > attachment->seen &&
           !root->store->closed;
}

tensord_status value_refresh(tensord_value *root) {
    struct attachment *attachment = root->attachment;
    uint64_t word = root->store->board[attachment->slot];
    AUTO_CALL struct call *call = NULL;
    TRY(call_new(root->store, OP_REFRESH, 3, &call));
    write_uint(&call->writer, attachment->record->id);
    values_lock();
    write_uint(&call->writer, attachment->revision);
    values_unlock();
    write_bool(&call->writer, root->readonly);
    TRY(call_run(&call));

    AUTO_MOMENT struct moment tree = {0};
    uint64_t revision = 0;
    if (!skip_nil(&call->value)) {
        struct reader fields = read_list(&call->value);
        revision = read_uint(&fields);
        read_uint(&fields); // the version stays the one that the handle was fetched at
        TRY(read_kept_tree(call, &fields, NULL, &tree));
    }
    values_lock();
    if (revision > attachment->revision) root->stamp++; // it may stand for many edits
    value_install_revision(root, revision, &tree);
    if (word > attachment->seen) attachment->seen = word;
    values_unlock();
    return TENSORD_OK;
}

// With the lock held: brings a nested value up to date with its parent, or lets go of the parent.
static tensord_status follow_parent(tensord_value *value) {
    tensord_value *parent = value->parent;
    if (!parent) return TENSORD_OK;
    TRY(follow_parent(parent));
    if (value->parent_stamp == parent->stamp) return TENSORD_OK;
    AUTO_NODE struct node *entry = NULL;
    const struct node *found = value->key ? tree_peek(parent->node, value->key) : NULL;
    if (found && !is_leaf(found) && tree_get(parent->node, value->key, &entry) == TENSORD_E_NOMEM)
        return TENSORD_E_NOMEM;
    if (!value->key && is_lazy(parent->node) && value->member < parent->node->count)
        entry = node_ref(parent->node->children[value->member]);
    uint64_t edits = parent->stamp - value->parent_stamp;
    value->parent_stamp = parent->stamp;
    if (!entry || entry->identity != value->node->identity) {
        value->parent = NULL;
        tensord_free(parent);
    } else if (entry != value->node) {
        value->stamp += edits - 1;
        value_install(value, node_take(&entry), NULL);
    }
    return TENSORD_OK;
}

tensord_status value_lock_current(tensord_value *value) {
    if (value_is_service(value))
        return FAIL(TENSORD_E_TYPE, "expected a TensorDict, not a %s",
                    value->kind == TENSORD_QUEUE ? "queue" : "replay buffer");
    values_lock();
    if (is_behind(root_of(value))) {
        AUTO_VALUE tensord_value *root = value_ref(root_of(value));
        values_unlock();
        TRY(value_refresh(root));
        values_lock();
    }
    tensord_status status = follow_parent(value);
    if (status) values_unlock();
    return status;
}

tensord_status value_moment(tensord_value *value, struct moment *moment) {
    TRY(value_lock_current(value));
    *moment = (struct moment){node_ref(value->node), hold_ref(value->kept), value->stamp};
    values_unlock();
    return TENSORD_OK;
}

tensord_status value_moment_branch(tensord_value *value, struct moment *moment) {
    TRY(value_moment(value, moment));
    return check_branch(moment->node);
}

bool value_is_current(tensord_value *value, uint64_t stamp) {
    if (!value->was_nested) return value->stamp == stamp && !is_behind(value);
    values_lock();
    bool current = !is_behind(root_of(value)) && !follow_parent(value) && value->stamp == stamp;
    values_unlock();
    return current;
}

void write_source(struct call *call, const struct moment *moment) {
    if (moment->kept) write_uint(&call->writer, moment->kept->id);
    else write_tree(&call->writer, moment->node, &call->blocks);
}

void write_sources(struct call *call, const struct moment *sources, size_t count) {
    write_list(&call->writer, count);
    for (const struct moment *source = sources; source < sources + count; source++) {
        if (source > sources && !source->kept && is_shifted(source->node, sources->node))
            write_shifted(&call->writer, source->node);
        else write_source(call, source);
    }
}

tensord_status moment_keep(tensord_store *store, struct moment *moment) {
    AUTO_CALL struct call *call = NULL;
    TRY(call_new(store, OP_KEEP, 1, &call));
    write_source(call, moment);
    TRY(call_run(&call));
    return call_take_hold(call, &call->value, &moment->kept);
}

tensord_status value_keep(tensord_value *value, struct moment *moment) {
    if (moment->kept || on_gpu(moment->node)) return TENSORD_OK;
    values_lock();
    bool is_reused = value->was_sent;
    value->was_sent = true;
    values_unlock();
    if (!is_reused) return TENSORD_OK;

    TRY(moment_keep(value->store, moment));
    values_lock();
    if (value->stamp == moment->stamp && !value->kept) value->kept = hold_ref(moment->kept);
    values_unlock();
    return TENSORD_OK;
}

tensord_value *value_attached_root(tensord_value *value) {
    if (!value->was_nested) return value->attachment ? value_ref(value) : NULL;
    values_lock();
    tensord_value *root = root_of(value)->attachment ? value_ref(root_of(value)) : NULL;
    values_unlock();
    return root;
}

void value_saw_version(tensord_value *root, uint64_t version) {
    values_lock();
    if (version > root->attachment->version) root->attachment->version = version;
    values_unlock();
}

uint64_t tensord_version(tensord_value *value) {
    values_lock();
    const struct attachment *attachment = root_of(value)->attachment;
    uint64_t version = attachment ? attachment->version : 0;
    values_unlock();
    return version;
}

bool tensord_follow_parent(tensord_value *value) {
    values_lock();
    bool follows = !follow_parent(value) && value->parent;
    values_unlock();
    return follows;
}

tensord_array array_of(struct node *leaf) {
    return (tensord_array){leaf->data,         leaf->dtype, leaf->ndim,   leaf->shape,
                           leaf_strides(leaf), leaf->flags, leaf->device, leaf};
}

tensord_status leaf_of(const tensord_array *array, struct node **leaf) {
    if ((unsigned)array->dtype >= TENSORD_DTYPE_COUNT)
        return FAIL(TENSORD_E_TYPE, "unsupported dtype %d", (int)array->dtype);
    TRY(check_device_number(array->device));
    AUTO_NODE struct node *made = NULL;
    TRY(leaf_new(array->dtype, array->ndim, array->shape, array->strides, &made));
    if (!array->data && node_numel(made)) return FAIL(TENSORD_E_VALUE, "an array's data is NULL");
    made->flags = array->flags & (TENSORD_UNBATCHED | TENSORD_READONLY);
    made->device = array->device;
    leaf_place(made, NULL, array->data);
    *leaf = node_take(&made);
    return TENSORD_OK;
}

tensord_status tensord_new(int ndim, const int64_t *batch_size, tensord_value **dict) {
    struct node *node = NULL;
    TRY(dict_new(ndim, batch_size, NULL, &node));
    return value_new(NULL, node, dict);
}

tensord_status tensord_wrap(const tensord_array *array, tensord_value **leaf) {
    struct node *node = NULL;
    TRY(leaf_of(array, &node));
    return value_new(NULL, node, leaf);
}
