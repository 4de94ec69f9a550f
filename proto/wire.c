#include "proto/wire.h"

#include <arpa/inet.h>

#define OP_INFO(NAME, name, kind) {#name, OP_##kind},
const struct op_info op_infos[OP_COUNT] = {OPS(OP_INFO)};

enum { MAX_NESTING = 16, KEPT_CAPACITY = 128 << 10 };

bool buffer_reserve(struct buffer *buffer, size_t length) {
    if (buffer->capacity - buffer->end >= length) return true;
    size_t used = buffer_length(buffer);
    if (buffer->start) memmove(buffer->data, buffer->data + buffer->start, used);
    buffer->start = 0;
    buffer->end = used;
    if (buffer->capacity >= 2 * used + length) return true; // so that moving stays amortised
    size_t capacity = 2 * used + length + 256;
    char *data = realloc(buffer->data, capacity);
    if (!data) return false;
    buffer->data = data;
    buffer->capacity = capacity;
    return true;
}

void buffer_consume(struct buffer *buffer, size_t length) {
    buffer->start += length;
    if (buffer->start < buffer->end) return;
    buffer->start = buffer->end = 0;
    if (buffer->capacity > KEPT_CAPACITY) buffer_free(buffer);
}

void buffer_free(struct buffer *buffer) {
    free(buffer->data);
    *buffer = (struct buffer){0};
}

static size_t frame_length(const struct writer *writer) {
    return buffer_length(writer->buffer) - writer->before - FRAME_HEADER;
}

static inline int append(void *context, const char *bytes, size_t length) {
    struct writer *writer = context;
    struct buffer *buffer = writer->buffer;
    if (buffer->capacity - buffer->end < length) {
        if (writer->status) return -1;
        if (buffer_length(buffer) - writer->before + length > FRAME_HEADER + MAX_FRAME)
            writer->status = TENSORD_E_LIMIT;
        else if (!buffer_reserve(buffer, length)) writer->status = TENSORD_E_NOMEM;
        if (writer->status) return -1;
    }
    if (length) memcpy(buffer->data + buffer->end, bytes, length);
    buffer->end += length;
    return 0;
}

// A fresh packer each time lets the compiler inline `append` into msgpack's own inline code.
#define PACK(type, ...) msgpack_pack_##type(&(msgpack_packer){writer, append}, ##__VA_ARGS__)
#define FLATTEN __attribute__((flatten))

FLATTEN void write_double(struct writer *writer, double value) { PACK(double, value); }
FLATTEN void write_nil(struct writer *writer) { PACK(nil); }
FLATTEN void write_bool(struct writer *writer, bool value) { value ? PACK(true) : PACK(false); }
FLATTEN void write_int(struct writer *writer, int64_t value) { PACK(int64, value); }
FLATTEN void write_uint(struct writer *writer, uint64_t value) { PACK(uint64, value); }
FLATTEN void write_list(struct writer *writer, size_t count) { PACK(array, count); }
FLATTEN void write_map(struct writer *writer, size_t count) { PACK(map, count); }

FLATTEN void write_string(struct writer *writer, const char *string) {
    size_t length = strlen(string);
    PACK(str, length);
    PACK(str_body, string, length);
}

void write_bytes(struct writer *writer, const void *bytes, size_t length) {
    PACK(bin, length);
    PACK(bin_body, bytes, length);
}

void write_ints(struct writer *writer, size_t count, const int64_t *values) {
    write_list(writer, count);
    for (size_t at = 0; at < count; at++) write_int(writer, values[at]);
}

void frame_begin(struct writer *writer, struct buffer *buffer) {
    *writer = (struct writer){buffer, buffer_length(buffer), TENSORD_OK};
    append(writer, "\0\0\0", FRAME_HEADER);
}

void request_begin(struct writer *writer, struct buffer *buffer, uint64_t id, enum op op,
                   size_t arguments) {
    frame_begin(writer, buffer);
    write_list(writer, 2 + arguments);
    write_uint(writer, id);
    write_string(writer, op_infos[op].name);
}

