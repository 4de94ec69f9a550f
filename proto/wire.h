// Frames, and the msgpack in them. A frame is a 32-bit big-endian length and one array.
#pragma once

#include <msgpack.h>
#include <string.h>

#include "proto/ops.h"
#include "tensor/error.h"

enum { FRAME_HEADER = 4 };

// A queue of bytes, from `start` to `end`. A zeroed one is empty.
struct buffer {
    char *data;
    size_t start, end, capacity;
};

static inline size_t buffer_length(const struct buffer *buffer) {
    return buffer->end - buffer->start;
}
// Makes room for `length` more bytes at `end`.
bool buffer_reserve(struct buffer *buffer, size_t length);
void buffer_consume(struct buffer *buffer, size_t length);
void buffer_free(struct buffer *buffer);

// Appends one frame to a buffer. A failure is remembered until frame_end, so writes need no checks.
struct writer {
    struct buffer *buffer;
    size_t before; // the bytes that were queued already
    tensord_status status;
};

void frame_begin(struct writer *writer, struct buffer *buffer);
// Begins `[id, op, ...]`, to be followed by `arguments` values.
void request_begin(struct writer *writer, struct buffer *buffer, uint64_t id, enum op op,
                   size_t arguments);
// On failure the frame is taken back.
tensord_status frame_end(struct writer *writer);
void frame_cancel(struct writer *writer);

void write_nil(struct writer *writer);
void write_bool(struct writer *writer, bool value);
void write_int(struct writer *writer, int64_t value);
void write_uint(struct writer *writer, uint64_t value);
void write_double(struct writer *writer, double value);
void write_string(struct writer *writer, const char *string);
void write_bytes(struct writer *writer, const void *bytes, size_t length);
void write_list(struct writer *writer, size_t count);
void write_map(struct writer *writer, size_t count);
void write_ints(struct writer *writer, size_t count, const int64_t *values);
// One pair of a map.
static inline void write_field(struct writer *writer, const char *key, int64_t value) {
    write_string(writer, key);
    write_int(writer, value);
}

// Walks an array. A missing or mistyped value reads as zero and is remembered until read_end.
struct reader {
    const msgpack_object *next;
    size_t left;
    bool failed;
};

struct slice {
    const char *bytes;
    size_t length;
};

// Checks a frame's body and unpacks it. The reader points into `body` and `zone`.
tensord_status frame_open(struct slice body, msgpack_zone *zone, struct reader *reader);

static inline bool next_is(const struct reader *reader, msgpack_object_type type) {
    return reader->left && reader->next->type == type;
}
// Consumes the next value only if it is nil.
bool skip_nil(struct reader *reader);
bool read_bool(struct reader *reader);
int64_t read_int(struct reader *reader);
uint64_t read_uint(struct reader *reader);
// Takes an integer too.
double read_double(struct reader *reader);
struct slice read_string(struct reader *reader);
struct slice read_bytes(struct reader *reader);
struct reader read_list(struct reader *reader);
// Reads a list of at most `capacity` integers and returns its length.
int read_ints(struct reader *reader, int capacity, int64_t *values);
// Reads the value under `key` in the map that comes next, without consuming the map.
struct reader map_lookup(const struct reader *reader, const char *key);

// Fails if a value was wrong. read_end also does if some are left.
tensord_status read_check(const struct reader *reader, const char *what);
tensord_status read_end(const struct reader *reader, const char *what);

static inline bool slice_is(struct slice slice, const char *string) {
    return strnlen(string, slice.length + 1) == slice.length &&
           memcmp(slice.bytes, string, slice.length) == 0;
}
// For messages.
struct text text_slice(struct slice slice);
