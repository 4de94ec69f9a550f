// What the machine and this process's control groups allow.
#pragma once

#include <stdint.h>

struct host_memory {
    int64_t total;     // the smaller of RAM and the cgroup limit
    int64_t available; // what can still be taken without waking the OOM killer
};

// In bytes, or zeros if that cannot be read.
struct host_process {
    int64_t addresses, data, resident_data; // `data` is what is private and writable
};

// `root` is where /proc and /sys are found: "" outside tests.
struct host_memory host_memory(const char *root);
struct host_process host_process(void);
int host_cpus(const char *root);
int64_t host_ram(void);
int64_t host_page_size(void);
// Nanoseconds on the monotonic clock.
int64_t host_now(void);
// Advice for a large array on the heap that is read at random, where small pages miss the TLB.
void host_prefer_huge_pages(void *start, int64_t bytes);
// Takes the memory behind a part of the heap now, so that it no longer looks available.
void host_make_resident(void *start, int64_t bytes);
