// Mutates the inputs of values.h. Changing their bytes would mostly give broken msgpack, which
// reaches no handler.
#include <math.h>

#include "tensor/random.h"
#include "tensor/step.h"
#include "tests/fuzz/values.h"

size_t LLVMFuzzerMutate(uint8_t *bytes, size_t length, size_t most);
size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t length, size_t most, unsigned seed);
size_t LLVMFuzzerCustomCrossOver(const uint8_t *bytes, size_t length, const uint8_t *other,
                                 size_t other_length, uint8_t *result, size_t most, unsigned seed);

enum { GROWTH = 32 };

static uint64_t key, drawn;
static uint32_t below(size_t bound) {
    return (uint32_t)random_below(random_at(key, drawn++), bound);
}
#define ONE_OF(array) (array)[below(COUNT_OF(array))]

// A map counts as its keys and values in turn.
static uint32_t child_count(const msgpack_object *value) {
    if (value->type == MSGPACK_OBJECT_MAP) return 2 * value->via.map.size;
    return value->type == MSGPACK_OBJECT_ARRAY ? value->via.array.size : 0;
}

static size_t count_values(const msgpack_object *value) {
    size_t count = 1;
    for (uint32_t at = 0; at < child_count(value); at++)
        count += count_values(&value->via.array.ptr[at]);
    return count;
}

static msgpack_object *value_numbered(msgpack_object *value, size_t *number) {
    msgpack_object *found = (*number)-- ? NULL : value;
    for (uint32_t at = 0; !found && at < child_count(value); at++)
        found = value_numbered(&value->via.array.ptr[at], number);
    return found;
}

static msgpack_object *any_value(msgpack_object *root) {
    return value_numbered(root, &(size_t){below(count_values(root))});
}

static msgpack_object copy_of(msgpack_object value, msgpack_zone *zone) {
    if (!child_count(&value)) return value;
    msgpack_object *children = msgpack_zone_malloc(zone, child_count(&value) * sizeof value);
    for (uint32_t at = 0; at < child_count(&value); at++)
        children[at] = copy_of(value.via.array.ptr[at], zone);
    value.via.array.ptr = children;
    return value;
}

static msgpack_object integer_near(int64_t old) {
    static const int64_t edges[] = {255,           256,       1024,      4096,         65536,
                                    1 << 20,       1 << 30,   INT32_MAX, UINT32_MAX,   MAX_ELEMENTS,
                                    INT64_MAX / 2, INT64_MAX, INT64_MIN, -MAX_ELEMENTS};
    uint64_t choices[] = {(uint64_t)old + below(5) - 2,
                          (uint64_t)old + below(3) - 1,
                          (uint64_t)old << (1 + below(4)),
                          (uint64_t)below(8) - 2,
                          below(40),
                          (uint64_t)ONE_OF(edges) + below(3) - 1};
    int64_t value = (int64_t)ONE_OF(choices);
    bool is_negative = value < 0 && below(16);
    return (msgpack_object){is_negative ? MSGPACK_OBJECT_NEGATIVE_INTEGER
                                        : MSGPACK_OBJECT_POSITIVE_INTEGER,
                            {.i64 = value}};
}

// Another word of the same sort.
static msgpack_object word_like(struct slice old) {
    static const char *const others[] = {"dict", "stack",      "slice",     "...",     "",    "a",
                                         "done", "next",       "reward",    "$b0",     "$t0", "$r0",
                                         "$l0",  "terminated", "truncated", "discount"};
    const char *word = ONE_OF(others);
    for (int at = 0; at < OP_COUNT; at++)
        if (slice_is(old, op_infos[at].name)) word = ONE_OF(op_infos).name;
    for (int at = 0; at < STEP_COUNT; at++)
        if (slice_is(old, step_infos[at].name)) word = ONE_OF(step_infos).name;
    for (int at = 0; at < TENSORD_DTYPE_COUNT; at++)
        if (slice_is(old, dtypes[at].name)) word = ONE_OF(dtypes).name;
    return (msgpack_object){MSGPACK_OBJECT_STR, {.str = {(uint32_t)strlen(word), word}}};
}

// Strings and bytes are laid out alike.
static void mutate_bytes(msgpack_object_str *old, msgpack_zone *zone) {
    uint8_t *bytes = msgpack_zone_malloc(zone, old->size + GROWTH);
    if (old->size) memcpy(bytes, old->ptr, old->size);
    old->ptr = (char *)bytes;
    if (old->size && below(2))
        bytes[below(old->size) & (below(2) ? ~0U : ~3U)] = (uint8_t)below(12);
    else old->size = (uint32_t)LLVMFuzzerMutate(bytes, old->size, old->size + below(GROWTH) + 1);
}

