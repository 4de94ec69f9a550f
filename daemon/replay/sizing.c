// Describes a buffer to a client, whose first row may give it its layout and its memory.
#include <inttypes.h>

#include "daemon/gpus.h"
#include "daemon/replay/buffer.h"
#include "daemon/tasks.h"

static void write_description(struct request *request, const struct replay *replay) {
    struct writer *writer = &request->writer;
    write_list(writer, replay->table ? 4 : 2);
    write_settings(writer, &replay->settings);
    if (replay->on_gpu) write_bytes(writer, &replay->gpu, sizeof replay->gpu);
    else write_nil(writer);
    if (replay->table) write_packing(writer, &replay->table->packing, &request->blocks);
}

// One caller sizes the buffer, on a worker, while any others wait.
struct sizing {
    struct waiter waiter;
    struct replay *replay;
    struct node *model;
    bool is_creating; // so that a failure takes the name back
};

struct allocation {
    struct table *table;
    bool is_creating;
};

static struct replay *replay_of(const struct task *task) {
    return (struct replay *)task->record->service;
}

static tensord_status run_allocation(struct task *task, int64_t allowance, struct runner *runner) {
    (void)allowance;
    if (!runner) return STATUS_DEFER;
    const struct replay *replay = replay_of(task);
    struct table *table = ((struct allocation *)task->work)->table;
    struct pool *pool = task->server->pools[TENSORD_CPU];
    if (replay->on_gpu) TRY(gpus_pool(task->server, &replay->gpu, true, &pool));
    tensord_status status = table_allocate(table, pool, NULL, runner);
    if (status != TENSORD_E_FULL) return status;
    return FAIL(status, "a replay buffer of %" PRId64 " such rows does not fit: %s",
                table->settings.capacity, error_message());
}

static tensord_status finish_allocation(struct task *task, struct request *request) {
    struct allocation *allocation = task->work;
    replay_of(task)->table = allocation->table;
    allocation->table = NULL;
    if (request) write_description(request, replay_of(task));
    return TENSORD_OK;
}

static void take_name_back(struct replay *replay) {
    struct record *record = replay->waiting.owner;
    if (!replay->table && catalog_find(&replay->server->catalog, record->name) == record)
        catalog_remove(&replay->server->catalog, record);
}

static void release_allocation(struct task *task) {
    struct allocation *allocation = task->work;
    replay_of(task)->is_sizing = false;
    replay_stir(replay_of(task));
    if (allocation->is_creating) take_name_back(replay_of(task));
    table_free(allocation->table);
}

static tensord_status attempt_sizing(struct request *request, struct waiter *waiter) {
    static const struct task_kind kind = {run_allocation, finish_allocation, release_allocation};
    const struct sizing *sizing = (struct sizing *)waiter;
    struct replay *replay = sizing->replay;
    if (replay->table || !sizing->model) {
        write_description(request, replay);
        return TENSORD_OK;
    }
    if (replay->is_sizing) return STATUS_DEFER;
    struct task *task = task_new(request->server, &kind, sizeof(struct allocation));
    if (!task) return FAIL_NOMEM();
    task->record = record_ref(replay->waiting.owner);
    struct allocation *allocation = task->work;
    *allocation = (struct allocation){calloc(1, sizeof(struct table)), sizing->is_creating};
    replay->is_sizing = true;
    return task_run(request, task,
                    allocation->table ? replay_lay_out(replay, sizing->model, allocation->table)
                                      : FAIL_NOMEM());
}

static void release_sizing(struct waiter *waiter) {
    struct sizing *sizing = (struct sizing *)waiter;
    node_drop(&sizing->model);
    record_unref(sizing->replay->waiting.owner);
}

tensord_status serve_describe(struct request *request) {
    static const struct waiter_kind kind = {sizeof(struct sizing), attempt_sizing, release_sizing,
                                            "sizing"};
    struct replay *replay = NULL;
    AUTO_NODE struct node *model = NULL;
    TRY(read_replay(request, &replay));
    if (!skip_nil(&request->arguments))
        TRY(read_tree(&request->arguments, &request->blocks, NULL, &model));
    bool is_creating = read_bool(&request->arguments) && replay->creator == request->connection;
    TRY(arguments_end(request));
    record_ref(replay->waiting.owner);
    struct sizing sizing = {{&kind}, replay, node_take(&model), is_creating};
    return waiter_serve(request, &replay->waiting, &sizing.waiter);
}
