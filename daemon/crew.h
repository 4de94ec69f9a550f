// The worker threads. One worker takes each chore; idle ones help with its parallel loops.
#pragma once

#include <stdatomic.h>

#include "daemon/list.h"
#include "shm/parallel.h"
#include "tensor/error.h"

struct chore {
    struct link link;
    void (*run)(struct chore *chore, struct runner *runner);
    bool is_urgent;
};

struct crew {
    struct runner runner;
    struct runner urgent; // for a client that is waiting, and so has no use for its CPU
    pthread_mutex_t lock;
    pthread_cond_t has_work, loop_ended;
    struct link queued, loops, finished;
    atomic_int queued_count;
    bool stopping;
    int size;
    struct worker *threads;
    void (*on_finished)(struct crew *crew); // called on a worker
};

// crew_stop must follow, even after a failure.
tensord_status crew_start(struct crew *crew, int size, void (*on_finished)(struct crew *crew));
// Waits for the chores that have begun, and drops the others.
void crew_stop(struct crew *crew);

void crew_submit(struct crew *crew, struct chore *chore);
// NULL if there is none.
struct chore *crew_take_finished(struct crew *crew);
