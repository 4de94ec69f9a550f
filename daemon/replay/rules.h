// What a buffer was told about its keys, and the roles that this gives the leaves of a row.
#pragma once

#include "proto/replay.h"

struct rules {
    struct arena arena;
    bool has_done_keys; // even none, so that the usual ones do not count
    size_t count;
    tensord_key_rule *items;
};

// Free the arena afterwards, even after a failure.
tensord_status read_rules(struct reader *reader, struct rules *rules);
bool rules_equal(const struct rules *a, const struct rules *b);
// Goes between packing_begin and packing_finish. With `sums`, n-step samples will be taken.
tensord_status rules_apply(const struct rules *rules, bool sums, struct packing *packing);
