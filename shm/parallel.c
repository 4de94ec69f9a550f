#include "shm/parallel.h"

#include <sched.h>
#include <semaphore.h>
#include <signal.h>

#include "shm/host.h"
#include "shm/ring.h"

enum {
    MAX_THREADS = 8, // memory is saturated well before this many copy
    PARTS_PER_THREAD = 2,
    SHARE_FROM = 512 << 10,
    // After a loop a helper polls for about as long as waking it would take, and then sleeps.
    POLL_NANOSECONDS = 40000,
    STAY_NANOSECONDS = 200000000,
};

void parallel_for(struct runner *runner, int64_t count, part_function *function, void *context) {
    if (runner && count > 1) runner->run(runner, count, function, context);
    else
        for (int64_t part = 0; part < count; part++) function(context, part);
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

struct loop {
    atomic_int_fast64_t next;
    int64_t count;
    part_function *function;
    void *context;
};

static void take_parts(struct loop *loop) {
    for (int64_t part; (part = loop->next++) < loop->count;) loop->function(loop->context, part);
}

enum state { GONE, POLLING, ASLEEP, INVITED, WORKING, AWAITED, DISMISSED };

static struct helper {
    alignas(CACHE_LINE) atomic_int state;
    sem_t call, answer; // what the helper sleeps on, and what its caller does
    struct loop *loop;
    pthread_t thread;
    int avoided_cpu;
} helpers[MAX_THREADS - 1];

// Held by the one caller that has the helpers. None of them ends meanwhile.
static pthread_mutex_t hired = PTHREAD_MUTEX_INITIALIZER;

static bool change(struct helper *helper, int from, int to) {
    return atomic_compare_exchange_strong(&helper->state, &from, to);
}

static void call(struct helper *helper, int state) {
    if (atomic_exchange(&helper->state, state) == ASLEEP) sem_post(&helper->call);
}

static bool sleep_until_called(struct helper *helper) {
    int64_t end = host_now() + STAY_NANOSECONDS;
    struct timespec until = {end / 1000000000, end % 1000000000};
    return !sem_clockwait(&helper->call, CLOCK_MONOTONIC, &until);
}

static bool retire(struct helper *helper) {
    if (pthread_mutex_trylock(&hired)) return false;
    pthread_detach(helper->thread);
    helper->state = GONE;
    pthread_mutex_unlock(&hired);
    return true;
}

static void *help(void *argument) {
    struct helper *helper = argument;
    while (helper->state != DISMISSED) {
        if (change(helper, INVITED, WORKING)) {
            take_parts(helper->loop);
            if (atomic_exchange(&helper->state, POLLING) == AWAITED) sem_post(&helper->answer);
        }
        for (int64_t end = host_now() + POLL_NANOSECONDS;
             helper->state == POLLING && host_now() < end;)
            cpu_relax();
        change(helper, POLLING, ASLEEP);
        if (helper->state == ASLEEP && !sleep_until_called(helper) && retire(helper)) break;
    }
    return NULL;
}

// Linux may wake a thread on its waker's CPU, and leave it there for longer than a copy takes.
static bool steer_away(struct helper *helper, int cpu) {
    cpu_set_t others;
    if (cpu < 0 || helper->avoided_cpu == cpu || sched_getaffinity(0, sizeof others, &others))
        return true;
    CPU_CLR((size_t)cpu, &others);
    if (!CPU_COUNT(&others)) return false;
    pthread_setaffinity_np(helper->thread, sizeof others, &others);
    helper->avoided_cpu = cpu;
    return true;
}

static bool invite(struct helper *helper, struct loop *loop) {
    if (helper->state == GONE) {
        sem_init(&helper->call, false, 0);
        sem_init(&helper->answer, false, 0);
        helper->avoided_cpu = -1;
        helper->state = POLLING;
        if (thread_start(&helper->thread, help, helper)) helper->state = GONE;
    }
    if (helper->state == GONE || !steer_away(helper, sched_getcpu())) return false;
    helper->loop = loop;
    call(helper, INVITED);
    return true;
}

// A helper that is late may be waiting out another program's time slice, so it gets this CPU.
static void await(struct helper *helper, int64_t due) {
    if (change(helper, INVITED, POLLING)) return;
    while (helper->state == WORKING && host_now() < due) cpu_relax();
    if (!change(helper, WORKING, AWAITED)) return;
    int cpu = sched_getcpu();
    cpu_set_t here;
    CPU_ZERO(&here);
    if (cpu >= 0) CPU_SET((size_t)cpu, &here);
    pthread_setaffinity_np(helper->thread, sizeof here, &here);
    while (helper->state == AWAITED) sem_wait(&helper->answer);
    helper->avoided_cpu = -1;
    steer_away(helper, sched_getcpu());
}

static void run_transient(struct runner *runner, int64_t count, part_function *function,
                          void *context) {
    (void)runner;
    static atomic_int cpus;
    if (!cpus) cpus = host_cpus("");
    struct loop loop = {0, count, function, context};
    if (cpus < 2 || pthread_mutex_trylock(&hired)) {
        take_parts(&loop);
        return;
    }
    int invited = 0;
    while (invited + 1 < MAX_THREADS && invited + 1 < cpus &&
           invited + 1 < (count + 1) / PARTS_PER_THREAD && invite(&helpers[invited], &loop))
        invited++;
    take_parts(&loop);
    int64_t due = host_now() + LAST_PART_NANOSECONDS;
    while (invited) await(&helpers[--invited], due);
    pthread_mutex_unlock(&hired);
}

struct runner transient_threads = {run_transient, SHARE_FROM};

void transient_threads_rest(void) {
    for (int at = 0; at < MAX_THREADS - 1 && helpers[at].state != GONE; at++)
        if (helpers[at].state == POLLING) change(&helpers[at], POLLING, ASLEEP);
}

// Python warns of a fork from a process with threads, and unloaded code must have none.
__attribute__((destructor)) static void dismiss_helpers(void) {
    if (pthread_mutex_trylock(&hired)) return;
    for (struct helper *helper = helpers; helper < helpers + (MAX_THREADS - 1); helper++) {
        if (helper->state == GONE) continue;
        call(helper, DISMISSED);
        pthread_join(helper->thread, NULL);
        helper->state = GONE;
    }
    pthread_mutex_unlock(&hired);
}

static void forget_helpers(void) {
    pthread_mutex_init(&hired, NULL);
    for (int at = 0; at < MAX_THREADS - 1; at++) helpers[at].state = GONE;
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(dismiss_helpers, NULL, forget_helpers);
}
