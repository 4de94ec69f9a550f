#include "tests/faults/data.h"

#include <stdio.h>

#include "tests/faults/run.h"

enum { NUMBERS = 4096, IMAGE_BYTES = 64 << 10 };

static int64_t ids[NUMBERS];
static float floats[3 * NUMBERS];
static bool flags[NUMBERS];
static uint8_t images[LARGE_ROWS * IMAGE_BYTES];

__attribute__((constructor)) static void fill(void) {
    for (int at = 0; at < NUMBERS; at++) flags[at] = (ids[at] = at) % 4 == 3;
    for (int at = 0; at < 3 * NUMBERS; at++) floats[at] = (float)at / 2;
    for (size_t at = 0; at < sizeof images; at++) images[at] = (uint8_t)(at % 251);
}

tensord_value *small_rows(int first, int count) {
    tensord_value *rows = GIVEN(tensord_new, 1, INTS(count));
    MUST(tensord_set_array(rows, KEY("id"), &VECTOR(TENSORD_INT64, count, ids + first)));
    MUST(tensord_set_array(rows, KEY("x"),
                           &(tensord_array){floats + first, TENSORD_FLOAT32, 2, INTS(count, 3)}));
    MUST(tensord_set_array(rows, KEY("next", "done"), &VECTOR(TENSORD_BOOL, count, flags + first)));
    return rows;
}

tensord_value *large_rows(void) {
    tensord_value *rows = GIVEN(tensord_new, 1, INTS(LARGE_ROWS));
    MUST(tensord_set_array(rows, KEY("id"), &VECTOR(TENSORD_INT64, LARGE_ROWS, ids)));
    MUST(tensord_set_array(
        rows, KEY("image"),
        &(tensord_array){images, TENSORD_UINT8, 2, INTS(LARGE_ROWS, IMAGE_BYTES)}));
    return rows;
}

tensord_value *wide_rows(void) {
    tensord_value *rows = GIVEN(tensord_new, 1, INTS(ROWS));
    for (int at = 0; at < WIDE_LEAVES; at++) {
        char key[128];
        snprintf(key, sizeof key, "%0100d", at);
        MUST(tensord_set_array(rows, KEY(key), &VECTOR(TENSORD_INT64, ROWS, ids + at)));
    }
    return rows;
}

tensord_value *stored(const char *name, tensord_value *data) {
    tensord_value *copy = NULL;
    MUST(tensord_copy_to(store, data, device, &copy));
    own_value(copy);
    return name ? GIVEN(tensord_name, store, name, NULL, copy) : copy;
}
