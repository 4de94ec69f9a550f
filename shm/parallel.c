#include "shm/parallel.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>

#include "shm/host.h"

// Memory is saturated well before this many threads copy.
enum { MAX_THREADS = 8, PARTS_PER_THREAD = 4 };

void parallel_for(struct runner *runner, int64_t count, part_function *function, void *context) {
    if (runner && count > 1) runner->run(runner, count, function, context);
    else
        for (int64_t part = 0; part < count; part++) function(context, part);
}

struct shared_loop {
    atomic_int_fast64_t next;
    int64_t count;
    part_function *function;
    void *context;
};

static void *take_parts(void *argument) {
    struct shared_loop *loop = argument;
    for (int64_t part; (part = loop->next++) < loop->count;) loop->function(loop->context, part);
    return NULL;
}

int thread_start(pthread_t *thread, void *(*function)(void *), void *argument) {
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failure = pthread_create(thread, NULL, function, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return failure;
}

static void run_transient(struct runner *runner, int64_t count, part_function *function,
                          void *context) {
    (void)runner;
    static atomic_int cpus;
    if (!cpus) cpus = host_cpus("");
    struct shared_loop loop = {0, count, function, context};
    pthread_t helpers[MAX_THREADS - 1];
    int started = 0;
    while (started + 1 < MAX_THREADS && started + 1 < cpus &&
           started + 1 < count / PARTS_PER_THREAD &&
           thread_start(&helpers[started], take_parts, &loop) == 0)
        started++;
    take_parts(&loop);
    while (started) pthread_join(helpers[--started], NULL);
}

struct runner transient_threads = {run_transient, 5 << 20};
