#include "tensor/plan.h"

#include <inttypes.h>
#include <string.h>

// Keeping one leaf keeps its whole block, and keeping a batch's labels must not keep its images. So
// only small leaves share a block, and tiny ones only with each other.
enum { TINY_LEAF = 4 << 10, SMALL_LEAF = 64 << 10, SHARED_BLOCK = 256 << 10 };

// What it costs to start a run, in bytes copied: in sequence, and at a random row.
enum { RUN_COST = 16, ROW_COST = 96 };

// Bounds the heap that one plan takes, which is not the store's.
enum { MAX_JOBS = 1 << 23 };

// Row numbers may always take this much, however small the store.
#define MIN_SCRATCH (INT64_C(256) << 20)
enum { LARGE_SCRATCH = 8 << 20, ROWS_PER_PAGE = 512 };

struct output {
    struct output *next;
    struct node *leaf;
    int block;
    int64_t offset;
};

void plan_free(struct plan *plan) {
    for (struct output *output = plan->outputs; output; output = output->next)
        node_unref(output->leaf);
    arena_free(&plan->arena);
}

static int64_t saturating_add(int64_t a, int64_t b) {
    return __builtin_add_overflow(a, b, &a) ? INT64_MAX : a;
}

tensord_status plan_spend(struct plan *plan, int64_t cost) {
    if (!plan) return STATUS_DEFER;
    plan->cost = saturating_add(plan->cost, cost);
    return plan->cost > plan->allowance ? STATUS_DEFER : TENSORD_OK;
}

tensord_status plan_rows(struct plan *plan, int64_t count, int64_t **rows) {
    int64_t bytes = count * (int64_t)sizeof **rows;
    TRY(plan_spend(plan, bytes));
    if (bytes > plan->budget && bytes > MIN_SCRATCH)
        return FAIL(TENSORD_E_FULL,
                    "an index of %" PRId64 " rows takes %s; the store's budget is %s", count,
                    BYTES(bytes), BYTES(plan->budget));
    *rows = arena_take(&plan->arena, (size_t)count, sizeof **rows);
    if (!*rows) return FAIL_NOMEM();
    // Until it is touched this memory looks available, and could be given to the result as well.
    for (int64_t at = 0; bytes >= LARGE_SCRATCH && at < count; at += ROWS_PER_PAGE) (*rows)[at] = 0;
    return TENSORD_OK;
}

static tensord_status add_block(struct plan *plan, int device, int *block) {
    if (plan->block_count == plan->block_capacity) {
        size_t capacity = 2 * (size_t)plan->block_capacity + 8;
        int64_t *sizes = arena_take(&plan->arena, capacity, sizeof *sizes);
        int *devices = arena_take(&plan->arena, capacity, sizeof *devices);
        if (!sizes || !devices) return FAIL_NOMEM();
        for (int at = 0; at < plan->block_count; at++) {
            sizes[at] = plan->block_sizes[at];
            devices[at] = plan->block_devices[at];
        }
        plan->block_sizes = sizes;
        plan->block_devices = devices;
        plan->block_capacity = (int)capacity;
    }
    *block = plan->block_count++;
    plan->block_sizes[*block] = 0;
    plan->block_devices[*block] = device;
    return TENSORD_OK;
}

static tensord_status reserve(struct plan *plan, struct node *leaf) {
    int64_t bytes = (leaf_bytes(leaf) + LEAF_ALIGNMENT - 1) & -LEAF_ALIGNMENT;
    struct output *output = arena_take(&plan->arena, 1, sizeof *output);
    if (!output) return FAIL_NOMEM();
    int *shared = &plan->shared_blocks[leaf->device != TENSORD_CPU][bytes < TINY_LEAF];
    int block = *shared - 1;
    if (bytes >= SMALL_LEAF || block < 0 || plan->block_sizes[block] >= SHARED_BLOCK ||
        plan->block_devices[block] != leaf->device)
        TRY(add_block(plan, leaf->device, &block));
    if (bytes < SMALL_LEAF) *shared = block + 1;
    *output = (struct output){plan->outputs, node_ref(leaf), block, plan->block_sizes[block]};
    plan->outputs = output;
    leaf->data = NULL;
    plan->block_sizes[block] += bytes;
    return TENSORD_OK;
}

// `strides` leave no gaps, and NULL ones are contiguous.
static tensord_status add_output(struct plan *plan, tensord_dtype dtype, int device, int ndim,
                                 const int64_t *shape, const int64_t *strides, struct node **leaf) {
    if (!plan) return STATUS_DEFER;
    AUTO_NODE struct node *made = NULL;
    TRY(leaf_new(dtype, ndim, shape, strides, &made));
    made->device = device;
    if (node_numel(made)) TRY(reserve(plan, made));
    *leaf = node_take(&made);
    return TENSORD_OK;
}

tensord_status plan_output(struct plan *plan, tensord_dtype dtype, int device, int ndim,
                           const int64_t *shape, struct node **leaf) {
    return add_output(plan, dtype, device, ndim, shape, NULL, leaf);
}

