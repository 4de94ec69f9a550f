#include "shm/host.h"

#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif

enum { FILE_BYTES = 8192 };

static bool read_file(const char *folder, const char *name, char text[FILE_BYTES]) {
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/%s", folder, name) >= (int)sizeof path) return false;
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return false;
    ssize_t length = read(fd, text + 1, FILE_BYTES - 2);
    close(fd);
    text[0] = '\n'; // so that every line follows one
    text[length > 0 ? length + 1 : 1] = '\0';
    return length > 0;
}

// The number after `label`, or -1.
static int64_t number_after(const char *text, const char *label) {
    const char *at = strstr(text, label);
    if (!at) return -1;
    at += strlen(label);
    char *end = NULL;
    int64_t number = strtoll(at, &end, 10);
    return end == at ? -1 : number;
}

static int64_t read_number(const char *folder, const char *name, const char *label) {
    char text[FILE_BYTES];
    return read_file(folder, name, text) ? number_after(text, label) : -1;
}

static int64_t at_most(int64_t value, int64_t bound) {
    return bound >= 0 && bound < value ? bound : value;
}

// Visits this process's group and its ancestors, any of which may set a limit. In a container the
// outer ones do not exist, and the mount's root is the container's own.
typedef void group_visitor(const char *folder, bool unified, void *context);
static void visit_groups(const char *root, const char *controller, group_visitor *visit,
                         void *context) {
    char text[FILE_BYTES];
    if (!read_file(root, "proc/self/cgroup", text)) return;
    char *rest = text;
    for (char *line; (line = strsep(&rest, "\n"));) {
        strsep(&line, ":");
        char *controllers = strsep(&line, ":");
        if (!line) continue;
        bool unified = !*controllers;
        bool listed = unified;
        for (const char *name; (name = strsep(&controllers, ","));)
            listed |= strcmp(name, controller) == 0;
        for (char *cut = line + strlen(line); listed && cut; cut = strrchr(line, '/')) {
            char folder[PATH_MAX];
            *cut = '\0';
            if (snprintf(folder, sizeof folder, "%s/sys/fs/cgroup/%s%s", root,
                         unified ? "" : controller, line) < (int)sizeof folder)
                visit(folder, unified, context);
        }
    }
}

static void limit_memory(const char *folder, bool unified, void *context) {
    struct host_memory *memory = context;
    int64_t limit = read_number(folder, unified ? "memory.max" : "memory.limit_in_bytes", "");
    if (limit < 0 || limit > INT64_MAX / 2) return;
    memory->total = at_most(memory->total, limit);
    int64_t used = read_number(folder, unified ? "memory.current" : "memory.usage_in_bytes", "");
    char stat[FILE_BYTES];
    if (read_file(folder, "memory.stat", stat)) // the file cache makes way
        used -= number_after(stat, unified ? "\nactive_file " : "\ntotal_active_file ") +
                number_after(stat, unified ? "\ninactive_file " : "\ntotal_inactive_file ");
    memory->available = at_most(memory->available, used < limit ? limit - used : 0);
}

int64_t host_ram(void) {
    static _Atomic int64_t ram;
    if (!ram) ram = sysconf(_SC_PHYS_PAGES) * host_page_size();
    return ram;
}

struct host_memory host_memory(const char *root) {
    int64_t ram = host_ram();
    int64_t available = read_number(root, "proc/meminfo", "\nMemAvailable:") * 1024;
    struct host_memory memory = {ram, at_most(ram, available)};
    visit_groups(root, "memory", limit_memory, &memory);
    return memory;
}

struct host_process host_process(void) {
    enum { SIZE, RESIDENT, SHARED, DATA = 5, FIELDS };
    char text[FILE_BYTES];
    int64_t bytes[FIELDS] = {0};
    char *next = read_file("", "proc/self/statm", text) ? text : NULL;
    for (int at = 0; next && at < FIELDS; at++)
        bytes[at] = strtoll(next, &next, 10) * host_page_size();
    return (struct host_process){bytes[SIZE], bytes[DATA], bytes[RESIDENT] - bytes[SHARED]};
}

static void limit_cpus(const char *folder, bool unified, void *context) {
    int64_t quota = read_number(folder, unified ? "cpu.max" : "cpu.cfs_quota_us", "");
    int64_t period = unified ? read_number(folder, "cpu.max", " ")
                             : read_number(folder, "cpu.cfs_period_us", "");
    int *cpus = context;
    if (quota > 0 && period > 0) *cpus = (int)at_most(*cpus, (quota + period - 1) / period);
}

int host_cpus(const char *root) {
    cpu_set_t allowed;
    int cpus = sched_getaffinity(0, sizeof allowed, &allowed) ? (int)sysconf(_SC_NPROCESSORS_ONLN)
                                                              : CPU_COUNT(&allowed);
    visit_groups(root, "cpu", limit_cpus, &cpus);
    return cpus;
}

int64_t host_page_size(void) { return getpagesize(); }

int64_t host_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

void host_prefer_huge_pages(void *start, int64_t bytes) {
    int64_t lead = (int64_t)((uintptr_t)start % (uintptr_t)host_page_size());
    if (bytes >= 2 << 20) madvise((char *)start - lead, (size_t)(lead + bytes), MADV_HUGEPAGE);
}

void host_make_resident(void *start, int64_t bytes) {
    int64_t lead = (int64_t)((uintptr_t)start % (uintptr_t)host_page_size());
    if (!bytes || !madvise((char *)start - lead, (size_t)(lead + bytes), MADV_POPULATE_WRITE))
        return;
    volatile char *memory = start;
    for (int64_t at = 0, step = host_page_size(); at < bytes; at += step) memory[at] = memory[at];
}
