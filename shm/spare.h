// The memory that this process can still take, and a fence that keeps its heap within that.
//
// The kernel grants a heap more than there is, and kills the process that touches it. Behind the
// fence, which is the process's own RLIMIT_DATA, malloc fails instead, whoever calls it.
#pragma once

#include <stdint.h>

// Left for everything else when the machine is nearly full.
#define HEADROOM (INT64_C(64) << 20)

struct spare {
    int64_t memory;    // of the machine and the cgroups
    int64_t addresses; // under RLIMIT_AS
    int64_t heap;      // under both, and under the RLIMIT_DATA that the process was given
    int64_t heap_taken;
};

// For a process that is tensord's own, before it starts threads.
void spare_raise_fence(void);
// Leaves out `promised` bytes that are about to be taken, and moves the fence if there is one. The
// caller must refuse a promise that would leave less than HEADROOM. It reads several files.
struct spare spare_now(int64_t promised);
