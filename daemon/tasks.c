#include "daemon/tasks.h"

#include "shm/kernel.h"

static void task_free(struct task *task) {
    if (task->kind->release) task->kind->release(task);
    node_list_free(&task->sources);
    for (size_t at = 0; at < task->block_count; at++) storage_unref(task->blocks[at]);
    node_drop(&task->target);
    step_memory_free(&task->memory);
    record_unref(task->record);
    free(task->footprint.accesses);
    free(task->message);
    free(task);
}

struct survey {
    struct footprint *footprint;
    size_t capacity;
    bool writes;
};

static tensord_status note_access(struct node *leaf, void *context) {
    struct survey *survey = context;
    struct footprint *footprint = survey->footprint;
    if (!block_of(leaf->storage)) return TENSORD_OK;
    if (footprint->count == survey->capacity) {
        survey->capacity = 2 * survey->capacity + 16;
        struct access *grown = realloc(footprint->accesses, survey->capacity * sizeof *grown);
        if (!grown) return FAIL_NOMEM();
        footprint->accesses = grown;
    }
    footprint->accesses[footprint->count++] = (struct access){leaf->storage, survey->writes};
    return TENSORD_OK;
}

// Among accesses to one block, a write comes first.
static int by_block(const void *a, const void *b) {
    const struct access *first = a;
    const struct access *second = b;
    if (first->storage == second->storage) return second->writes - first->writes;
    return (uintptr_t)first->storage < (uintptr_t)second->storage ? -1 : 1;
}

static tensord_status survey_task(struct task *task) {
    struct footprint *footprint = &task->footprint;
    if (footprint->known) return TENSORD_OK;
    footprint->count = 0;
    struct survey survey = {.footprint = footprint};
    const struct node_list *reads[] = {&task->sources, &task->memory.arrays};
    for (int list = 0; list < 2; list++)
        for (int at = 0; at < reads[list]->count; at++)
            TRY(tree_visit(reads[list]->nodes[at], note_access, &survey));
    survey.writes = true;
    if (task->target) TRY(tree_visit(task->target, note_access, &survey));
    if (footprint->count)
        qsort(footprint->accesses, footprint->count, sizeof(struct access), by_block);
    footprint->known = true;
    return TENSORD_OK;
}

static bool footprints_clash(const struct footprint *a, const struct footprint *b) {
    for (size_t in_a = 0, in_b = 0; in_a < a->count && in_b < b->count;) {
        struct access first = a->accesses[in_a];
        struct access second = b->accesses[in_b];
        if (first.storage == second.storage && (first.writes || second.writes)) return true;
        if ((uintptr_t)first.storage <= (uintptr_t)second.storage) in_a++;
        else in_b++;
    }
    return false;
}

// Whether another task is in the way: an earlier one, or a reader that has overtaken it. Tasks in
// the list have been surveyed; a new one is only when it matters, and must wait if that fails.
static bool must_wait(struct task *task) {
    bool may_overtake = !task->target && !task->kind->uses_files;
    bool waits = false;
    bool is_earlier = true;
    task->waits_for_file = false;
    LIST_EACH(&task->server->tasks) {
        const struct task *other = CONTAINER_OF(link, struct task, link);
        is_earlier &= other != task;
        if (!(is_earlier || other->admitted) || (!other->target && !task->target) ||
            (may_overtake && other->waits_for_file))
            continue;
        if (!survey_task(task) && !footprints_clash(&other->footprint, &task->footprint)) continue;
        waits = true;
        task->waits_for_file |= other->kind->uses_files || other->waits_for_file;
    }
    return waits;
}

static void run_on_worker(struct chore *chore, struct runner *runner) {
    struct task *task = CONTAINER_OF(chore, struct task, chore);
    task->status = task->kind->run(task, INT64_MAX, runner);
    if (task->status) task->message = strdup(error_message());
}

static void admit(struct task *task) {
    struct server *server = task->server;
    task->admitted = true;
    crew_submit(task->kind->uses_files ? server_file_crew(server) : &server->crew, &task->chore);
}

static tensord_status enqueue(struct task *task) {
    TRY(survey_task(task));
    task->chore.run = run_on_worker;
    link_append(&task->server->tasks, &task->link);
    if (!must_wait(task)) admit(task);
    return TENSORD_OK;
}

void task_submit(struct task *task, tensord_status status) {
    tensord_status refusal = status ? TENSORD_OK : enqueue(task);
    if (!status && !refusal) return; // a worker may be setting the task's status by now
    task->status = refusal;
    task_free(task);
}

// Has a client sleep until its answer, where it would poll. False if it has work of its own.
static bool take_cpu_from(struct connection *connection) {
    channel_set_deferring(&connection->channel, true);
    return !connection->channel.lane || !channel_peer_defers(&connection->channel);
}

static int64_t inline_allowance(const struct task *task) {
    const struct server *server = task->server;
    if (!task->target) return INLINE_ALLOWANCE;
    int64_t left = TURN_WRITE_ALLOWANCE - server->written_this_turn;
    bool is_alone =
        server->census.clients <= 1 && link_is_alone(&server->tasks) && server->crew.size > 1;
    return is_alone || left < INLINE_ALLOWANCE ? left : INLINE_ALLOWANCE;
}

static tensord_status start(struct request *request, struct task *task) {
    task->connection = request->connection;
    if (!must_wait(task)) {
        tensord_status status = task->kind->run(task, inline_allowance(task), NULL);
        if (status != STATUS_DEFER) return status ? status : task->kind->finish(task, request);
    }
    task->chore.is_urgent = take_cpu_from(task->connection);
    TRY(enqueue(task));
    task->connection->task_count++;
    task->id = request->id;
    task->timing = request->timing;
    return STATUS_HANDED;
}

