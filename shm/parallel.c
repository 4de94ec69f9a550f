#include "shm/parallel.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>

#include "shm/host.h"
#include "shm/ring.h"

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

static void take_parts(struct shared_loop *loop) {
    for (int64_t part; (part = loop->next++) < loop->count;) loop->function(loop->context, part);
}

struct helper {
    struct shared_loop *loop;
    pthread_t thread;
    pthread_mutex_t ending; // keeps the thread alive while its affinity is set
    atomic_bool is_done;
};

static void *help(void *argument) {
    struct helper *helper = argument;
    take_parts(helper->loop);
    pthread_mutex_lock(&helper->ending);
    helper->is_done = true;
    pthread_mutex_unlock(&helper->ending);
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
static int start_elsewhere(struct helper *helper, struct shared_loop *loop) {
    *helper = (struct helper){loop, .ending = PTHREAD_MUTEX_INITIALIZER};
    cpu_set_t others;
    int cpu = sched_getcpu();
    pthread_attr_t attributes;
    if (cpu < 0 || sched_getaffinity(0, sizeof others, &others) || pthread_attr_init(&attributes))
        return thread_start(&helper->thread, help, helper);
    CPU_CLR((size_t)cpu, &others);
    pthread_attr_setaffinity_np(&attributes, sizeof others, &others);
    int failure = start_with(&attributes, &helper->thread, help, helper);
    pthread_attr_destroy(&attributes);
    return failure;
}

// A helper that is late may be waiting out another program's time slice, so it gets this CPU.
static void finish(struct helper *helper, int64_t due) {
    while (!helper->is_done && host_now() < due) cpu_relax();
    int cpu = sched_getcpu();
    pthread_mutex_lock(&helper->ending);
    if (!helper->is_done && cpu >= 0) {
        cpu_set_t here;
        CPU_ZERO(&here);
        CPU_SET((size_t)cpu, &here);
        pthread_setaffinity_np(helper->thread, sizeof here, &here);
    }
    pthread_mutex_unlock(&helper->ending);
    pthread_join(helper->thread, NULL);
    pthread_mutex_destroy(&helper->ending);
}

static void run_transient(struct runner *runner, int64_t count, part_function *function,
                          void *context) {
    (void)runner;
    static atomic_int cpus;
    if (!cpus) cpus = host_cpus("");
    struct shared_loop loop = {0, count, function, context};
    struct helper helpers[MAX_THREADS - 1];
    int started = 0;
    while (started + 1 < MAX_THREADS && started + 1 < cpus &&
           started + 1 < count / PARTS_PER_THREAD && start_elsewhere(&helpers[started], &loop) == 0)
        started++;
    take_parts(&loop);
    int64_t due = host_now() + LAST_PART_NANOSECONDS;
    while (started) finish(&helpers[--started], due);
}

struct runner transient_threads = {run_transient, 5 << 20};
