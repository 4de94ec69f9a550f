#include "daemon/snapshots.h"

#include <sys/stat.h>
#include <unistd.h>

#include "daemon/names.h"

tensord_status record_freeze(struct record *record, struct frozen *frozen) {
    struct service *service = record->service;
    *frozen =
        (struct frozen){{service ? service->kind->kind : TENSORD_DICT, record->name, record->tag},
                        record_ref(record),
                        record_changes(record)};
    if (service) return service->kind->freeze(service, &frozen->image, &frozen->held);
    return node_list_add(&frozen->image.trees, node_ref(record->tree));
}

void frozen_release(struct frozen *frozen, struct storage *token) {
    if (frozen->held)
        frozen->record->service->kind->unfreeze(frozen->record->service, frozen->held, token);
    image_free(&frozen->image);
    record_unref(frozen->record);
    *frozen = (struct frozen){0};
}

tensord_status task_read_image(struct task *task, const struct image *image) {
    for (int at = 0; at < image->trees.count; at++)
        TRY(node_list_add(&task->sources, node_ref(image->trees.nodes[at])));
    return TENSORD_OK;
}

tensord_status image_thaw(struct server *server, const struct image *image, struct thawed *thawed) {
    if (image->kind == TENSORD_DICT && image->trees.count == 1) {
        thawed->tree = node_ref(image->trees.nodes[0]);
        return TENSORD_OK;
    }
    if (image->kind < TENSORD_QUEUE || image->kind > TENSORD_REPLAY ||
        image->state.end <= FRAME_HEADER)
        return FAIL(TENSORD_E_DAMAGED, "it holds nothing that a store can");
    msgpack_zone zone;
    struct reader state;
    if (!msgpack_zone_init(&zone, MSGPACK_ZONE_CHUNK_SIZE)) return FAIL_NOMEM();
    tensord_status status = frame_open(
        (struct slice){image->state.data + FRAME_HEADER, image->state.end - FRAME_HEADER}, &zone,
        &state);
    if (!status)
        status = (image->kind == TENSORD_QUEUE ? queue_thaw : replay_thaw)(server, image, state,
                                                                           &thawed->service);
    msgpack_zone_destroy(&zone);
    if (!status || status == TENSORD_E_NOMEM || status == TENSORD_E_FULL) return status;
    return FAIL(TENSORD_E_DAMAGED, "its state is malformed: %s", error_message());
}

void thawed_free(struct thawed *thawed) {
    node_drop(&thawed->tree);
    if (thawed->service) thawed->service->kind->destroy(thawed->service);
    *thawed = (struct thawed){0};
}

tensord_status record_from(struct server *server, const char *name, const char *tag,
                           struct thawed *thawed, struct record **record) {
    struct service *service = thawed->service;
    thawed->service = NULL;
    TRY(service ? record_new_service(&server->catalog, name, service, record)
                : record_new(&server->catalog, name, tag, thawed->tree, record));
    (*record)->saved_changes = record_changes(*record);
    return TENSORD_OK;
}

// Reads `record hold, nil` or `nil, source`.
static tensord_status read_frozen(struct request *request, struct frozen *frozen) {
    void *record = NULL;
    struct node *tree = NULL;
    if (!skip_nil(&request->arguments)) {
        TRY(read_held(request, HOLD_RECORD, &record));
        skip_nil(&request->arguments);
        TRY(arguments_end(request));
        return record_freeze(record, frozen);
    }
    frozen->image.kind = TENSORD_DICT;
    TRY(read_source(request, &request->arguments, NULL, &tree));
    TRY(node_list_add(&frozen->image.trees, tree));
    TRY(check_stored(tree));
    return is_leaf(tree) ? FAIL(TENSORD_E_TYPE, "only a TensorDict can be saved, not a leaf")
                         : arguments_end(request);
}

struct saving {
    struct frozen frozen;
    int fd;
};

static tensord_status run_save(struct task *task, int64_t allowance, struct runner *runner) {
    (void)allowance;
    const struct saving *saving = task->work;
    uint64_t digest = 0;
    struct stat file;
    if (!runner) return STATUS_DEFER;
    // Anything else could keep writers waiting for ever.
    if (fstat(saving->fd, &file)) return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot examine the file");
    if (!S_ISREG(file.st_mode)) return FAIL(TENSORD_E_VALUE, "it is not a regular file");
    return image_write(&saving->frozen.image, saving->fd, runner, &digest);
}

static tensord_status finish_save(struct task *task, struct request *request) {
    if (request) write_uint(&request->writer, ((struct saving *)task->work)->frozen.changes);
    return TENSORD_OK;
}

static void release_save(struct task *task) {
    struct saving *saving = task->work;
    frozen_release(&saving->frozen, NULL);
    close(saving->fd);
}

tensord_status serve_save(struct request *request) {
    static const struct task_kind kind = {run_save, finish_save, release_save, .uses_files = true};
    int fd = -1;
    TRY(channel_take_fd(&request->connection->channel, &fd));
    struct task *task = task_new(request->server, &kind, sizeof(struct saving));
    if (!task) {
        close(fd);
        return FAIL_NOMEM();
    }
    struct saving *saving = task->work;
    saving->fd = fd;
    tensord_status status = read_frozen(request, &saving->frozen);
    if (!status && image_is_on_gpu(&saving->frozen.image)) status = FAIL_CLIENT_RUNS_GPU();
    return task_run(request, task, status ? status : task_read_image(task, &saving->frozen.image));
}

