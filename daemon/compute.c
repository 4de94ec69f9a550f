// The operations that move or allocate tensor bytes: plan, allocate, run the kernels, reply.
#include "daemon/gpus.h"
#include "daemon/tasks.h"
#include "shm/kernel.h"
#include "tensor/assign.h"

// Reserving idle memory costs nothing, but it may turn out to lie in pieces that are too small.
enum { IDLE_DISCOUNT = 8 };
// Each of a result's blocks is looked for among them all.
enum { MOST_OFFERS = 64 };

static struct plan plan_for(const struct task *task, int64_t allowance) {
    struct plan plan = task_plan(task->server, allowance);
    if (task->host_only) plan.skipped_devices = ~DEVICE_BIT(TENSORD_CPU);
    return plan;
}

static tensord_status execute(struct task *task, struct plan *plan, struct runner *runner) {
    if (plan->gpu_jobs.first || plan->preparations.first) return FAIL_CLIENT_RUNS_GPU();
    TRY(task_place_in_blocks(task, plan, runner));
    task_copy(task, plan, runner);
    return TENSORD_OK;
}

// Replaces the task's sources by what `step` makes of them.
static tensord_status run_step(struct task *task, const struct step *step, int64_t allowance,
                               struct runner *runner) {
    AUTO_PLAN struct plan plan = plan_for(task, allowance);
    AUTO_LIST struct node_list results = {0};
    TRY(step_apply(step, &task->sources, &plan, &results));
    TRY(execute(task, &plan, runner));
    struct node_list sources = task->sources;
    task->sources = results;
    results = sources;
    return TENSORD_OK;
}

// A block is taken up only if nothing but its one hold has it, so that nobody's data is
// overwritten.
static tensord_status read_offers(struct request *request, struct task *task) {
    struct reader offers = read_list(&request->arguments);
    task->blocks = arena_take(&task->memory.arena, MOST_OFFERS, sizeof(struct storage *));
    if (!task->blocks) return FAIL_NOMEM();
    while (offers.left && task->block_count < MOST_OFFERS) {
        struct storage *block =
            holds_find(&request->connection->holds, read_uint(&offers), HOLD_BLOCK);
        if (!block) return FAIL(TENSORD_E_PROTOCOL, "offered what is not a hold on a block");
        if (block->refs == 1 && !block->device)
            task->blocks[task->block_count++] = storage_ref(block);
    }
    return TENSORD_OK;
}

static tensord_status read_derive(struct request *request, struct task *task) {
    struct reader sources = read_list(&request->arguments);
    while (sources.left) {
        const struct node *first = task->sources.count ? task->sources.nodes[0] : NULL;
        struct node *source = NULL;
        TRY(first && next_is_shifted(sources) ? read_shifted(&sources, first, &source)
                                              : read_source(request, &sources, first, &source));
        TRY(node_list_add(&task->sources, source));
    }
    struct reader steps = read_list(&request->arguments);
    if (steps.left > MAX_STEPS)
        return FAIL(TENSORD_E_LIMIT, "%zu steps; the limit is %d", steps.left, MAX_STEPS);
    task->steps = arena_take(&task->memory.arena, steps.left, sizeof *task->steps);
    if (!task->steps) return FAIL_NOMEM();
    while (steps.left)
        TRY(read_step(&steps, &request->blocks, &task->memory, &task->steps[task->step_count++]));
    return request->arguments.left ? read_offers(request, task) : TENSORD_OK;
}

// A task that is deferred resumes at the step where it stopped.
static tensord_status run_derive(struct task *task, int64_t allowance, struct runner *runner) {
    for (; task->step_count; task->steps++, task->step_count--)
        TRY(run_step(task, task->steps, allowance, runner));
    return TENSORD_OK;
}

static tensord_status finish_derive(struct task *task, struct request *request) {
    if (!request) return TENSORD_OK;
    write_list(&request->writer, (size_t)task->sources.count);
    for (int at = 0; at < task->sources.count && !request->writer.status; at++) {
        TRY(check_stored(task->sources.nodes[at]));
        write_list(&request->writer, 2);
        reply_tree(request, task->sources.nodes[at]);
        const struct node *result = task->sources.nodes[at];
        task->server->meters.rows_gathered += result->ndim ? (uint64_t)result->shape[0] : 1;
    }
    return TENSORD_OK;
}

tensord_status serve_derive(struct request *request) {
    static const struct task_kind derive = {run_derive, finish_derive};
    return task_serve(request, &derive, read_derive);
}

