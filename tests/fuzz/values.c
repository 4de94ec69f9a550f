#include "tests/fuzz/values.h"

enum { MAX_PARSED = 128 };

struct reader input_open(const void *bytes, size_t length, msgpack_zone *zone) {
    struct reader items = {0};
    if (length) frame_open((struct slice){bytes, length}, zone, &items);
    return items;
}

msgpack_object list_of(struct reader values) {
    return (msgpack_object){MSGPACK_OBJECT_ARRAY,
                            {.array = {(uint32_t)values.left, (msgpack_object *)values.next}}};
}

msgpack_object framed(msgpack_object value, msgpack_zone *zone) {
    msgpack_object_kv *pair = msgpack_zone_malloc(zone, sizeof *pair);
    *pair = (msgpack_object_kv){{MSGPACK_OBJECT_NIL}, value};
    return (msgpack_object){MSGPACK_OBJECT_MAP, {.map = {1, pair}}};
}

static msgpack_object parse_word(struct slice word) {
    if (slice_is(word, "nil")) return (msgpack_object){MSGPACK_OBJECT_NIL};
    if (slice_is(word, "true") || slice_is(word, "false"))
        return (msgpack_object){MSGPACK_OBJECT_BOOLEAN, {.boolean = *word.bytes == 't'}};
    char *end = NULL;
    int64_t integer = strtoll(word.bytes, &end, 10);
    if (end == word.bytes + word.length)
        return (msgpack_object){integer < 0 ? MSGPACK_OBJECT_NEGATIVE_INTEGER
                                            : MSGPACK_OBJECT_POSITIVE_INTEGER,
                                {.i64 = integer}};
    double real = strtod(word.bytes, &end);
    if (end == word.bytes + word.length)
        return (msgpack_object){MSGPACK_OBJECT_FLOAT64, {.f64 = real}};
    uint32_t length = slice_is(word, "''") ? 0 : (uint32_t)word.length;
    return (msgpack_object){MSGPACK_OBJECT_STR, {.str = {length, word.bytes}}};
}

static msgpack_object bytes_of(struct reader numbers, msgpack_zone *zone) {
    size_t width = read_uint(&numbers);
    char *bytes = msgpack_zone_malloc(zone, width * numbers.left + 1);
    for (size_t at = 0; at < numbers.left; at++)
        memcpy(bytes + at * width, &numbers.next[at].via, width);
    return (msgpack_object){MSGPACK_OBJECT_BIN, {.bin = {(uint32_t)(width * numbers.left), bytes}}};
}

static struct reader parse_until_closed(const char **text, msgpack_zone *zone) {
    msgpack_object *values = msgpack_zone_malloc(zone, MAX_PARSED * sizeof *values);
    for (size_t count = 0;; count++) {
        *text += strspn(*text, " ");
        struct slice word = {*text, strcspn(*text, " []{}<>")};
        char first = **text;
        *text += word.length ? word.length : first != '\0';
        if (strchr("]}>", first)) return (struct reader){values, count};
        CHECK(count < MAX_PARSED);
        struct reader inner = word.length ? (struct reader){0} : parse_until_closed(text, zone);
        if (first == '[') values[count] = list_of(inner);
        else if (first == '{') values[count] = framed(list_of(inner), zone);
        else values[count] = first == '<' ? bytes_of(inner, zone) : parse_word(word);
    }
}

struct reader values_parse(const char *text, msgpack_zone *zone) {
    struct reader values = parse_until_closed(&text, zone);
    CHECK(!*text);
    return values;
}

void buffer_append(struct buffer *buffer, const void *bytes, size_t length) {
    CHECK(buffer_reserve(buffer, length + 1));
    if (length) memcpy(buffer->data + buffer->end, bytes, length);
    buffer->end += length;
}

static int append_packed(void *buffer, const char *bytes, size_t length) {
    buffer_append(buffer, bytes, length);
    return 0;
}

void seed_add_values(struct reader values) {
    AUTO_BUFFER struct buffer seed = {0};
    msgpack_pack_object(&(msgpack_packer){&seed, append_packed}, list_of(values));
    seed_add(seed.data, seed.end);
}

static void write_value(struct writer *writer, msgpack_object value, name_lookup *look_up) {
    const msgpack_object_union *via = &value.via;
    if (value.type == MSGPACK_OBJECT_ARRAY) {
        write_list(writer, via->array.size);
        for (uint32_t at = 0; at < via->array.size; at++)
            write_value(writer, via->array.ptr[at], look_up);
    } else if (value.type == MSGPACK_OBJECT_MAP && via->map.size == 1 &&
               via->map.ptr->key.type == MSGPACK_OBJECT_NIL) {
        AUTO_BUFFER struct buffer inner = {0};
        frame_append(&inner, via->map.ptr->val, look_up);
        write_bytes(writer, inner.data, inner.end);
    } else if (look_up && value.type == MSGPACK_OBJECT_STR && via->str.size > 1 &&
               *via->str.ptr == '$') {
        write_uint(writer, look_up((struct slice){via->str.ptr + 1, via->str.size - 1}));
    } else {
        msgpack_pack_object(&(msgpack_packer){writer->buffer, append_packed}, value);
    }
}

void frame_append(struct buffer *buffer, msgpack_object value, name_lookup *look_up) {
    struct writer writer;
    frame_begin(&writer, buffer);
    write_value(&writer, value, look_up);
    CHECK_OK(frame_end(&writer));
}
