// The innermost loop of a job: runs of one width, evenly spaced or at row numbers.
#pragma once

#include "shm/isa.h"

enum {
    STREAM_MIN_WIDTH = 512, // narrower runs are mostly partial cache lines
    PATTERN_BYTES = 8192,   // of a fill; stays in the first-level cache
};

struct line {
    char *to;
    const char *from;
    int64_t count, width;
    int64_t to_step, from_step;
    const int64_t *rows; // if set, one side moves by these and not by its step
    int64_t to_row, from_row;
    const struct isa *streaming;
    bool
        repeats; // `from` is the first REPEATED_BYTES of a run that goes on alike; not if streaming
};

// memcpy, but quicker for a run that is not in this core's cache.
void run_copy(char *to, const char *from, size_t length);
void line_copy(const struct line *line);
// Converts if the dtypes differ, and then a run is one element.
void line_move(tensord_dtype to, tensord_dtype from, const struct line *line);