static tensord_status read_assign(struct request *request, struct task *task) {
    TRY(read_stored_source(request, &task->target));
    task->steps = arena_take(&task->memory.arena, 1, sizeof *task->steps);
    if (!task->steps) return FAIL_NOMEM();
    TRY(read_index(&request->arguments, &request->blocks, &task->memory, &task->steps->index));
    struct node *source = NULL;
    TRY(next_is_plain_number(request->arguments)
            ? read_plain_number(&request->arguments, &source)
            : read_source(request, &request->arguments, task->target, &source));
    TRY(node_list_add(&task->sources, source));
    void *record = NULL;
    if (!skip_nil(&request->arguments)) TRY(read_held(request, HOLD_RECORD, &record));
    if (record) task->record = record_ref(record);
    task->host_only = request->arguments.left && read_bool(&request->arguments);
    return TENSORD_OK;
}

static tensord_status try_assign(struct task *task, int64_t allowance, struct runner *runner,
                                 bool *overlaps) {
    AUTO_PLAN struct plan plan = plan_for(task, allowance);
    TRY(assign_plan(task->target, &task->steps->index, task->sources.nodes[0], &plan, overlaps));
    if (*overlaps) return TENSORD_OK;
    catalog_begin_write(&task->server->catalog, task->target);
    tensord_status status = execute(task, &plan, runner);
    catalog_end_write(&task->server->catalog, task->target);
    return status;
}

static tensord_status run_assign(struct task *task, int64_t allowance, struct runner *runner) {
    bool overlaps = false;
    TRY(try_assign(task, allowance, runner, &overlaps));
    if (!overlaps) return TENSORD_OK;
    TRY(run_step(task, &(struct step){.kind = STEP_CLONE}, allowance, runner));
    return try_assign(task, allowance, runner, &overlaps);
}

static tensord_status finish_assign(struct task *task, struct request *request) {
    catalog_note_write(&task->server->catalog, task->target);
    if (task->record) record_update(&task->server->catalog, task->record, NULL);
    if (request) write_uint(&request->writer, task->record ? task->record->version : 0);
    return TENSORD_OK;
}

tensord_status serve_assign(struct request *request) {
    static const struct task_kind assign = {run_assign, finish_assign};
    return task_serve(request, &assign, read_assign);
}

static tensord_status read_reserve(struct request *request, struct task *task) {
    struct reader sizes = read_list(&request->arguments);
    int64_t *list = arena_take(&task->memory.arena, sizes.left, sizeof *list);
    task->steps = arena_take(&task->memory.arena, 1, sizeof *task->steps);
    if (!list || !task->steps) return FAIL_NOMEM();
    *task->steps = (struct step){.list = list};
    while (sizes.left) {
        int64_t size = list[task->steps->length++] = read_int(&sizes);
        if (size <= 0 || size > INT64_MAX / 2) sizes.failed = true;
    }
    task->on_gpu = request->arguments.left;
    if (task->on_gpu) read_gpu(&request->arguments, &task->gpu);
    return read_check(&sizes, "list of sizes");
}

static tensord_status run_reserve(struct task *task, int64_t allowance, struct runner *runner) {
    const struct step *sizes = task->steps;
    AUTO_PLAN struct plan plan = plan_for(task, allowance);
    struct pool *pool = task->server->pools[TENSORD_CPU];
    if (task->on_gpu) TRY(gpus_pool(task->server, &task->gpu, runner, &pool));
    struct pool_usage usage = pool_usage(pool);
    int64_t idle = usage.resident - usage.used;
    for (size_t at = 0; at < sizes->length && !task->on_gpu; at++) {
        bool is_likely_there = sizes->list[at] <= idle;
        if (is_likely_there) idle -= sizes->list[at];
        TRY(plan_spend(&plan, sizes->list[at] / (is_likely_there ? IDLE_DISCOUNT : 1)));
    }
    struct storage **blocks =
        arena_take(&task->memory.arena, sizes->length, sizeof(struct storage *));
    if (!blocks) return FAIL_NOMEM();
    TRY(pool_allocate(pool, (int)sizes->length, sizes->list, runner, blocks));
    task->blocks = blocks;
    task->block_count = sizes->length;
    return TENSORD_OK;
}

static tensord_status finish_reserve(struct task *task, struct request *request) {
    if (!request) return TENSORD_OK;
    write_list(&request->writer, task->block_count);
    for (size_t at = 0; at < task->block_count; at++)
        reply_hold(request, HOLD_BLOCK, task->blocks[at]);
    return TENSORD_OK;
}

tensord_status serve_reserve(struct request *request) {
    static const struct task_kind reserve = {run_reserve, finish_reserve};
    return task_serve(request, &reserve, read_reserve);
}
