#include "proto/codec.h"

#include <inttypes.h>

enum { MAX_INDEX_ITEMS = 4 * TENSORD_MAX_DIMS };

void write_gpu(struct writer *writer, int device) {
    struct gpu_uuid uuid = {0}; // which the other end refuses, if the device is none
    gpu_uuid_of(device, &uuid);
    write_bytes(writer, &uuid, sizeof uuid);
}

void read_gpu(struct reader *reader, struct gpu_uuid *uuid) {
    struct slice bytes = read_bytes(reader);
    if (bytes.length == sizeof *uuid) memcpy(uuid, bytes.bytes, sizeof *uuid);
    else reader->failed = true;
}

static void write_leaf(struct writer *writer, const struct node *leaf, struct block_names *names) {
    bool names_gpu = leaf->device && !node_numel(leaf); // any other is where its block is
    write_list(writer, names_gpu ? 7 : 6);
    write_string(writer, dtypes[leaf->dtype].name);
    write_ints(writer, (size_t)leaf->ndim, leaf->shape);
    if (leaf_is_contiguous(leaf)) write_nil(writer);
    else write_ints(writer, (size_t)leaf->ndim, leaf_strides(leaf));
    uint64_t block = leaf->storage ? names->name(names, leaf->storage) : 0;
    if (block) write_uint(writer, block);
    else write_bytes(writer, leaf->data, (size_t)leaf_bytes(leaf));
    write_int(writer, block ? leaf->data - leaf->storage->data : 0);
    write_uint(writer, leaf->flags);
    if (names_gpu) write_gpu(writer, leaf->device);
}

static void write_nodes(struct writer *writer, const struct node *node, struct block_names *names) {
    if (is_leaf(node)) {
        write_leaf(writer, node, names);
        return;
    }
    int device = node->weight.leaves ? TENSORD_CPU : sole_device(node_devices(node));
    write_list(writer, device > 0 ? 5 : 4);
    write_string(writer, is_lazy(node) ? "stack" : "dict");
    write_ints(writer, (size_t)node->ndim, node->shape);
    if (is_lazy(node)) {
        write_int(writer, node->stack_dim);
    } else {
        write_list(writer, (size_t)node->count);
        for (int at = 0; at < node->count; at++) write_string(writer, branch_key(node, at));
    }
    write_uint(writer, node->identity);
    if (device > 0) write_gpu(writer, device);
    for (int at = 0; at < node->count && !writer->status; at++)
        write_nodes(writer, node->children[at], names);
}

// Flat, parents first, since msgpack libraries bound nesting more tightly than keys are bounded.
void write_tree(struct writer *writer, struct node *tree, struct block_names *names) {
    write_list(writer, (size_t)node_weight(tree).entries);
    write_nodes(writer, tree, names);
}

static tensord_status place_leaf(struct node *leaf, struct storage *storage, int64_t offset) {
    int64_t size = dtype_size(leaf->dtype);
    int64_t span = strides_span(leaf->ndim, leaf->shape, leaf_strides(leaf));
    if (span < 0 || offset < 0 || offset % size || offset > storage->size ||
        span * size > storage->size - offset)
        return FAIL(TENSORD_E_PROTOCOL,
                    "a leaf of shape %s and strides %s at offset %" PRId64
                    " does not lie, aligned, in its %" PRId64 " bytes",
                    NODE_SHAPE(leaf), SHAPE(leaf->ndim, leaf_strides(leaf)), offset, storage->size);
    leaf_place(leaf, storage, storage->data + offset);
    return TENSORD_OK;
}

static tensord_status place_inline(struct node *leaf, struct slice bytes, int64_t offset) {
    if (!node_numel(leaf)) return TENSORD_OK;
    struct storage *storage = storage_on_heap((int64_t)bytes.length);
    if (!storage) return FAIL_NOMEM();
    memcpy(storage->data, bytes.bytes, bytes.length);
    tensord_status status = place_leaf(leaf, storage, offset);
    storage_unref(storage);
    return status;
}

