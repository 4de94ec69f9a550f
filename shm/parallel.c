#include "shm/parallel.h"

#include <pthread.h>
#include <sched.h>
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

static int start_with(const pthread_attr_t *attributes, pthread_t *thread,
                      void *(*function)(void *), void *argument) {
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failure = pthread_create(thread, attributes, function, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return failure;
}

int thread_start(pthread_t *thread, void *(*function)(void *), void *argument) {
    return start_with(NULL, thread, function, argument);
}

// Linux may start a thread on its creator's CPU, and leave it there for longer than a copy takes.
static int start_elsewhere(pthread_t *thread, struct shared_loop *loop) {
    cpu_set_t others;
    int cpu = sched_getcpu();
    pthread_attr_t attributes;
    if (cpu < 0 || sched_getaffinity(0, sizeof others, &others) || pthread_attr_init(&attributes))
        return thread_start(thread, take_parts, loop);
    CPU_CLR((size_t)cpu, &others);
    pthread_attr_setaffinity_np(&attributes, sizeof others, &others);
    int failure = start_with(&attributes, thread, take_parts, loop);
    pthread_attr_destroy(&attributes);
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
           started + 1 < count / PARTS_PER_THREAD && start_elsewhere(&helpers[started], &loop) == 0)
        started++;
    take_parts(&loop);
    while (started) pthread_join(helpers[--started], NULL);
}

struct runner transient_threads = {run_transient, 5 << 20};
