// Runs the requests that move or allocate tensor bytes.
//
// A small task runs at once on the loop thread, since a hand-off would cost more than it does. A
// large one, or one that has to wait its turn, runs on a worker. Tasks are admitted to a block in
// order of arrival, readers together and a writer alone, so that none sees half of a write.
#pragma once

#include "daemon/request.h"

// About a quarter of a millisecond of copying. Waking workers and then the client costs half that.
#define INLINE_ALLOWANCE (INT64_C(4) << 20)
// Writes may keep the loop thread from its sockets for about a millisecond in all. While no other
// client is busy, one write may take all of that.
#define TURN_WRITE_ALLOWANCE (INT64_C(16) << 20)

struct task;

struct task_kind {
    // On any thread. May give STATUS_DEFER once planning costs more than `allowance`, and is then
    // called again without that bound.
    tensord_status (*run)(struct task *task, int64_t allowance, struct runner *runner);
    // On the loop thread, after `run` has succeeded. `request` is NULL if the client has gone.
    tensord_status (*finish)(struct task *task, struct request *request);
    // On the loop thread, however it has ended: frees what `work` refers to. May be NULL.
    void (*release)(struct task *task);
    // It may take as long as a disk does. So it has workers of its own, and readers do not queue
    // behind the writers that wait for it.
    bool uses_files;
};

// The blocks that a task reads or writes, sorted by address.
struct footprint {
    size_t count;
    struct access {
        struct storage *storage;
        bool writes;
    } *accesses;
    bool known;
};

struct task {
    const struct task_kind *kind;
    struct server *server;
    struct node_list sources; // what it reads, as are the arrays in `memory`
    struct node *target;      // what it writes, or NULL
    struct step_memory memory;
    int step_count;
    struct step *steps;
    struct record *record; // whose version a write advances, or NULL
    bool host_only;        // a write leaves targets on a GPU to the client
    bool on_gpu;           // a reservation is
    struct gpu_uuid gpu;
    size_t block_count;
    struct storage **blocks; // that it has reserved, or has been offered for its results

    void *work; // its kind's own

    // The scheduler's.
    struct chore chore;
    struct link link;
    struct connection *connection;
    uint64_t id;
    struct timing timing;
    struct footprint footprint;
    bool admitted, waits_for_file;
    tensord_status status;
    char *message;
};

// With `work_bytes` of zeros as its work; or NULL.
struct task *task_new(struct server *server, const struct task_kind *kind, size_t work_bytes);
// Takes over the task, and runs it unless setting it up has given a `status`. Returns as a handler
// does, with STATUS_HANDED if the answer comes later.
tensord_status task_run(struct request *request, struct task *task, tensord_status status);
// Likewise for a task that nobody has asked for, which always runs on a worker.
void task_submit(struct task *task, tensord_status status);
// Why one whose `status` is not success has failed.
const char *task_failure(const struct task *task);
// `read` decodes the request into a new task. Returns as a handler does.
tensord_status task_serve(struct request *request, const struct task_kind *kind,
                          tensord_status (*read)(struct request *request, struct task *task));

struct plan task_plan(const struct server *server, int64_t allowance);
// Gives the plan's outputs memory on the host.
tensord_status task_place(struct server *server, struct plan *plan, struct runner *runner);
// Likewise, but first from the task's own blocks. Each that is used leaves NULL behind.
tensord_status task_place_in_blocks(struct task *task, struct plan *plan, struct runner *runner);

// Runs the plan's jobs. On the loop thread, which has no `runner`, idle workers help.
void task_copy(const struct task *task, const struct plan *plan, struct runner *runner);

// Replaces a tree on the host that nothing writes to by a copy in the store, on this thread.
tensord_status task_clone(struct server *server, struct node **tree);

// Answers the tasks that workers have finished, and admits those that waited for them.
void tasks_collect(struct server *server);
// Its tasks still run to the end, so that no write is left half done.
void tasks_forget(struct connection *connection);
// After the crew has stopped.
void tasks_abandon(struct server *server);
