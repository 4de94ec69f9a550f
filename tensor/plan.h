// A copy plan: the new leaves that an operation needs, and the jobs that fill them.
//
// Planning moves no tensor bytes. Whoever runs the plan allocates `block_sizes`, calls plan_place
// and hands the jobs to a kernel. Jobs may run in any order and at once, unless `serial` is set.
// Planners take a NULL plan to mean "views only", and answer STATUS_DEFER where bytes must move.
#pragma once

#include "tensor/arena.h"
#include "tensor/node.h"

enum { LEAF_ALIGNMENT = 256 };

// Where a job starts to read or write. The planner's sources must outlive the plan.
struct side {
    const struct node *output; // if set, this stands for `start` once it is placed
    char *start;
    int64_t offset;
    tensord_dtype dtype;
    int device;
};

static inline char *side_start(const struct side *side) {
    return (side->output ? side->output->data : side->start) + side->offset;
}

// One loop of a job, and how far each turn moves: in bytes, and along the job's `rows`.
struct axis {
    int64_t size, to, from, row;
};

// Copies, gathers, scatters and fills are all one thing: nested loops around a run of bytes.
// A fill is a copy whose source does not move. Between dtypes, a run is one element.
struct job {
    struct job *next;
    struct side to, from;
    int64_t width, runs;      // bytes written by a run; runs in all
    int64_t run_cost;         // in bytes copied, or the equivalent in time
    const int64_t *rows;      // checked and private, or NULL
    int64_t to_row, from_row; // bytes that a row number moves either side
    int axis_count;
    struct axis axes[]; // outermost first
};

// How far apart the turns of a loop lie in the source. Row numbers count as if they were in order.
static inline int64_t job_source_stride(const struct job *job, const struct axis *axis) {
    return llabs(axis->from) + (axis->row ? llabs(job->from_row) : 0);
}

// The row numbers that an index picks, laid over dimensions `dim` to `dim + ndim` of a job.
struct indexing {
    const int64_t *rows;
    int dim, ndim;
    int64_t stride; // in elements
    bool scatters;
};

// Mask kernels, which the runner provides. `compact` writes the positions of at most `count`
// nonzero bytes and returns how many; it may scribble on MASK_SLACK more.
enum { MASK_SLACK = 64 };
struct mask_kernels {
    int64_t (*count)(const uint8_t *mask, int64_t length);
    int64_t (*compact)(const uint8_t *mask, int64_t length, int64_t count, int64_t *positions);
};

struct job_list {
    struct job *first, *last;
};

struct plan {
    // Set by the runner.
    const struct mask_kernels *masks;
    int64_t allowance; // the cost past which planning answers STATUS_DEFER
    int64_t budget;    // the store's, so that what can never fit is refused before any work

    // Copies a leaf to the host. NULL in the daemon, which never touches device memory.
    tensord_status (*download)(void *context, struct node *leaf, struct node **copy);
    void *download_context;
    uint64_t skipped_devices; // an assignment checks its targets on these, but does not write them

    struct arena arena;
    // These run first, one at a time. Only they cross devices, each as a single run.
    struct job_list preparations;
    struct job_list jobs;     // on the host
    struct job_list gpu_jobs; // whose source is on the same GPU, or is a single value on the host
    int job_count;
    struct output *outputs;
    int64_t *block_sizes;
    int *block_devices;
    int block_count, block_capacity;
    int shared_blocks[2][2]; // being filled with small and tiny leaves, plus one: host, GPU
    int64_t bytes;           // that the jobs write
    int64_t cost;            // in bytes copied, or the equivalent in time
    bool serial;
    bool is_preparing;
};

#define AUTO_PLAN CLEANUP(plan_free)
void plan_free(struct plan *plan);

// Accounts for work that planning is about to do, or that the plan will.
tensord_status plan_spend(struct plan *plan, int64_t cost);
// Room for row numbers, which lasts as long as the plan.
tensord_status plan_rows(struct plan *plan, int64_t count, int64_t **rows);

// A new contiguous leaf, which has no memory until plan_place.
tensord_status plan_output(struct plan *plan, tensord_dtype dtype, int device, int ndim,
                           const int64_t *shape, struct node **leaf);
void plan_place(struct plan *plan, struct storage *const *blocks);

// The layouts have one shape. `indexing` may be NULL.
tensord_status plan_copy(struct plan *plan, const struct layout *to, const struct layout *from,
                         const struct indexing *indexing);
// The short way to copy all of a contiguous leaf to `offset` bytes into another of its dtype.
tensord_status plan_copy_whole(struct plan *plan, struct node *to, int64_t offset,
                               struct node *from);
// A private contiguous copy on any device.
tensord_status plan_copy_to(struct plan *plan, struct node *leaf, int device, struct node **copy);
// `leaf` itself if a job on `device` can read it, and otherwise a copy there.
tensord_status plan_reach(struct plan *plan, struct node *leaf, int device, struct node **reached);
// `leaf` itself if the planner can read it now, and otherwise a copy that it can.
tensord_status plan_read(struct plan *plan, struct node *leaf, struct node **readable);
// A private contiguous copy on the leaf's own device. A leaf_mapper whose context is the plan.
tensord_status plan_clone(struct node *leaf, void *plan, struct node **copy);
// Likewise, but on the host its dimensions lie in memory in the leaf's order, as torch's clone has.
tensord_status plan_clone_in_order(struct node *leaf, void *plan, struct node **copy);

#define FAIL_CLIENT_RUNS_GPU()                                                                     \
    FAIL(TENSORD_E_DEVICE, "the daemon copies only on the host; a client launches copies on a "    \
                           "GPU")