struct task *task_new(struct server *server, const struct task_kind *kind, size_t work_bytes) {
    struct task *task = malloc(sizeof *task + work_bytes); // calloc has no per-thread cache
    if (!task) return NULL;
    *task = (struct task){kind, server, .work = memset(task + 1, 0, work_bytes)};
    return task;
}

tensord_status task_run(struct request *request, struct task *task, tensord_status status) {
    if (!status) status = start(request, task);
    if (status != STATUS_HANDED) task_free(task);
    return status;
}

tensord_status task_serve(struct request *request, const struct task_kind *kind,
                          tensord_status (*read)(struct request *request, struct task *task)) {
    struct task *task = task_new(request->server, kind, 0);
    if (!task) return FAIL_NOMEM();
    tensord_status status = read(request, task);
    return task_run(request, task, status ? status : arguments_end(request));
}

struct plan task_plan(const struct server *server, int64_t allowance) {
    struct plan plan = kernel_plan(pool_usage(server->pools[TENSORD_CPU]).limit);
    plan.allowance = allowance;
    return plan;
}

// Not one that is much larger, which a small result would then keep.
static struct storage *take_block(struct task *task, int64_t size) {
    for (size_t at = 0; task && at < task->block_count; at++) {
        struct storage *block = task->blocks[at];
        if (!block || block->size < size || block->size / 2 > size) continue;
        task->blocks[at] = NULL;
        return block;
    }
    return NULL;
}

static tensord_status place(struct server *server, struct task *task, struct plan *plan,
                            struct runner *runner) {
    if (!plan->block_count) return TENSORD_OK;
    size_t count = (size_t)plan->block_count;
    struct storage **blocks = arena_take(&plan->arena, 2 * count, sizeof(struct storage *));
    int64_t *sizes = arena_take(&plan->arena, count, sizeof *sizes);
    if (!blocks || !sizes) return FAIL_NOMEM();
    struct storage **fresh = blocks + count;
    int lacking = 0;
    for (size_t at = 0; at < count; at++)
        if (!(blocks[at] = take_block(task, plan->block_sizes[at])))
            sizes[lacking++] = plan->block_sizes[at];
    struct pool *pool = server->pools[TENSORD_CPU];
    tensord_status status =
        lacking ? pool_allocate(pool, lacking, sizes, runner, fresh) : TENSORD_OK;
    for (size_t at = 0; at < count && !status; at++)
        if (!blocks[at]) blocks[at] = *fresh++;
    if (!status) plan_place(plan, blocks);
    for (size_t at = 0; at < count; at++) storage_unref(blocks[at]);
    return status;
}

tensord_status task_place(struct server *server, struct plan *plan, struct runner *runner) {
    return place(server, NULL, plan, runner);
}

tensord_status task_place_in_blocks(struct task *task, struct plan *plan, struct runner *runner) {
    return place(task->server, task, plan, runner);
}

void task_copy(const struct task *task, const struct plan *plan, struct runner *runner) {
    struct server *server = task->server;
    struct crew *crew = &server->crew;
    if (!runner && task->target) server->written_this_turn += plan->cost;
    if (!runner && plan->cost >= crew->urgent.least_cost && crew->size > 1 &&
        link_is_alone(&server->tasks) && take_cpu_from(task->connection))
        runner = &crew->urgent;
    kernel_run(plan, runner);
}

tensord_status task_clone(struct server *server, struct node **tree) {
    AUTO_PLAN struct plan plan = task_plan(server, INT64_MAX);
    AUTO_NODE struct node *copy = NULL;
    TRY(tree_map(*tree, plan_clone, &plan, &copy));
    TRY(task_place(server, &plan, NULL));
    kernel_run(&plan, NULL);
    node_replace(tree, node_take(&copy));
    return TENSORD_OK;
}

const char *task_failure(const struct task *task) {
    return task->message ? task->message : "out of heap memory";
}

static void answer(struct task *task) {
    struct connection *connection = task->connection;
    if (!connection) {
        if (!task->status) task->kind->finish(task, NULL);
        return;
    }
    struct request request;
    reply_begin(&request, connection, task->id, task->timing);
    if (task->status) error_set("%s", task_failure(task));
    reply_end(&request, task->status ? task->status : task->kind->finish(task, &request));
    connection->task_count--;
    connection_stir(connection);
}

static void collect_from(struct crew *crew) {
    for (struct chore *chore; crew->size && (chore = crew_take_finished(crew));) {
        struct task *task = CONTAINER_OF(chore, struct task, chore);
        link_remove(&task->link);
        answer(task);
        task_free(task);
    }
}

void tasks_collect(struct server *server) {
    collect_from(&server->crew);
    collect_from(&server->file_crew);
    LIST_EACH(&server->tasks) {
        struct task *task = CONTAINER_OF(link, struct task, link);
        if (task->admitted || must_wait(task)) continue;
        task->timing = timing_from_now(task->timing.op);
        admit(task);
    }
}

void tasks_forget(struct connection *connection) {
    if (!connection->task_count) return;
    LIST_EACH(&connection->server->tasks) {
        struct task *task = CONTAINER_OF(link, struct task, link);
        if (task->connection == connection) task->connection = NULL;
    }
}

void tasks_abandon(struct server *server) {
    LIST_EACH(&server->tasks) {
        link_remove(link);
        task_free(CONTAINER_OF(link, struct task, link));
    }
}
