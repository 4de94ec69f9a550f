// Runs copy plans on the CPU. Nothing else moves tensor bytes.
#pragma once

#include "shm/isa.h"
#include "shm/parallel.h"

// A plan that may do any amount of work, for a store with this budget.
static inline struct plan kernel_plan(int64_t budget) {
    return (struct plan){.masks = &isa_best()->masks, .allowance = INT64_MAX, .budget = budget};
}

// Runs the plan's jobs on the host. Its outputs must have been placed.
void kernel_run(const struct plan *plan, struct runner *runner);
