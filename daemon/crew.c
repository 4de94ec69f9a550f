#include "daemon/crew.h"

#include <errno.h>
#include <sched.h>
#include <unistd.h>

#include "shm/host.h"
#include "shm/ring.h"

enum { FEW_WORKERS = 4 }; // with more CPUs than this, one is likely to be idle

struct worker {
    struct crew *crew;
    pthread_t thread;
    int avoided_cpu;
    bool is_idle;
};

struct loop {
    struct link link;
    atomic_int_fast64_t next;
    int64_t count;
    part_function *function;
    void *context;
    atomic_int helpers;
};

static bool run_next_part(struct loop *loop) {
    int64_t part = loop->next++;
    if (part < loop->count) loop->function(loop->context, part);
    return part < loop->count;
}

// While no CPU is idle, Linux wakes a thread beside its waker, and leaves it there for longer than
// most copies take. The CPU of a client that has only just begun to wait is not idle yet. So
// workers are kept off `cpu`, or with -1 let back.
static void steer(struct worker *worker, int cpu) {
    cpu_set_t allowed;
    if (worker->avoided_cpu == cpu || sched_getaffinity(getpid(), sizeof allowed, &allowed)) return;
    if (cpu >= 0) CPU_CLR((size_t)cpu, &allowed);
    pthread_setaffinity_np(worker->thread, sizeof allowed, &allowed);
    worker->avoided_cpu = cpu;
}

static void run_loop(struct crew *crew, bool is_urgent, int64_t count, part_function *function,
                     void *context) {
    int avoided_cpu = is_urgent && crew->size <= FEW_WORKERS ? sched_getcpu() : -1;
    struct loop loop = {.count = count, .function = function, .context = context};
    pthread_mutex_lock(&crew->lock);
    link_append(&crew->loops, &loop.link);
    for (int at = 0; at < crew->size; at++)
        if (crew->threads[at].is_idle) steer(&crew->threads[at], avoided_cpu);
    pthread_mutex_unlock(&crew->lock);
    for (int woken = 1; woken <= count / 2 && woken < crew->size; woken++)
        pthread_cond_signal(&crew->has_work);
    while (run_next_part(&loop)) {}
    for (int64_t end = host_now() + LAST_PART_NANOSECONDS; loop.helpers && host_now() < end;)
        cpu_relax();
    pthread_mutex_lock(&crew->lock);
    link_remove(&loop.link);
    while (loop.helpers) pthread_cond_wait(&crew->loop_ended, &crew->lock);
    pthread_mutex_unlock(&crew->lock);
}

static void run_calmly(struct runner *runner, int64_t count, part_function *function,
                       void *context) {
    run_loop(CONTAINER_OF(runner, struct crew, runner), false, count, function, context);
}

static void run_urgently(struct runner *runner, int64_t count, part_function *function,
                         void *context) {
    run_loop(CONTAINER_OF(runner, struct crew, urgent), true, count, function, context);
}

// A helper leaves as soon as a chore is queued, so that one large request does not hold up others.
static void help(struct crew *crew, struct loop *loop) {
    loop->helpers++;
    pthread_mutex_unlock(&crew->lock);
    while (!crew->queued_count && run_next_part(loop)) {}
    pthread_mutex_lock(&crew->lock);
    if (loop->next >= loop->count) link_remove(&loop->link);
    if (!--loop->helpers) pthread_cond_broadcast(&crew->loop_ended);
}

static void run_chore(struct worker *worker, struct chore *chore) {
    struct crew *crew = worker->crew;
    steer(worker, -1);
    link_remove(&chore->link);
    crew->queued_count--;
    pthread_mutex_unlock(&crew->lock);
    chore->run(chore, chore->is_urgent ? &crew->urgent : &crew->runner);
    pthread_mutex_lock(&crew->lock);
    link_append(&crew->finished, &chore->link);
    pthread_mutex_unlock(&crew->lock);
    crew->on_finished(crew);
    pthread_mutex_lock(&crew->lock);
}

static void rest(struct worker *worker) {
    worker->is_idle = true;
    pthread_cond_wait(&worker->crew->has_work, &worker->crew->lock);
    worker->is_idle = false;
}

static void *work(void *argument) {
    struct worker *worker = argument;
    struct crew *crew = worker->crew;
    pthread_mutex_lock(&crew->lock);
    while (!crew->stopping) {
        if (crew->queued_count)
            run_chore(worker, CONTAINER_OF(crew->queued.next, struct chore, link));
        else if (!link_is_alone(&crew->loops))
            help(crew, CONTAINER_OF(crew->loops.next, struct loop, link));
        else rest(worker);
    }
    pthread_mutex_unlock(&crew->lock);
    return NULL;
}

tensord_status crew_start(struct crew *crew, int size, void (*on_finished)(struct crew *crew)) {
    *crew = (struct crew){{run_calmly, DAEMON_SHARES_FROM}, {run_urgently, DAEMON_SHARES_FROM},
                          PTHREAD_MUTEX_INITIALIZER,        PTHREAD_COND_INITIALIZER,
                          PTHREAD_COND_INITIALIZER,         .on_finished = on_finished};
    link_init(&crew->queued);
    link_init(&crew->loops);
    link_init(&crew->finished);
    crew->threads = calloc((size_t)size, sizeof *crew->threads);
    if (!crew->threads) return FAIL_NOMEM();
    for (; crew->size < size; crew->size++) {
        struct worker *worker = &crew->threads[crew->size];
        *worker = (struct worker){crew, .avoided_cpu = -1};
        errno = thread_start(&worker->thread, work, worker);
        if (errno) return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot start %d worker threads", size);
    }
    return TENSORD_OK;
}

void crew_stop(struct crew *crew) {
    pthread_mutex_lock(&crew->lock);
    crew->stopping = true;
    pthread_mutex_unlock(&crew->lock);
    pthread_cond_broadcast(&crew->has_work);
    for (int at = 0; at < crew->size; at++) pthread_join(crew->threads[at].thread, NULL);
    free(crew->threads);
}

void crew_submit(struct crew *crew, struct chore *chore) {
    pthread_mutex_lock(&crew->lock);
    link_append(&crew->queued, &chore->link);
    crew->queued_count++;
    pthread_mutex_unlock(&crew->lock);
    pthread_cond_signal(&crew->has_work);
}

struct chore *crew_take_finished(struct crew *crew) {
    pthread_mutex_lock(&crew->lock);
    struct link *first = link_is_alone(&crew->finished) ? NULL : crew->finished.next;
    if (first) link_remove(first);
    pthread_mutex_unlock(&crew->lock);
    return first ? CONTAINER_OF(first, struct chore, link) : NULL;
}
