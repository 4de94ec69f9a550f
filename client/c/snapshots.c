// Saving and loading. This side opens every file, so the daemon's own rights never come into it.
#include <fcntl.h>
#include <unistd.h>

#include "client/c/blocks.h"
#include "client/c/derive.h"
#include "client/c/intake.h"
#include "client/c/replay/buffer.h"
#include "snapshot/image.h"
#include "snapshot/replace.h"

struct saving {
    tensord_value *value;
    struct moment tree; // unless it is a record that is saved
    uint64_t changes;
};

static void saving_free(struct saving *saving) { moment_free(&saving->tree); }

static tensord_status request_about(const struct saving *saving, enum op op, struct call **call) {
    TRY(call_new(saving->value->store, op, 2, call));
    if (!saving->tree.node) write_uint(&(*call)->writer, saving->value->attachment->record->id);
    write_nil(&(*call)->writer);
    if (saving->tree.node) write_source(*call, &saving->tree);
    return TENSORD_OK;
}

// The daemon writes what is on the host, so that no client can keep writers waiting by stalling.
static tensord_status save_in_daemon(struct saving *saving, int fd) {
    AUTO_CALL struct call *call = NULL;
    TRY(request_about(saving, OP_SAVE, &call));
    call->sent_fd = fd;
    TRY(call_run(&call));
    saving->changes = read_uint(&call->value);
    return TENSORD_OK;
}

static bool needs_copy(struct node *leaf, const void *context) {
    (void)context;
    return !leaf->device || !leaf_is_dense(leaf);
}

static tensord_status read_cell_lists(struct call *call, struct reader *fields,
                                      struct node **extras, struct image *image) {
    TRY(read_extras(fields, &call->blocks, extras));
    TRY(extras_expect(*extras, "addresses", -1));
    const struct node *leaf = dict_find(*extras, "addresses");
    int64_t *addresses = (int64_t *)leaf->data;
    struct cell_memory memory;
    TRY(replay_translate(*extras, leaf->shape[0], addresses, &memory));
    struct reader lists = read_list(fields);
    TRY(image_add_lists(image, (int64_t)lists.left));
    for (int at = 0; at < image->list_count; addresses += image->lists[at++].count) {
        int64_t numbers[3] = {0};
        read_ints(&lists, 3, numbers);
        image->lists[at] =
            (struct cell_list){memory, addresses, numbers[0], numbers[1], numbers[2]};
    }
    return TENSORD_OK;
}

// Leaves on the host are copied first, in one request, so that no write can tear them.
static tensord_status save_from_gpu(struct saving *saving, int fd) {
    tensord_store *store = saving->value->store;
    AUTO_CALL struct call *call = NULL;
    AUTO_NODE struct node *extras = NULL;
    AUTO_IMAGE struct image image = {0};
    TRY(request_about(saving, OP_FREEZE, &call));
    TRY(call_run(&call));
    struct reader fields = read_list(&call->value);
    saving->changes = read_uint(&fields);
    image.kind = (tensord_kind)read_uint(&fields);
    TRY(image_set_text(&image, read_string(&fields), &image.name));
    TRY(image_set_text(&image, read_string(&fields), &image.tag));
    TRY(image_set_state(&image, read_bytes(&fields)));
    read_awaited_gpu(&fields, &image);
    for (struct reader trees = read_list(&fields); trees.left;) {
        AUTO_NODE struct node *tree = NULL;
        TRY(read_tree(&trees, &call->blocks, NULL, &tree));
        if (image.kind != TENSORD_REPLAY)
            TRY(tree_edit_leaves(&tree, needs_copy, clone_leaves, store));
        TRY(node_list_add(&image.trees, node_take(&tree)));
    }
    if (fields.left) TRY(read_cell_lists(call, &fields, &extras, &image));
    uint64_t digest = 0;
    void *paused = runtime_pause();
    tensord_status status = gpu_finish();
    if (!status) status = image_write(&image, fd, &transient_threads, &digest);
    runtime_resume(paused);
    return status;
}

static tensord_status save(tensord_value *value, const char *path) {
    if (!value->store) return FAIL(TENSORD_E_VALUE, "only data that is in a store can be saved");
    CLEANUP(saving_free) struct saving saving = {value};
    CLEANUP(replacement_close) struct replacement file = NO_REPLACEMENT;
    if (!value->attachment) TRY(value_moment_branch(value, &saving.tree));
    if (value->kind == TENSORD_REPLAY) TRY(replay_settle(value));
    TRY(replacement_open(&file, path, 0666));
    tensord_status status = save_in_daemon(&saving, file.fd);
    TRY(status == TENSORD_E_DEVICE ? save_from_gpu(&saving, file.fd) : status);
    void *paused = runtime_pause();
    status = replacement_commit(&file);
    runtime_resume(paused);
    TRY(status);
    AUTO_CALL struct call *call = NULL;
    if (value->attachment && !service_call(value, OP_SAVED, 1, &call)) {
        write_uint(&call->writer, saving.changes);
        if (call_run(&call) == TENSORD_E_INTERRUPTED)
            return TENSORD_E_INTERRUPTED; // else it is saved all the same
    }
    return TENSORD_OK;
}