static tensord_status reply_frozen(struct request *request, struct frozen *frozen,
                                   struct node **extras) {
    struct image *image = &frozen->image;
    struct writer *writer = &request->writer;
    if (image->kind == TENSORD_REPLAY) {
        if (!image_is_on_gpu(image) && image->list_count)
            return FAIL(TENSORD_E_VALUE, "a buffer on the host is saved by the daemon");
        // Its bookkeeping is in the daemon's own memory, which a client cannot read.
        for (int at = 0; at < image->trees.count; at++)
            TRY(task_clone(request->server, &image->trees.nodes[at]));
        if (image->list_count) TRY(replay_describe_cells(request->server, frozen, extras));
    }
    write_list(writer, *extras ? 9 : 7);
    write_uint(writer, frozen->changes);
    write_uint(writer, image->kind);
    write_string(writer, image->name ? image->name : "");
    write_string(writer, image->tag ? image->tag : "");
    write_bytes(writer, image->state.data ? image->state.data : "", image->state.end);
    write_awaited_gpu(writer, image);
    write_list(writer, (size_t)image->trees.count);
    for (int at = 0; at < image->trees.count; at++)
        write_tree(writer, image->trees.nodes[at], &request->blocks);
    if (!*extras) return TENSORD_OK;
    write_tree(writer, *extras, &request->blocks);
    write_list(writer, (size_t)image->list_count);
    for (const struct cell_list *list = image->lists; list < image->lists + image->list_count;
         list++)
        write_ints(writer, 3, (int64_t[]){list->count, list->width, list->room});
    return TENSORD_OK;
}

tensord_status serve_freeze(struct request *request) {
    struct frozen frozen = {0};
    AUTO_NODE struct node *extras = NULL;
    tensord_status status = read_frozen(request, &frozen);
    if (!status) status = reply_frozen(request, &frozen, &extras);
    const struct node *token = extras ? dict_find(extras, "token") : NULL;
    frozen_release(&frozen, token ? token->storage : NULL);
    return status;
}

tensord_status serve_saved(struct request *request) {
    void *record = NULL;
    TRY(read_held(request, HOLD_RECORD, &record));
    uint64_t changes = read_uint(&request->arguments);
    TRY(arguments_end(request));
    ((struct record *)record)->saved_changes = changes;
    write_nil(&request->writer);
    return TENSORD_OK;
}

struct restoring {
    struct image image;
    bool has_name, is_brief;
    struct thawed thawed;
};

static tensord_status read_restoring(struct request *request, struct restoring *restoring) {
    struct reader *arguments = &request->arguments;
    struct image *image = &restoring->image;
    restoring->has_name = !skip_nil(arguments);
    TRY(image_set_text(image, restoring->has_name ? read_string(arguments) : (struct slice){"", 0},
                       &image->name));
    image->kind = (tensord_kind)(read_uint(arguments) & UINT8_MAX);
    TRY(image_set_text(image, read_string(arguments), &image->tag));
    TRY(image_set_state(image, read_bytes(arguments)));
    read_awaited_gpu(arguments, image);
    for (struct reader trees = read_list(arguments); trees.left;) {
        struct node *tree = NULL;
        TRY(read_source(request, &trees, NULL, &tree));
        TRY(node_list_add(&image->trees, tree));
        TRY(check_stored(tree));
        if (is_leaf(tree)) return FAIL(TENSORD_E_TYPE, "expected a TensorDict, not a leaf");
    }
    struct reader blocks = read_list(arguments);
    TRY(image_add_lists(image, (int64_t)blocks.left));
    for (int at = 0; at < image->list_count; at++) {
        image->lists[at].block =
            storage_ref(request->blocks.find(&request->blocks, read_uint(&blocks)));
        if (!image->lists[at].block) return FAIL(TENSORD_E_PROTOCOL, "a hold is not a block");
    }
    restoring->is_brief = arguments->left && read_bool(arguments);
    return arguments_end(request);
}

static tensord_status run_restore(struct task *task, int64_t allowance, struct runner *runner) {
    (void)allowance;
    struct restoring *restoring = task->work;
    if (!runner && restoring->image.list_count) return STATUS_DEFER;
    return image_thaw(task->server, &restoring->image, &restoring->thawed);
}

static tensord_status finish_restore(struct task *task, struct request *request) {
    struct restoring *restoring = task->work;
    struct record *record = NULL;
    if (!request) return TENSORD_OK;
    TRY(record_from(task->server, restoring->image.name, restoring->image.tag, &restoring->thawed,
                    &record));
    return reply_new_record(request, record, restoring->has_name, restoring->is_brief);
}

static void release_restore(struct task *task) {
    struct restoring *restoring = task->work;
    thawed_free(&restoring->thawed);
    image_free(&restoring->image);
}

tensord_status serve_restore(struct request *request) {
    static const struct task_kind kind = {run_restore, finish_restore, release_restore};
    struct task *task = task_new(request->server, &kind, sizeof(struct restoring));
    return task ? task_run(request, task, read_restoring(request, task->work)) : FAIL_NOMEM();
}
