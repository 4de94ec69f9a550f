// How work is spread over threads, which belong to whoever calls the kernels.
#pragma once

#include <pthread.h>
#include <stdint.h>

// A helper that is running ends its last part within this, sooner than a sleep and a wake-up would.
enum { LAST_PART_NANOSECONDS = 50000 };

// The daemon copies fewer bytes on one thread, since that is over before a helper has woken.
enum { DAEMON_SHARES_FROM = 3 << 19 };

typedef void part_function(void *context, int64_t part);

// Runs parts 0 to `count - 1`, in any order, and returns when all have run.
struct runner {
    void (*run)(struct runner *runner, int64_t count, part_function *function, void *context);
    int64_t least_cost; // of a copy, in bytes, that pays for getting other threads to work
};

// A NULL runner is the calling thread.
void parallel_for(struct runner *runner, int64_t count, part_function *function, void *context);

// For a library, which should leave no threads behind. They start when needed, and end soon after
// their last use or before a fork. While one caller has them, any other works alone.
extern struct runner transient_threads;
// Has them stop polling, since another process is about to need their CPUs.
void transient_threads_rest(void);

// pthread_create, for a thread that takes no signals.
int thread_start(pthread_t *thread, void *(*function)(void *), void *argument);