void plan_place(struct plan *plan, struct storage *const *blocks) {
    for (struct output *output = plan->outputs; output; output = output->next) {
        struct storage *block = blocks[output->block];
        leaf_place(output->leaf, block, block->data + output->offset);
    }
}

static inline void set_side(struct side *side, const struct node *leaf, int64_t offset) {
    side->output = leaf->data ? NULL : leaf;
    side->offset = offset;
    side->start = leaf->data;
    side->dtype = leaf->dtype;
    side->device = leaf->device ? leaf_memory(leaf) : TENSORD_CPU;
}

// A job without rows. It is filled in place, since a stack makes one for each leaf of each part.
static inline struct job *job_new(struct plan *plan, int axis_count) {
    struct job *job =
        arena_take(&plan->arena, 1, sizeof *job + (size_t)axis_count * sizeof(struct axis));
    if (!job) return NULL;
    job->next = NULL;
    job->rows = NULL;
    job->to_row = job->from_row = 0;
    job->axis_count = axis_count;
    return job;
}

static inline tensord_status add_job(struct plan *plan, struct job *job) {
    struct job_list *list = job->to.device ? &plan->gpu_jobs : &plan->jobs;
    if (plan->is_preparing) list = &plan->preparations;
    *(list->last ? &list->last->next : &list->first) = job;
    list->last = job;
    if (++plan->job_count > MAX_JOBS)
        return FAIL(TENSORD_E_LIMIT, "too many separate copies in one request; the limit is %d",
                    MAX_JOBS);
    plan->bytes = saturating_add(plan->bytes, job->runs * job->width);
    bool is_long_fill = job->run_cost == job->width; // which reads nothing, so it is twice as fast
    return plan_spend(plan, job->runs * job->run_cost / (is_long_fill ? 2 : 1));
}

// Drops loops of one turn and merges loops that step evenly. Returns how many are left.
static int simplify(struct axis *axes, int count) {
    int kept = 0;
    for (int at = 0; at < count; at++) {
        struct axis inner = axes[at];
        if (inner.size == 1) continue;
        const struct axis *outer = kept ? &axes[kept - 1] : NULL;
        if (outer && outer->to == inner.to * inner.size && outer->from == inner.from * inner.size &&
            outer->row == inner.row * inner.size)
            inner.size *= axes[--kept].size;
        axes[kept++] = inner;
    }
    return kept;
}

static int64_t target_stride(const struct job *job, const struct axis *axis) {
    return llabs(axis->to) + (axis->row ? llabs(job->to_row) : 0);
}

static void move_axis(struct axis *axes, int from, int to) {
    struct axis moved = axes[from];
    for (int step = from < to ? 1 : -1; from != to; from += step) axes[from] = axes[from + step];
    axes[to] = moved;
}

// The loops over rows keep their order, on which a scatter's last write depends.
static void follow_target(struct job *job) {
    for (int at = 1; at < job->axis_count; at++) {
        int place = at;
        while (place && !(job->axes[at].row && job->axes[place - 1].row) &&
               target_stride(job, &job->axes[place - 1]) < target_stride(job, &job->axes[at]))
            place--;
        move_axis(job->axes, at, place);
    }
}

// Puts the loop that walks the source most closely last but one, where kernels can tile it.
static void pair_with_source(struct job *job) {
    int last = job->axis_count - 1;
    int closest = last;
    for (int at = last - 1; at >= 0; at--) {
        int64_t stride = job_source_stride(job, &job->axes[at]);
        if (stride && !job->axes[at].row && stride < job_source_stride(job, &job->axes[closest]))
            closest = at;
    }
    if (closest < last) move_axis(job->axes, closest, last - 1);
}

static void add_rows(struct job *job, const struct indexing *indexing) {
    job->rows = indexing->rows;
    if (indexing->scatters) job->to_row = indexing->stride * dtype_size(job->to.dtype);
    else job->from_row = indexing->stride * dtype_size(job->from.dtype);
    int64_t step = 1;
    for (int dim = indexing->dim + indexing->ndim - 1; dim >= indexing->dim; dim--) {
        job->axes[dim].row = step;
        step *= job->axes[dim].size;
    }
}

tensord_status plan_copy(struct plan *plan, const struct layout *to, const struct layout *from,
                         const struct indexing *indexing) {
    int64_t numel = shape_numel(to->ndim, to->shape);
    if (!numel) return TENSORD_OK;
    struct job *job = job_new(plan, to->ndim);
    if (!job) return FAIL_NOMEM();
    int64_t to_size = dtype_size(to->leaf->dtype);
    int64_t from_size = dtype_size(from->leaf->dtype);
    set_side(&job->to, to->leaf, to->offset * to_size);
    set_side(&job->from, from->leaf, from->offset * from_size);
    job->width = to_size;
    job->runs = numel;
    for (int dim = 0; dim < to->ndim; dim++)
        job->axes[dim] = (struct axis){to->shape[dim], to->strides[dim] * to_size,
                                       from->strides[dim] * from_size, 0};
    if (indexing) add_rows(job, indexing);
    if (!job->to.device) follow_target(job);
    job->axis_count = simplify(job->axes, to->ndim);

    const struct axis *last = job->axis_count ? &job->axes[job->axis_count - 1] : NULL;
    bool ends_contiguous = last && last->to == to_size && !last->row;
    bool fills = ends_contiguous && !last->from;
    if (ends_contiguous && last->from == to_size && job->to.dtype == job->from.dtype) {
        job->width *= last->size;
        job->runs /= last->size;
        job->axis_count--;
    }
    if (!job->to.device) pair_with_source(job);
    int64_t starting = job->rows ? ROW_COST : RUN_COST;
    job->run_cost = job->width + (fills ? starting / last->size : starting);
    return add_job(plan, job);
}

