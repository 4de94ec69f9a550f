#include "client/c/local.h"

#include "client/c/blocks.h"
#include "client/c/reaper.h"
#include "shm/gpu_program.h"
#include "shm/host.h"

static tensord_status ask_for_blocks(tensord_store *store, int device, int count,
                                     const int64_t *sizes, struct storage **blocks) {
    struct gpu_uuid uuid;
    if (device) TRY(gpu_uuid_of(device, &uuid));
    AUTO_CALL struct call *call = NULL;
    TRY(call_new(store, OP_RESERVE, device ? 2 : 1, &call));
    write_ints(&call->writer, (size_t)count, sizes);
    if (device) write_bytes(&call->writer, &uuid, sizeof uuid);
    TRY(call_run(&call));
    struct reader holds = read_list(&call->value);
    for (int at = 0; at < count; at++) {
        blocks[at] = storage_ref(call->blocks.find(&call->blocks, read_uint(&holds)));
        if (!blocks[at] || blocks[at]->size < sizes[at] || blocks[at]->device != device)
            return FAIL(TENSORD_E_PROTOCOL, "the daemon did not reserve what was asked");
    }
    return TENSORD_OK;
}

// Blocks that the program has dropped count against the budget until the GPU is done with them.
tensord_status local_reserve(tensord_store *store, int device, int count, const int64_t *sizes,
                             struct storage **blocks) {
    if (device) reaper_catch_up(store, false);
    tensord_status status = ask_for_blocks(store, device, count, sizes, blocks);
    if (status != TENSORD_E_FULL || !gpu_is_usable()) return status;
    reaper_catch_up(store, true);
    return ask_for_blocks(store, device, count, sizes, blocks);
}

// Asks the daemon only for what the shelf lacks.
static tensord_status reserve_outputs(tensord_store *store, struct plan *plan, int count,
                                      int64_t *sizes, struct storage **blocks) {
    int lacking = blocks_reuse(store, count, sizes, blocks);
    if (!lacking) return TENSORD_OK;
    struct storage **fresh = arena_take(&plan->arena, (size_t)lacking, sizeof(struct storage *));
    if (!fresh) return FAIL_NOMEM();
    for (int at = 0, next = 0; at < count; at++) {
        if (blocks[at]) continue;
        fresh[next] = NULL;
        sizes[next++] = sizes[at];
    }
    tensord_status status = local_reserve(store, TENSORD_CPU, lacking, sizes, fresh);
    for (int at = 0; at < count; at++)
        if (!blocks[at] && (blocks[at] = *fresh++)) block_in(store, blocks[at])->is_reusable = true;
    return status;
}

static tensord_status place_on(tensord_store *store, struct plan *plan, int device, bool on_heap,
                               struct storage **blocks) {
    size_t most = (size_t)plan->block_count;
    int64_t *sizes = arena_take(&plan->arena, most, sizeof *sizes);
    AUTO_FREE struct storage **own = calloc(most, sizeof(struct storage *));
    if (!sizes || !own) return FAIL_NOMEM();
    int count = 0;
    for (int at = 0; at < plan->block_count; at++)
        if (plan->block_devices[at] == device) sizes[count++] = plan->block_sizes[at];
    tensord_status status = TENSORD_OK;
    if (device) status = local_reserve(store, device, count, sizes, own);
    else if (!on_heap) status = reserve_outputs(store, plan, count, sizes, own);
    for (int at = 0; at < count && on_heap; at++)
        if (!(own[at] = storage_on_heap(sizes[at]))) status = FAIL_NOMEM();
    for (int at = plan->block_count - 1; at >= 0; at--)
        if (plan->block_devices[at] == device) blocks[at] = own[--count];
    return status;
}

tensord_status local_place(tensord_store *store, struct plan *plan, bool host_on_heap) {
    if (!plan->block_count) return TENSORD_OK;
    AUTO_FREE struct storage **blocks = calloc((size_t)plan->block_count, sizeof(struct storage *));
    tensord_status status = blocks ? TENSORD_OK : FAIL_NOMEM();
    for (int at = 0; at < plan->block_count && !status; at++) {
        int device = plan->block_devices[at];
        if (!blocks[at]) status = place_on(store, plan, device, host_on_heap && !device, blocks);
    }
    if (!status) plan_place(plan, blocks);
    for (int at = 0; blocks && at < plan->block_count; at++) storage_unref(blocks[at]);
    return status;
}

static void run_on_cpu(const struct plan *plan) {
    void *paused = runtime_pause_for(plan->jobs.first ? plan->cost : 0);
    kernel_run(plan, &transient_threads);
    runtime_resume(paused);
}

// Ends at once, since the other side is the CPU's to read or reuse.
static tensord_status transfer(const struct job *job) {
    int device = job->to.device ? job->to.device : job->from.device;
    void *stream = runtime_stream(device);
    void *paused = runtime_pause();
    tensord_status status = gpu_copy(device, stream, job->to.device, side_start(&job->to),
                                     side_start(&job->from), job->width);
    if (!status) status = gpu_finish_stream(device, stream);
    runtime_resume(paused);
    return status;
}

