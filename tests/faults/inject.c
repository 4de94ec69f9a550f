#include "tests/faults/inject.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

// Then even a persistent fault ends, since some work is rightly tried again until it succeeds.
#define OUTAGE_NANOSECONDS INT64_C(100000000)
enum { OUTAGE_CALLS = 1000 };

extern const char __executable_start[];

static enum fault_side own_side;
static struct books own_books;
struct control *control;
struct books *books = &own_books;

void control_open(enum fault_side side) {
    const char *path = getenv(CONTROL_VARIABLE);
    int fd = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
    control = mmap(NULL, sizeof *control, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (control == MAP_FAILED) abort();
    close(fd);
    own_side = side;
}

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

bool fault_is_due(enum fault_kind kind, const char *call, int error, const void *site) {
    if (!control || !control->is_armed) return false;
    const struct fault *fault = &control->fault;
    if (fault->side != own_side || fault->kind != kind) return false;
    long number = ++control->calls;
    if (number < fault->nth || number > fault->nth + OUTAGE_CALLS) return false;
    if (number > fault->nth && now() > control->outage_end) return false;
    if (number == fault->nth) {
        snprintf(control->first_call, sizeof control->first_call, "%s", call);
        control->first_site = (uintptr_t)site - 1 - (uintptr_t)__executable_start;
        if (fault->persists) control->outage_end = now() + OUTAGE_NANOSECONDS;
    }
    control->errors[error] = true;
    control->failures++;
    errno = error;
    return true;
}