void frame_cancel(struct writer *writer) {
    writer->buffer->end = writer->buffer->start + writer->before;
}

tensord_status frame_end(struct writer *writer) {
    if (!writer->status && frame_length(writer) > MAX_FRAME) writer->status = TENSORD_E_LIMIT;
    if (writer->status) frame_cancel(writer);
    if (writer->status == TENSORD_E_LIMIT)
        return FAIL(TENSORD_E_LIMIT, "a message is past the limit of %s", BYTES(MAX_FRAME));
    if (writer->status) return FAIL_NOMEM();
    uint32_t length = htonl((uint32_t)frame_length(writer));
    memcpy(writer->buffer->data + writer->buffer->start + writer->before, &length, FRAME_HEADER);
    return TENSORD_OK;
}

// What follows a tag from 0xc0 up: a big-endian count of `width` bytes, then `fixed` bytes, and for
// each counted unit one byte or else `values` values.
static const struct tag {
    uint8_t width, fixed, values;
} tags[32] = {
    [0x04] = {1},       [0x05] = {2},       [0x06] = {4},       [0x07] = {1, 1}, [0x08] = {2, 1},
    [0x09] = {4, 1},    [0x0a] = {0, 4},    [0x0b] = {0, 8},    [0x0c] = {0, 1}, [0x0d] = {0, 2},
    [0x0e] = {0, 4},    [0x0f] = {0, 8},    [0x10] = {0, 1},    [0x11] = {0, 2}, [0x12] = {0, 4},
    [0x13] = {0, 8},    [0x14] = {0, 2},    [0x15] = {0, 3},    [0x16] = {0, 5}, [0x17] = {0, 9},
    [0x18] = {0, 17},   [0x19] = {1},       [0x1a] = {2},       [0x1b] = {4},    [0x1c] = {2, 0, 1},
    [0x1d] = {4, 0, 1}, [0x1e] = {2, 0, 2}, [0x1f] = {4, 0, 2},
};

// msgpack-c allocates for whatever count an array claims, so five bytes could ask for gigabytes.
// This confirms, without allocating, that the body is exactly one value and holds all it claims.
static bool is_well_formed(const uint8_t *at, const uint8_t *end) {
    uint64_t left[MAX_NESTING + 1] = {1};
    for (int depth = 0;;) {
        while (!left[depth])
            if (!depth--) return at == end;
        if (at == end) return false;
        left[depth]--;
        uint8_t first = *at++;
        if (first < 0x80 || first >= 0xe0) continue;
        struct tag tag = {.values = first < 0x90 ? 2 : first < 0xa0};
        uint64_t count = first & (first < 0xa0 ? 0x0f : 0x1f);
        if (first >= 0xc0) {
            tag = tags[first - 0xc0];
            if (end - at < tag.width) return false;
            count = 0;
            for (int byte = 0; byte < tag.width; byte++) count = count << 8 | *at++;
        }
        if (tag.values) {
            if (depth == MAX_NESTING) return false;
            left[++depth] = count * tag.values;
        } else {
            if ((uint64_t)(end - at) < count + tag.fixed) return false;
            at += count + tag.fixed;
        }
    }
}

tensord_status frame_open(struct slice body, msgpack_zone *zone, struct reader *reader) {
    const uint8_t *bytes = (const uint8_t *)body.bytes;
    msgpack_object root;
    msgpack_unpack_return result = MSGPACK_UNPACK_PARSE_ERROR;
    if (is_well_formed(bytes, bytes + body.length))
        result = msgpack_unpack(body.bytes, body.length, NULL, zone, &root);
    if (result == MSGPACK_UNPACK_NOMEM_ERROR) return FAIL_NOMEM();
    if (result != MSGPACK_UNPACK_SUCCESS || root.type != MSGPACK_OBJECT_ARRAY)
        return FAIL(TENSORD_E_PROTOCOL, "a frame must be one whole msgpack array, at most %d deep",
                    MAX_NESTING);
    *reader = (struct reader){root.via.array.ptr, root.via.array.size, false};
    return TENSORD_OK;
}