// The driver has taken pageable memory into a buffer of its own by the time that it returns.
static tensord_status upload(tensord_store *store, const struct gpu_program *program, int device,
                             void *stream, struct storage **far) {
    TRY(local_reserve(store, device, 1, &program->size, far));
    void *paused = runtime_pause();
    tensord_status status =
        gpu_copy(device, stream, true, (*far)->data, program->bytes, program->size);
    runtime_resume(paused);
    return status;
}

static tensord_status launch(tensord_store *store, struct plan *plan, const struct job *first,
                             const struct job *end, int device) {
    struct gpu_program program;
    TRY(gpu_program_build(first, end, device, &plan->arena, &program));
    void *stream = runtime_stream(device);
    struct gpu_argument argument = {.far_bytes = program.size, .job_count = program.job_count};
    struct storage *far = NULL; // dropping it is safe, since the reaper waits for the kernel
    tensord_status status = TENSORD_OK;
    if (program.size <= GPU_NEAR_BYTES) memcpy(argument.near, program.bytes, (size_t)program.size);
    else status = upload(store, &program, device, stream, &far);
    argument.far = far ? (uintptr_t)far->data : 0;
    if (!status) status = gpu_launch(device, stream, &argument, program.tiles);
    storage_unref(far);
    return status;
}

static tensord_status prepare(tensord_store *store, struct plan *plan, struct job *job) {
    if (job->to.device != job->from.device) return transfer(job);
    if (job->to.device) return launch(store, plan, job, job->next, job->to.device);
    struct job *next = job->next;
    job->next = NULL;
    int64_t bytes = job->runs * job->width;
    run_on_cpu(
        &(struct plan){.jobs = {job, job}, .bytes = bytes, .cost = job->runs * job->run_cost});
    job->next = next;
    return TENSORD_OK;
}

static tensord_status finish_streams(uint64_t devices) {
    for (; devices; devices &= devices - 1) {
        int device = __builtin_ctzll(devices);
        void *stream = runtime_stream(device);
        void *paused = runtime_pause();
        tensord_status status = gpu_finish_stream(device, stream);
        runtime_resume(paused);
        TRY(status);
    }
    return TENSORD_OK;
}

tensord_status local_run(tensord_store *store, struct plan *plan, bool waits) {
    for (struct job *job = plan->preparations.first; job; job = job->next)
        TRY(prepare(store, plan, job));
    uint64_t launched = 0;
    for (const struct job *job = plan->gpu_jobs.first; job; job = job->next) {
        if (plan->serial || !(launched & DEVICE_BIT(job->to.device)))
            TRY(launch(store, plan, job, plan->serial ? job->next : NULL, job->to.device));
        launched |= DEVICE_BIT(job->to.device);
    }
    run_on_cpu(plan);
    return waits ? finish_streams(launched) : TENSORD_OK;
}

tensord_status local_start_uploads(tensord_store *store, struct plan *plan) {
    for (struct job *job = plan->preparations.first; job; job = job->next) {
        if (job->from.device || !job->to.device) {
            TRY(prepare(store, plan, job));
            continue;
        }
        void *paused = runtime_pause();
        tensord_status status =
            gpu_upload(job->to.device, side_start(&job->to), side_start(&job->from), job->width);
        runtime_resume(paused);
        TRY(status);
    }
    plan->preparations = (struct job_list){0};
    return local_run(store, plan, false);
}

tensord_status local_read(tensord_store *store, const tensord_array *array, tensord_dtype dtype,
                          void *values) {
    AUTO_PLAN struct plan plan = local_plan(store);
    AUTO_NODE struct node *given = NULL;
    AUTO_NODE struct node *readable = NULL;
    AUTO_NODE struct node *target = NULL;
    TRY(leaf_of(array, &given));
    TRY(plan_read(&plan, given, &readable));
    TRY(leaf_of(&(tensord_array){values, dtype, array->ndim, array->shape}, &target));
    struct layout to;
    struct layout from;
    layout_of(target, &to);
    layout_of(readable, &from);
    TRY(plan_copy(&plan, &to, &from, NULL));
    run_on_cpu(&plan);
    return TENSORD_OK;
}

static tensord_status download(void *store, struct node *leaf, struct node **copy) {
    AUTO_PLAN struct plan plan = local_plan(store);
    TRY(plan_copy_to(&plan, leaf, TENSORD_CPU, copy));
    TRY(local_place(store, &plan, true));
    return local_run(store, &plan, false);
}

struct plan local_plan(tensord_store *store) {
    struct plan plan = kernel_plan(host_ram()); // which the row numbers must fit in
    plan.download = download;
    plan.download_context = store;
    return plan;
}