tensord_status tensord_save(tensord_value *value, const char *path) {
    tensord_status status = save(value, path);
    return status ? FAIL(status, "cannot save to %s: %s", QUOTED(path), error_message())
                  : TENSORD_OK;
}

struct loading {
    tensord_store *store;
    void *paused;
};

static tensord_status reserve(void *loading, int device, int count, const int64_t *sizes,
                              struct storage **blocks) {
    return local_reserve(((struct loading *)loading)->store, device, count, sizes, blocks);
}

static void pause_runtime(void *loading) { ((struct loading *)loading)->paused = runtime_pause(); }

static tensord_status resume_runtime(void *loading) {
    runtime_resume(((struct loading *)loading)->paused);
    return runtime_interrupted() ? FAIL(TENSORD_E_INTERRUPTED, "interrupted") : TENSORD_OK;
}

// Trees beyond the first few are kept by the daemon beforehand, so that any number fit one message.
static tensord_status write_trees(struct call *call, const struct image *image,
                                  struct moment *kept) {
    write_list(&call->writer, (size_t)image->trees.count);
    for (int at = 0; at < image->trees.count; at++) {
        kept[at].node = node_ref(image->trees.nodes[at]);
        TRY(blocks_publish(call->store, kept[at].node));
        if (at && call->frame.end > MAX_FRAME / 4) TRY(moment_keep(call->store, &kept[at]));
        write_source(call, &kept[at]);
    }
    return TENSORD_OK;
}

static tensord_status restore(tensord_store *store, const char *name, const struct image *image,
                              tensord_value **value) {
    AUTO_CALL struct call *call = NULL;
    AUTO_VALUE tensord_value *made = NULL;
    TRY(call_new(store, OP_RESTORE, 8, &call));
    if (value)
        TRY(value_prepare(call, image->kind == TENSORD_DICT ? image->trees.nodes[0] : NULL, &made));
    if (name) write_string(&call->writer, name);
    else write_nil(&call->writer);
    write_uint(&call->writer, image->kind);
    write_string(&call->writer, image->tag);
    write_bytes(&call->writer, image->state.data, image->state.end);
    write_awaited_gpu(&call->writer, image);
    AUTO_FREE struct moment *kept = calloc((size_t)image->trees.count + 1, sizeof *kept);
    if (!kept) return FAIL_NOMEM();
    tensord_status status = write_trees(call, image, kept);
    write_list(&call->writer, (size_t)image->list_count);
    for (int at = 0; at < image->list_count; at++)
        write_uint(&call->writer, call->blocks.name(&call->blocks, image->lists[at].block));
    write_bool(&call->writer, true); // the reply need not repeat the tree
    if (!status) status = call_run(&call);
    for (int at = 0; at < image->trees.count; at++) moment_free(&kept[at]);
    TRY(status);
    return value ? value_attach(call, made, value) : TENSORD_OK;
}

static void close_file(const int *fd) {
    if (*fd >= 0) close(*fd);
}

static tensord_status load(tensord_store *store, const char *name, const char *path,
                           const tensord_load_options *options, tensord_value **value) {
    if (name) TRY(name_check(name, strlen(name)));
    if (options->moves) TRY(check_device_number(options->device));
    CLEANUP(close_file) int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0) return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot open it");
    AUTO_IMAGE struct image image = {0};
    uint64_t digest = 0;
    struct image_reading reading = {reserve,
                                    pause_runtime,
                                    resume_runtime,
                                    &(struct loading){store},
                                    &transient_threads,
                                    options->moves,
                                    options->device,
                                    options->keys,
                                    options->key_count};
    TRY(image_read(fd, &reading, &image, &digest));
    if (options->batch_size && image.kind != TENSORD_DICT)
        return FAIL(TENSORD_E_VALUE, "only a TensorDict has a batch size");
    if (options->batch_size) {
        TRY(shape_check(options->ndim, options->batch_size));
        TRY(tree_set_batch_size(&image.trees.nodes[0], options->ndim, options->batch_size));
    }
    if (options->keys || options->batch_size) image.tag = ""; // it is no longer what was tagged
    if (name || image.kind != TENSORD_DICT) return restore(store, name, &image, value);
    return value ? value_new(store, node_ref(image.trees.nodes[0]), value) : TENSORD_OK;
}

tensord_status tensord_load(tensord_store *store, const char *name, const char *path,
                            const tensord_load_options *options, tensord_value **value) {
    static const tensord_load_options defaults;
    tensord_status status = load(store, name, path, options ? options : &defaults, value);
    return status ? FAIL(status, "cannot load %s: %s", QUOTED(path), error_message()) : TENSORD_OK;
}
