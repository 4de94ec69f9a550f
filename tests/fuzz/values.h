// Inputs that are one msgpack list. mutator.c changes them value by value, so that they stay so.
//
// Two forms stand for what a mutation could not keep right. A string that starts with `$` is a
// number that the target looks up, and the map `{nil: value}` is the bytes of a frame of that
// value.
#pragma once

#include "proto/wire.h"
#include "tests/fuzz/fuzz.h"

#define AUTO_ZONE CLEANUP(zone_drop)
static inline void zone_drop(msgpack_zone **zone) { msgpack_zone_free(*zone); }
static inline msgpack_zone *zone_new(void) { return msgpack_zone_new(MSGPACK_ZONE_CHUNK_SIZE); }
#define AUTO_BUFFER CLEANUP(buffer_free)

// The items of an input, or none if it is no list.
struct reader input_open(const void *bytes, size_t length, msgpack_zone *zone);

// Reads the notation of seeds: [lists], {framed values}, numbers, nil, true, false, bare words as
// strings, '' as an empty one, and <width numbers...> as bytes.
struct reader values_parse(const char *text, msgpack_zone *zone);
// Adds the list of these values as a seed.
void seed_add_values(struct reader values);

msgpack_object list_of(struct reader values);
msgpack_object framed(msgpack_object value, msgpack_zone *zone);
static inline msgpack_object read_value(struct reader *reader) {
    if (!reader->left) return (msgpack_object){MSGPACK_OBJECT_NIL};
    reader->left--;
    return *reader->next++;
}

// Appends the value as a frame, with the two forms replaced. `look_up` may be NULL.
typedef uint64_t name_lookup(struct slice name);
void frame_append(struct buffer *buffer, msgpack_object value, name_lookup *look_up);
void buffer_append(struct buffer *buffer, const void *bytes, size_t length);
