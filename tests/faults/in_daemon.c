// What only the daemon has: libuv's calls, a fork of its own, and a check of its books at its end.
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>
#include <uv.h>

#include "tests/faults/inject.h"

#define LIBUV(error, ...) WRAP(SYSTEM, error, -(error), int, __VA_ARGS__)

// clang-format off
WRAP(SYSTEM, EMFILE, -1, int, eventfd, (unsigned count, int flags), (count, flags))
LIBUV(EMFILE, uv_loop_init, (uv_loop_t *loop), (loop))
LIBUV(ENOSPC, uv_poll_init, (uv_loop_t *loop, uv_poll_t *poll, int fd), (loop, poll, fd))
LIBUV(EMFILE, uv_signal_init, (uv_loop_t *loop, uv_signal_t *signal), (loop, signal))
LIBUV(EINVAL, uv_signal_start, (uv_signal_t *signal, uv_signal_cb run, int number), (signal, run, number))
// clang-format on

WRAPPER(pid_t, fork, (void)) {
    pid_t child = FAILS(SYSTEM, fork, EAGAIN) ? -1 : fork();
    if (child > 0) control->guest = child;
    return child;
}

__attribute__((constructor(101))) static void join_test(void) {
    control_open(DAEMON_SIDE);
    if (getenv(LASTING_VARIABLE)) books = &control->daemon;
    else control->guest = getpid();
    int log = open(getenv(LOG_VARIABLE), O_WRONLY | O_APPEND | O_CLOEXEC);
    if (dup2(log, STDERR_FILENO) < 0) abort();
    close(log);
}

__attribute__((destructor(101))) static void check_books(void) {
    if (!books->allocations && !books->mapped_bytes) return;
    fprintf(stderr, "the daemon ends with %ld allocations and %ld mapped bytes\n",
            books->allocations, books->mapped_bytes);
    control->unclean_exits++;
}

// The books find every leak. LeakSanitizer would take most of each short-lived daemon's time.
__attribute__((visibility("default"))) int skips_leak_check(void) __asm__("__lsan_is_turned_off");
int skips_leak_check(void) { return 1; }
