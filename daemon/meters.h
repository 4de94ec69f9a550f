// Counts of what the daemon has done, and how long it took. Only the loop thread uses this.
#pragma once

#include "proto/wire.h"
#include "shm/host.h"

// It starts anew whenever a call has waited for another client.
struct timing {
    enum op op;
    int64_t began;
};

static inline struct timing timing_from_now(enum op op) { return (struct timing){op, host_now()}; }

#define TRAFFIC_FIELD(name) uint64_t name;
struct meters {
    int64_t started;
    TENSORD_TRAFFIC(TRAFFIC_FIELD)
    struct meter {
        int64_t calls, failures, nanoseconds;
        int64_t latency[TENSORD_LATENCY_BUCKETS];
    } operations[OP_COUNT];
};
#undef TRAFFIC_FIELD

void meters_note_call(struct meters *meters, struct timing timing, tensord_status status);
// Writes one list, of the operations that have been used.
void meters_write_operations(const struct meters *meters, struct writer *writer);