tensord_status plan_copy_whole(struct plan *plan, struct node *to, int64_t offset,
                               struct node *from) {
    int64_t bytes = leaf_bytes(from);
    if (!bytes) return TENSORD_OK;
    struct job *job = job_new(plan, 0);
    if (!job) return FAIL_NOMEM();
    set_side(&job->to, to, offset);
    set_side(&job->from, from, 0);
    job->width = bytes;
    job->runs = 1;
    job->run_cost = bytes + RUN_COST;
    return add_job(plan, job);
}

static tensord_status copy_directly(struct plan *plan, struct node *leaf, int device,
                                    const int64_t *strides, struct node **copy) {
    AUTO_NODE struct node *made = NULL;
    TRY(add_output(plan, leaf->dtype, device, leaf->ndim, leaf->shape, strides, &made));
    made->flags = leaf->flags & TENSORD_UNBATCHED;
    struct layout to;
    struct layout from;
    layout_of(made, &to);
    layout_of(leaf, &from);
    TRY(plan_copy(plan, &to, &from, NULL));
    *copy = node_take(&made);
    return TENSORD_OK;
}

static bool is_in_reach(const struct node *leaf, int device) {
    int memory = leaf_memory(leaf);
    return memory == device ||
           (!memory && strides_span(leaf->ndim, leaf->shape, leaf_strides(leaf)) == 1) ||
           !node_numel(leaf);
}

static tensord_status prepare_on(struct plan *plan, int device, struct node **leaf) {
    struct node *copy = NULL;
    plan->is_preparing = true;
    tensord_status status = copy_directly(plan, *leaf, device, NULL, &copy);
    plan->is_preparing = false;
    if (!status) node_replace(leaf, copy);
    return status;
}

// Between GPUs it goes by way of the host, which needs no peer access.
tensord_status plan_reach(struct plan *plan, struct node *leaf, int device, struct node **reached) {
    AUTO_NODE struct node *moving = node_ref(leaf);
    if (!is_in_reach(leaf, device)) {
        if (!leaf_is_contiguous(leaf)) TRY(prepare_on(plan, leaf->device, &moving));
        if (leaf->device && device) TRY(prepare_on(plan, TENSORD_CPU, &moving));
        TRY(prepare_on(plan, device, &moving));
    }
    *reached = node_take(&moving);
    return TENSORD_OK;
}

tensord_status plan_copy_to(struct plan *plan, struct node *leaf, int device, struct node **copy) {
    if (!plan) return STATUS_DEFER;
    return is_in_reach(leaf, device) ? copy_directly(plan, leaf, device, NULL, copy)
                                     : plan_reach(plan, leaf, device, copy);
}

tensord_status plan_clone(struct node *leaf, void *plan, struct node **copy) {
    return copy_directly(plan, leaf, leaf->device, NULL, copy);
}

// How far apart a dimension's elements lie, or 0 if that says nothing about its place in memory.
static int64_t spacing(const struct node *leaf, int dim) {
    return leaf->shape[dim] > 1 ? llabs(leaf_strides(leaf)[dim]) : 0;
}

// Strides without gaps, in the order of the leaf's own. A dimension without spacing keeps its
// place.
static void strides_in_order(const struct node *leaf, int64_t *strides) {
    int order[TENSORD_MAX_DIMS] = {0}; // outermost first
    for (int dim = 0; dim < leaf->ndim; dim++) {
        int place = order[dim] = dim;
        for (int before = dim - 1; before >= 0; before--) {
            int64_t other = spacing(leaf, order[before]);
            if (!other || other >= spacing(leaf, dim)) continue;
            order[place] = order[before];
            order[place = before] = dim;
        }
    }
    int64_t stride = 1;
    for (int at = leaf->ndim - 1; at >= 0; at--) {
        strides[order[at]] = stride;
        stride *= leaf->shape[order[at]];
    }
}

tensord_status plan_clone_in_order(struct node *leaf, void *plan, struct node **copy) {
    if (leaf->device || !node_numel(leaf)) return plan_clone(leaf, plan, copy);
    int64_t strides[TENSORD_MAX_DIMS];
    strides_in_order(leaf, strides);
    return copy_directly(plan, leaf, TENSORD_CPU, strides, copy);
}

tensord_status plan_read(struct plan *plan, struct node *leaf, struct node **readable) {
    if (leaf_memory(leaf))
        return plan->download ? plan->download(plan->download_context, leaf, readable)
                              : FAIL_CLIENT_RUNS_GPU();
    *readable = node_ref(leaf);
    return TENSORD_OK;
}