static tensord_status read_leaf(struct reader *fields, struct slice dtype_name,
                                struct block_names *names, struct node **result) {
    int64_t shape[TENSORD_MAX_DIMS];
    int64_t strides[TENSORD_MAX_DIMS];
    int ndim = read_ints(fields, TENSORD_MAX_DIMS, shape);
    bool contiguous = skip_nil(fields);
    if (!contiguous && read_ints(fields, TENSORD_MAX_DIMS, strides) != ndim) fields->failed = true;
    bool is_inline = next_is(fields, MSGPACK_OBJECT_BIN);
    struct slice bytes = is_inline ? read_bytes(fields) : (struct slice){"", 0};
    uint64_t block = is_inline ? 0 : read_uint(fields);
    int64_t offset = read_int(fields);
    uint64_t flags = read_uint(fields);
    fields->failed |= flags > (TENSORD_UNBATCHED | TENSORD_READONLY);
    struct gpu_uuid uuid;
    bool names_gpu = fields->left;
    if (names_gpu) read_gpu(fields, &uuid);
    TRY(read_end(fields, "leaf"));

    tensord_dtype dtype = TENSORD_BOOL;
    TRY(dtype_named(dtype_name.bytes, dtype_name.length, &dtype));
    AUTO_NODE struct node *leaf = NULL;
    TRY(leaf_new(dtype, ndim, shape, contiguous ? NULL : strides, &leaf));
    leaf->flags = (unsigned)flags;
    if (names_gpu) TRY(gpu_find(&uuid, &leaf->device));
    struct storage *storage = is_inline ? NULL : names->find(names, block);
    if (!is_inline && !storage)
        return FAIL(TENSORD_E_PROTOCOL, "hold %" PRIu64 " is not a block", block);
    TRY(storage ? place_leaf(leaf, storage, offset) : place_inline(leaf, bytes, offset));
    *result = node_take(&leaf);
    return TENSORD_OK;
}

static bool has_these_keys(const struct node *similar, struct reader list) {
    if (!similar || similar->kind != TENSORD_DICT || (size_t)similar->count != list.left)
        return false;
    for (int at = 0; list.left; at++)
        if (!slice_is(read_string(&list), branch_key(similar, at))) return false;
    return !list.failed;
}

static tensord_status read_keys(struct reader list, struct keys **keys) {
    TRY(weight_check((struct weight){.entries = (int)list.left}));
    while (list.left) {
        struct slice key = read_string(&list);
        if (keys_find(*keys, key.bytes, key.length) >= 0)
            return FAIL(TENSORD_E_PROTOCOL, "key %s comes twice", text_slice(key).chars);
        TRY(keys_append(keys, key.bytes, key.length));
    }
    return read_check(&list, "list of keys");
}

// Makes the branch without its children, and says how many it has. Clears `*similar` if it is not.
static tensord_status read_branch(struct reader *fields, bool lazy, const struct node **similar,
                                  struct node **branch, int *count) {
    int64_t batch[TENSORD_MAX_DIMS];
    int ndim = read_ints(fields, TENSORD_MAX_DIMS, batch);
    uint64_t stack_dim = lazy ? read_uint(fields) : 0;
    struct reader list = lazy ? (struct reader){0} : read_list(fields);
    uint64_t identity = fields->left ? read_uint(fields) : 0;
    struct gpu_uuid uuid;
    bool names_gpu = fields->left;
    if (names_gpu) read_gpu(fields, &uuid);
    fields->failed |= lazy && stack_dim >= (uint64_t)ndim;
    TRY(read_end(fields, lazy ? "stack" : "dict"));

    if (lazy || !has_these_keys(*similar, list)) *similar = NULL;
    AUTO_KEYS struct keys *keys = *similar ? keys_ref((*similar)->keys) : NULL;
    if (!*similar) TRY(read_keys(list, &keys));
    TRY(lazy ? lazy_new(ndim, batch, (int)stack_dim, branch) : dict_new(ndim, batch, keys, branch));
    int device = TENSORD_CPU;
    if (names_gpu) TRY(gpu_find(&uuid, &device));
    if (names_gpu) (*branch)->weight.devices = DEVICE_BIT(device);
    if (identity) (*branch)->identity = identity;
    *count = lazy ? (int)batch[stack_dim] : keys_count(keys);
    return TENSORD_OK;
}

static tensord_status read_node(struct reader *nodes, struct block_names *names,
                                const struct node *similar, int depth, struct node **result) {
    TRY(weight_check((struct weight){.depth = depth}));
    struct reader fields = read_list(nodes);
    struct slice kind = read_string(&fields);
    TRY(read_check(&fields, "tree"));
    bool lazy = slice_is(kind, "stack");
    if (!lazy && !slice_is(kind, "dict")) return read_leaf(&fields, kind, names, result);

    AUTO_NODE struct node *branch = NULL;
    int count = 0;
    TRY(read_branch(&fields, lazy, &similar, &branch, &count));
    for (int at = 0; at < count; at++) {
        const struct node *like = similar ? similar->children[at] : NULL;
        if (lazy && at) like = branch->children[at - 1];
        struct node *child = NULL;
        TRY_UNDER(branch_key(branch, at), read_node(nodes, names, like, depth + 1, &child));
        TRY(branch_add(branch, child));
    }
    *result = node_take(&branch);
    return TENSORD_OK;
}