static void insert(msgpack_object *list, msgpack_object item, msgpack_zone *zone) {
    msgpack_object_array old = list->via.array;
    msgpack_object *items = msgpack_zone_malloc(zone, (old.size + 1) * sizeof item);
    uint32_t place = below(old.size + 1);
    for (uint32_t at = 0; at < old.size; at++) items[at + (at >= place)] = old.ptr[at];
    items[place] = copy_of(item, zone);
    list->via.array = (msgpack_object_array){old.size + 1, items};
}

static void mutate_list(msgpack_object *list, msgpack_zone *zone) {
    msgpack_object_array *array = &list->via.array;
    if (!array->size || below(2)) {
        insert(list, array->size ? array->ptr[below(array->size)] : integer_near(0), zone);
        return;
    }
    uint32_t gone = below(array->size--);
    memmove(array->ptr + gone, array->ptr + gone + 1, (array->size - gone) * sizeof *list);
}

static void mutate_value(msgpack_object *value, msgpack_zone *zone) {
    static const double reals[] = {0, 0.5, 1, 2, -1, 100, 1e12, 1e-300, 1e300, INFINITY, NAN};
    msgpack_object_union *via = &value->via;
    switch (value->type) {
    case MSGPACK_OBJECT_BOOLEAN: via->boolean = !via->boolean; break;
    case MSGPACK_OBJECT_FLOAT64: via->f64 = ONE_OF(reals); break;
    case MSGPACK_OBJECT_POSITIVE_INTEGER:
    case MSGPACK_OBJECT_NEGATIVE_INTEGER: *value = integer_near(via->i64); break;
    case MSGPACK_OBJECT_ARRAY: mutate_list(value, zone); break;
    case MSGPACK_OBJECT_BIN: mutate_bytes(&via->str, zone); break;
    case MSGPACK_OBJECT_STR:
        if (below(2)) mutate_bytes(&via->str, zone);
        else *value = word_like((struct slice){via->str.ptr, via->str.size});
        break;
    default: *value = integer_near(0);
    }
}

// Mostly a value of its own type, and for a list one that starts alike.
static void graft(msgpack_object *value, msgpack_object *donor, msgpack_zone *zone) {
    const msgpack_object *scion = any_value(donor);
    for (uint32_t tries = below(8) * 4; tries--; scion = any_value(donor))
        if (scion->type == value->type &&
            (!child_count(value) || !child_count(scion) ||
             scion->via.array.ptr->type == value->via.array.ptr->type))
            break;
    *value = copy_of(*scion, zone);
}

static size_t mutate(struct slice input, struct slice other, uint8_t *result, size_t most,
                     unsigned seed) {
    key = seed;
    drawn = 0;
    AUTO_ZONE msgpack_zone *zone = zone_new();
    msgpack_object root = list_of(input_open(input.bytes, input.length, zone));
    msgpack_object donor = list_of(input_open(other.bytes, other.length, zone));
    bool crosses = other.bytes != input.bytes;
    msgpack_object *value = any_value(&root);
    uint32_t choice = below(crosses ? 4 : 24);
    if (choice == 0 && value != &root) graft(value, &donor, zone);
    else if (crosses && child_count(&donor))
        insert(&root, donor.via.array.ptr[below(child_count(&donor))], zone);
    else if (choice == 1 && value != &root) *value = (msgpack_object){MSGPACK_OBJECT_NIL};
    else mutate_value(choice < 5 ? &root : value, zone);

    CLEANUP(msgpack_sbuffer_destroy) msgpack_sbuffer packed = {0};
    msgpack_pack_object(&(msgpack_packer){&packed, msgpack_sbuffer_write}, root);
    if (packed.size > most) return 0;
    memcpy(result, packed.data, packed.size);
    return packed.size;
}

size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t length, size_t most, unsigned seed) {
    struct slice input = {(char *)bytes, length};
    return mutate(input, input, bytes, most, seed);
}

size_t LLVMFuzzerCustomCrossOver(const uint8_t *bytes, size_t length, const uint8_t *other,
                                 size_t other_length, uint8_t *result, size_t most, unsigned seed) {
    return mutate((struct slice){(const char *)bytes, length},
                  (struct slice){(const char *)other, other_length}, result, most, seed);
}
