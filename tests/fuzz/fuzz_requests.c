// The daemon's decoding of frames and requests, and all that they reach. An input is a script.
#include "tests/fuzz/stage.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length) {
    AUTO_ZONE msgpack_zone *zone = zone_new();
    stage_play(input_open(bytes, length, zone));
    stage_clear();
    return 0;
}

// A seed that the daemon refused would leave what follows in it untried.
static void add_seed(const char *text, struct reader script) {
    seed_add_values(script);
    stage_play(script);
    if (stage_failures) fprintf(stderr, "%s\n", text);
    CHECK(!stage_failures);
    stage_clear();
}

void fuzz_start(bool wants_seeds) {
    stage_open();
    if (wants_seeds) scripts_each(add_seed);
}