static const msgpack_object_union *take(struct reader *reader, msgpack_object_type type) {
    static const msgpack_object_union zero = {.str = {0, ""}};
    if (!next_is(reader, type)) {
        reader->failed = true;
        reader->left = 0; // ends the caller's loop
        return &zero;
    }
    reader->left--;
    return &reader->next++->via;
}

bool skip_nil(struct reader *reader) {
    return next_is(reader, MSGPACK_OBJECT_NIL) && take(reader, MSGPACK_OBJECT_NIL);
}

bool read_bool(struct reader *reader) { return take(reader, MSGPACK_OBJECT_BOOLEAN)->boolean; }

uint64_t read_uint(struct reader *reader) {
    return take(reader, MSGPACK_OBJECT_POSITIVE_INTEGER)->u64;
}

int64_t read_int(struct reader *reader) {
    if (next_is(reader, MSGPACK_OBJECT_NEGATIVE_INTEGER))
        return take(reader, MSGPACK_OBJECT_NEGATIVE_INTEGER)->i64;
    uint64_t value = read_uint(reader);
    reader->failed |= value > INT64_MAX;
    return value > INT64_MAX ? 0 : (int64_t)value;
}

double read_double(struct reader *reader) {
    if (next_is(reader, MSGPACK_OBJECT_FLOAT32)) return take(reader, MSGPACK_OBJECT_FLOAT32)->f64;
    if (next_is(reader, MSGPACK_OBJECT_FLOAT64)) return take(reader, MSGPACK_OBJECT_FLOAT64)->f64;
    return (double)read_int(reader);
}

// msgpack may give NULL for no bytes, which memcpy and its like do not take.
static struct slice slice_of(const char *bytes, size_t length) {
    return (struct slice){length ? bytes : "", length};
}

struct slice read_string(struct reader *reader) {
    msgpack_object_str string = take(reader, MSGPACK_OBJECT_STR)->str;
    return slice_of(string.ptr, string.size);
}

struct slice read_bytes(struct reader *reader) {
    msgpack_object_bin bytes = take(reader, MSGPACK_OBJECT_BIN)->bin;
    return slice_of(bytes.ptr, bytes.size);
}

struct reader read_list(struct reader *reader) {
    msgpack_object_array array = take(reader, MSGPACK_OBJECT_ARRAY)->array;
    return (struct reader){array.ptr, array.size, reader->failed};
}

int read_ints(struct reader *reader, int capacity, int64_t *values) {
    struct reader list = read_list(reader);
    int count = 0;
    while (list.left && count < capacity) values[count++] = read_int(&list);
    reader->failed |= list.failed || list.left;
    return count;
}

struct reader map_lookup(const struct reader *reader, const char *key) {
    if (next_is(reader, MSGPACK_OBJECT_MAP)) {
        msgpack_object_map map = reader->next->via.map;
        for (uint32_t at = 0; at < map.size; at++)
            if (slice_is(read_string(&(struct reader){&map.ptr[at].key, 1, false}), key))
                return (struct reader){&map.ptr[at].val, 1, false};
    }
    return (struct reader){.failed = true};
}

tensord_status read_check(const struct reader *reader, const char *what) {
    return reader->failed ? FAIL(TENSORD_E_PROTOCOL, "malformed %s", what) : TENSORD_OK;
}

tensord_status read_end(const struct reader *reader, const char *what) {
    return reader->left ? FAIL(TENSORD_E_PROTOCOL, "too many values in %s", what)
                        : read_check(reader, what);
}

struct text text_slice(struct slice slice) {
    char string[sizeof(struct text)] = {0};
    memcpy(string, slice.bytes, slice.length < sizeof string ? slice.length : sizeof string - 1);
    return text_quote(string);
}