tensord_status read_tree(struct reader *reader, struct block_names *names,
                         const struct node *similar, struct node **tree) {
    struct reader nodes = read_list(reader);
    AUTO_NODE struct node *root = NULL;
    TRY(read_node(&nodes, names, similar, 0, &root));
    TRY(read_end(&nodes, "tree"));
    *tree = node_take(&root);
    return TENSORD_OK;
}

bool is_shifted(const struct node *tree, const struct node *model) {
    if (tree->kind != model->kind || !has_shape(tree, model->ndim, model->shape) ||
        node_devices(tree) != node_devices(model))
        return false;
    if (is_leaf(tree))
        return tree->storage == model->storage && (tree->storage || !node_numel(tree)) &&
               tree->dtype == model->dtype && tree->flags == model->flags &&
               shape_equal(tree->ndim, leaf_strides(tree), leaf_strides(model));
    if (tree->keys != model->keys || tree->stack_dim != model->stack_dim) return false;
    for (int at = 0; at < tree->count; at++)
        if (!is_shifted(tree->children[at], model->children[at])) return false;
    return true;
}

static void write_shifts(struct writer *writer, const struct node *node) {
    if (is_leaf(node)) {
        write_int(writer, node->storage ? node->data - node->storage->data : 0);
        return;
    }
    write_uint(writer, node->identity);
    for (int at = 0; at < node->count; at++) write_shifts(writer, node->children[at]);
}

void write_shifted(struct writer *writer, const struct node *tree) {
    write_list(writer, (size_t)node_weight(tree).entries);
    write_shifts(writer, tree);
}

bool next_is_shifted(struct reader reader) {
    struct reader numbers = read_list(&reader);
    return next_is(&numbers, MSGPACK_OBJECT_POSITIVE_INTEGER);
}

static tensord_status read_shifts(struct reader *numbers, const struct node *model,
                                  struct node **result) {
    AUTO_NODE struct node *node = NULL;
    if (is_leaf(model)) {
        int64_t offset = read_int(numbers);
        TRY(leaf_new(model->dtype, model->ndim, model->shape, leaf_strides(model), &node));
        node->flags = model->flags;
        node->device = model->device;
        if (model->storage) TRY(place_leaf(node, model->storage, offset));
    } else {
        TRY(branch_like(model, &node));
        node->identity = read_uint(numbers);
        for (int at = 0; at < model->count; at++) {
            struct node *child = NULL;
            TRY_UNDER(branch_key(model, at), read_shifts(numbers, model->children[at], &child));
            TRY(branch_add(node, child));
        }
    }
    *result = node_take(&node);
    return TENSORD_OK;
}

tensord_status read_shifted(struct reader *reader, const struct node *model, struct node **tree) {
    struct reader numbers = read_list(reader);
    AUTO_NODE struct node *root = NULL;
    TRY(read_shifts(&numbers, model, &root));
    TRY(read_end(&numbers, "shifted tree"));
    *tree = node_take(&root);
    return TENSORD_OK;
}

union plain_number {
    int64_t integer;
    double real;
};

bool is_plain_number(const struct node *tree) {
    return is_leaf(tree) && !tree->ndim && !tree->storage && !tree->device && !tree->flags &&
           (tree->dtype == TENSORD_INT64 || tree->dtype == TENSORD_FLOAT64);
}

void write_plain_number(struct writer *writer, const struct node *leaf) {
    union plain_number number;
    memcpy(&number, leaf->data, sizeof number);
    write_list(writer, 1);
    if (leaf->dtype == TENSORD_INT64) write_int(writer, number.integer);
    else write_double(writer, number.real);
}

bool next_is_plain_number(struct reader reader) {
    struct reader list = read_list(&reader);
    return list.left == 1 && !next_is(&list, MSGPACK_OBJECT_ARRAY);
}

tensord_status read_plain_number(struct reader *reader, struct node **leaf) {
    struct reader list = read_list(reader);
    bool is_real = next_is(&list, MSGPACK_OBJECT_FLOAT64) || next_is(&list, MSGPACK_OBJECT_FLOAT32);
    union plain_number number;
    if (is_real) number.real = read_double(&list);
    else number.integer = read_int(&list);
    TRY(read_end(&list, "number"));
    AUTO_NODE struct node *made = NULL;
    TRY(leaf_new(is_real ? TENSORD_FLOAT64 : TENSORD_INT64, 0, NULL, NULL, &made));
    TRY(place_inline(made, (struct slice){(const char *)&number, sizeof number}, 0));
    *leaf = node_take(&made);
    return TENSORD_OK;
}

