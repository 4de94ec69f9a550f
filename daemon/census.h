// Whether more clients are making requests than there are CPUs. If so, whoever polls keeps another
// from running.
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { CENSUS_PERIOD_BITS = 23 }; // 8 ms, which is a few time slices

struct census {
    int cpus;
    int clients; // that have made a request in this period
    int64_t period;
    bool is_crowded;
};

// `counted` is the client's own: the last period in which it was counted.
static inline void census_count(struct census *census, int64_t now, int64_t *counted) {
    int64_t period = now >> CENSUS_PERIOD_BITS;
    if (period != census->period) {
        census->is_crowded &= period == census->period + 1 && census->clients > census->cpus;
        census->clients = 0;
        census->period = period;
    }
    if (*counted != period && ++census->clients > census->cpus) census->is_crowded = true;
    *counted = period;
}
