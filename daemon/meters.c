#include "daemon/meters.h"

void meters_note_call(struct meters *meters, struct timing timing, tensord_status status) {
    struct meter *meter = &meters->operations[timing.op];
    int64_t took = host_now() - timing.began;
    uint64_t units = (uint64_t)took / TENSORD_LATENCY_BOUND(0);
    int bucket = units ? 64 - __builtin_clzll(units) : 0;
    meter->calls++;
    meter->failures += status != TENSORD_OK;
    meter->nanoseconds += took;
    meter->latency[bucket < TENSORD_LATENCY_BUCKETS ? bucket : TENSORD_LATENCY_BUCKETS - 1]++;
}

void meters_write_operations(const struct meters *meters, struct writer *writer) {
    size_t used = 0;
    for (enum op op = 0; op < OP_COUNT; op++) used += meters->operations[op].calls > 0;
    write_list(writer, used);
    for (enum op op = 0; op < OP_COUNT; op++) {
        const struct meter *meter = &meters->operations[op];
        if (meter->calls <= 0) continue;
        size_t buckets = TENSORD_LATENCY_BUCKETS;
        while (buckets && !meter->latency[buckets - 1]) buckets--;
        write_map(writer, 5);
        write_string(writer, "name");
        write_string(writer, op_infos[op].name);
        write_field(writer, "calls", meter->calls);
        write_field(writer, "failures", meter->failures);
        write_field(writer, "total_ns", meter->nanoseconds);
        write_string(writer, "latency");
        write_ints(writer, buckets, meter->latency);
    }
}