void write_index(struct writer *writer, const struct index *index, struct block_names *names) {
    write_list(writer, (size_t)index->count);
    for (const struct index_item *item = index->items; item < index->items + index->count; item++) {
        switch (item->kind) {
        case TENSORD_INDEX_INTEGER: write_int(writer, item->start); break;
        case TENSORD_INDEX_ELLIPSIS: write_string(writer, "..."); break;
        case TENSORD_INDEX_NEW_AXIS: write_nil(writer); break;
        case TENSORD_INDEX_ARRAY: write_leaf(writer, item->array, names); break;
        case TENSORD_INDEX_SLICE:
            write_list(writer, 4);
            write_string(writer, "slice");
            write_int(writer, item->start);
            write_int(writer, item->stop);
            write_int(writer, item->step);
            break;
        }
    }
}

static tensord_status read_item(struct reader *items, struct block_names *names,
                                struct step_memory *memory, struct index_item *item) {
    *item = (struct index_item){.kind = TENSORD_INDEX_NEW_AXIS};
    if (skip_nil(items)) return TENSORD_OK;
    if (next_is(items, MSGPACK_OBJECT_STR)) {
        item->kind = TENSORD_INDEX_ELLIPSIS;
        if (!slice_is(read_string(items), "...")) items->failed = true;
        return TENSORD_OK;
    }
    if (!next_is(items, MSGPACK_OBJECT_ARRAY)) {
        *item = (struct index_item){TENSORD_INDEX_INTEGER, .start = read_int(items)};
        return TENSORD_OK;
    }
    struct reader fields = read_list(items);
    struct slice kind = read_string(&fields);
    if (slice_is(kind, "slice")) {
        item->kind = TENSORD_INDEX_SLICE;
        item->start = skip_nil(&fields) ? 0 : read_int(&fields);
        item->stop = skip_nil(&fields) ? INT64_MAX : read_int(&fields);
        item->step = skip_nil(&fields) ? 1 : read_int(&fields);
        return read_end(&fields, "slice");
    }
    item->kind = TENSORD_INDEX_ARRAY;
    TRY(read_leaf(&fields, kind, names, &item->array));
    return node_list_add(&memory->arrays, item->array);
}

tensord_status read_index(struct reader *reader, struct block_names *names,
                          struct step_memory *memory, struct index *index) {
    struct reader items = read_list(reader);
    if (items.left > MAX_INDEX_ITEMS) return FAIL(TENSORD_E_INDEX, "too many indices");
    *index = (struct index){0, arena_take(&memory->arena, items.left, sizeof *index->items)};
    if (!index->items) return FAIL_NOMEM();
    while (items.left) TRY(read_item(&items, names, memory, &index->items[index->count++]));
    return read_check(&items, "index");
}

void write_step(struct writer *writer, const struct step *step, struct block_names *names) {
    const struct step_info *info = &step_infos[step->kind];
    write_list(writer, 1 + strlen(info->arguments));
    write_string(writer, info->name);
    for (const char *argument = info->arguments; *argument; argument++) {
        if (*argument == 'x') write_index(writer, &step->index, names);
        else if (*argument == 'l') write_ints(writer, step->length, step->list);
        else write_int(writer, *argument == 'd' ? step->dim : step->number);
    }
}

static tensord_status read_step_list(struct reader *fields, struct arena *arena,
                                     struct step *step) {
    struct reader list = read_list(fields);
    int64_t *values = arena_take(arena, list.left, sizeof *values);
    if (!values) return FAIL_NOMEM();
    while (list.left) values[step->length++] = read_int(&list);
    step->list = values;
    return read_check(&list, "list of integers");
}

tensord_status read_step(struct reader *reader, struct block_names *names,
                         struct step_memory *memory, struct step *step) {
    struct reader fields = read_list(reader);
    struct slice name = read_string(&fields);
    TRY(read_check(&fields, "step"));
    *step = (struct step){0};
    while (step->kind < STEP_COUNT && !slice_is(name, step_infos[step->kind].name)) step->kind++;
    if (step->kind == STEP_COUNT)
        return FAIL(TENSORD_E_PROTOCOL, "unknown step %s", text_slice(name).chars);
    for (const char *argument = step_infos[step->kind].arguments; *argument; argument++) {
        if (*argument == 'x') TRY(read_index(&fields, names, memory, &step->index));
        else if (*argument == 'l') TRY(read_step_list(&fields, &memory->arena, step));
        else *(*argument == 'd' ? &step->dim : &step->number) = read_int(&fields);
    }
    return read_end(&fields, step_infos[step->kind].name);
}

void step_memory_free(struct step_memory *memory) {
    arena_free(&memory->arena);
    node_list_free(&memory->arrays);
}
