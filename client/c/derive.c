#include "client/c/derive.h"

#include "client/c/blocks.h"
#include "client/c/device.h"
#include "client/c/direct.h"
#include "client/c/intake.h"
#include "tensor/join.h"

enum { SPELLED_BYTES = 2 * TENSORD_MAX_NAME, SHIFTED_BYTES = 16 }; // of an entry, at most

void own_index_free(struct own_index *own) {
    for (int at = 0; at < own->index.count; at++) node_drop(&own->items[at].array);
}

tensord_status own_index_init(struct own_index *own, const tensord_index *index, size_t count) {
    own->index = (struct index){0, own->items};
    if (count > sizeof own->items / sizeof *own->items)
        return FAIL(TENSORD_E_INDEX, "too many indices");
    for (const tensord_index *given = index; given < index + count; given++) {
        if ((unsigned)given->kind > TENSORD_INDEX_ARRAY)
            return FAIL(TENSORD_E_INDEX, "unknown kind of index %d", (int)given->kind);
        struct index_item *item = &own->items[own->index.count++];
        *item = (struct index_item){given->kind, given->start, given->stop, given->step, NULL};
        if (given->kind == TENSORD_INDEX_ARRAY) TRY(leaf_of(&given->array, &item->array));
    }
    return TENSORD_OK;
}

tensord_status index_ready(tensord_store *store, const struct index *index) {
    for (int at = 0; at < index->count; at++)
        if (index->items[at].array) TRY(intake_tree(store, INTAKE_INDEX, &index->items[at].array));
    return TENSORD_OK;
}

// A step that copies some leaves may give views of the others, in blocks that were held already.
static tensord_status mark_view(struct node *leaf, void *context) {
    struct call *call = context;
    const struct held_block *block = block_in(call->store, leaf->storage);
    leaf->is_refillable = block && !call_grant(call, block->hold_id);
    return TENSORD_OK;
}

tensord_status derive_request(tensord_store *store, const struct moment *sources, size_t count,
                              const struct step *step, struct node *spent, struct call **call) {
    TRY(call_new(store, OP_DERIVE, spent ? 3 : 2, call));
    write_sources(*call, sources, count);
    write_list(&(*call)->writer, 1);
    write_step(&(*call)->writer, step, &(*call)->blocks);
    if (spent) blocks_write_pinned(*call, spent);
    return TENSORD_OK;
}

tensord_status derive_result(struct call *call, const struct node *source, tensord_value **result) {
    struct reader results = read_list(&call->value);
    struct reader fields = read_list(&results);
    return value_from_tree(call, &fields, source, result);
}

static tensord_status derive_in_daemon(tensord_store *store, const struct moment *sources,
                                       size_t count, const struct step *step,
                                       tensord_value **result) {
    AUTO_CALL struct call *call = NULL;
    TRY(derive_request(store, sources, count, step, NULL, &call));
    TRY(call_run(&call));
    TRY(derive_result(call, sources[0].node, result));
    if (step->kind != STEP_INDEX) tree_visit((*result)->node, mark_view, call);
    return TENSORD_OK;
}

// Only steps with one result ever move bytes.
static tensord_status derive_by_copying(tensord_store *store, const struct moment *sources,
                                        size_t count, const struct step *step,
                                        tensord_value **result) {
    if (!store)
        return FAIL(TENSORD_E_VALUE, "%s needs data that is in a store",
                    step_infos[step->kind].name);
    TRY(index_ready(store, &step->index));
    for (size_t at = 0; at < count; at++)
        if (on_gpu(sources[at].node))
            return derive_on_device(store, sources, count, step, derive_in_daemon, result);
    return derive_in_daemon(store, sources, count, step, result);
}

static tensord_status derive_locally(struct node *source, const struct step *step,
                                     struct node_list *results) {
    return step_apply(step, &(struct node_list){1, 1, &source}, NULL, results);
}

tensord_status derive_node(tensord_store *store, struct node **tree, const struct step *step) {
    AUTO_LIST struct node_list results = {0};
    AUTO_VALUE tensord_value *result = NULL;
    tensord_status status = derive_locally(*tree, step, &results);
    struct moment source = {.node = *tree};
    if (status == STATUS_DEFER) status = derive_directly(store, &source, 1, step, &result);
    if (status == STATUS_DEFER) status = derive_by_copying(store, &source, 1, step, &result);
    TRY(status);
    node_replace(tree, node_ref(result ? result->node : results.nodes[0]));
    return TENSORD_OK;
}

// As in tensordict, picking one member of a lazy stack gives the member itself, not a view of it.
static tensord_status view_value(tensord_value *source, const struct moment *moment, int64_t member,
                                 struct node *view, tensord_value **value) {
    const struct node *lazy = moment->node;
    if (is_lazy(lazy) && member < 0) member += lazy->count;
    if (is_lazy(lazy) && member >= 0 && member < lazy->count && lazy->children[member] == view)
        return value_new_nested(source, moment->stamp, NULL, (int)member, node_ref(view), value);
    struct node *own = view == lazy ? NULL : node_ref(view);
    if (!own) TRY(tree_flagged(view, 0, &own)); // so that even a view of everything is known as one
    return value_new(source->store, own, value);
}

static int64_t member_meant(const struct index *index) {
    for (int at = 0; at < index->count; at++)
        if (index->items[at].kind == TENSORD_INDEX_INTEGER) return index->items[at].start;
    return INT64_MAX;
}

static tensord_status derive(tensord_value *value, const struct step *step,
                             tensord_value **result) {
    AUTO_MOMENT struct moment source = {0};
    AUTO_LIST struct node_list results = {0};
    TRY(value_moment(value, &source));
    tensord_status status = derive_locally(source.node, step, &results);
    if (!status)
        return view_value(value, &source, member_meant(&step->index), results.nodes[0], result);
    if (status == STATUS_DEFER) status = derive_directly(value->store, &source, 1, step, result);
    if (status != STATUS_DEFER) return status;
    if (value->store) TRY(value_keep(value, &source));
    return derive_by_copying(value->store, &source, 1, step, result);
}

tensord_status tensord_take(tensord_value *value, const tensord_index *index, size_t count,
                            tensord_value **result) {
    AUTO_INDEX struct own_index own;
    TRY(own_index_init(&own, index, count));
    return derive(value, &(struct step){STEP_INDEX, .index = own.index}, result);
}

tensord_status tensord_gather(tensord_value *value, int64_t dim, const tensord_array *positions,
                              tensord_value **result) {
    AUTO_INDEX struct own_index own;
    TRY(own_index_init(&own, &(tensord_index){TENSORD_INDEX_ARRAY, .array = *positions}, 1));
    return derive(value, &(struct step){STEP_GATHER, .dim = dim, .index = own.index}, result);
}

#define LIST_STEP(name, NAME)                                                                      \
    tensord_status tensord_##name(tensord_value *value, const int64_t *list, size_t count,         \
                                  tensord_value **result) {                                        \
        return derive(value, &(struct step){STEP_##NAME, .length = count, .list = list}, result);  \
    }
LIST_STEP(reshape, RESHAPE)
LIST_STEP(view, VIEW)
LIST_STEP(expand, EXPAND)
LIST_STEP(permute, PERMUTE)
LIST_STEP(squeeze, SQUEEZE)

tensord_status tensord_unsqueeze(tensord_value *value, int64_t dim, tensord_value **result) {
    return derive(value, &(struct step){STEP_UNSQUEEZE, .dim = dim}, result);
}

tensord_status tensord_transpose(tensord_value *value, int64_t a, int64_t b,
                                 tensord_value **result) {
    return derive(value, &(struct step){STEP_TRANSPOSE, .dim = a, .number = b}, result);
}

tensord_status tensord_flatten(tensord_value *value, int64_t first, int64_t last,
                               tensord_value **result) {
    return derive(value, &(struct step){STEP_FLATTEN, .dim = first, .number = last}, result);
}

tensord_status tensord_unflatten(tensord_value *value, int64_t dim, const int64_t *sizes,
                                 size_t count, tensord_value **result) {
    return derive(value, &(struct step){STEP_UNFLATTEN, .dim = dim, .length = count, .list = sizes},
                  result);
}

tensord_status tensord_clone(tensord_value *value, tensord_value **result) {
    return derive(value, &(struct step){.kind = STEP_CLONE}, result);
}

tensord_status derive_copy(tensord_value *value, tensord_value **result) {
    return derive(value, &(struct step){.kind = STEP_COPY}, result);
}

tensord_status tensord_contiguous(tensord_value *value, tensord_value **result) {
    return derive(value, &(struct step){.kind = STEP_CONTIGUOUS}, result);
}

void tensord_parts_free(tensord_parts *parts) {
    for (size_t at = 0; at < parts->count; at++) tensord_free(parts->values[at]);
    free(parts->values);
    *parts = (tensord_parts){0};
}

static tensord_status split(tensord_value *value, const struct step *step, tensord_parts *parts) {
    AUTO_MOMENT struct moment source = {0};
    AUTO_LIST struct node_list views = {0};
    TRY(value_moment(value, &source));
    TRY(derive_locally(source.node, step, &views));
    CLEANUP(tensord_parts_free)
    tensord_parts made = {0, malloc(((size_t)views.count + 1) * sizeof(tensord_value *))};
    if (!made.values) return FAIL_NOMEM();
    for (int at = 0; at < views.count; at++, made.count++)
        TRY(view_value(value, &source, at, views.nodes[at], &made.values[at]));
    *parts = made;
    made = (tensord_parts){0};
    return TENSORD_OK;
}

tensord_status tensord_split(tensord_value *value, int64_t size, int64_t dim,
                             tensord_parts *parts) {
    return split(value, &(struct step){STEP_SPLIT, size, dim}, parts);
}

tensord_status tensord_chunk(tensord_value *value, int64_t chunks, int64_t dim,
                             tensord_parts *parts) {
    return split(value, &(struct step){STEP_CHUNK, chunks, dim}, parts);
}

tensord_status tensord_tensor_split(tensord_value *value, int64_t sections, int64_t dim,
                                    tensord_parts *parts) {
    return split(value, &(struct step){STEP_TENSOR_SPLIT, sections, dim}, parts);
}

tensord_status tensord_split_with_sizes(tensord_value *value, const int64_t *sizes, size_t count,
                                        int64_t dim, tensord_parts *parts) {
    return split(value, &(struct step){STEP_SPLIT_WITH_SIZES, 0, dim, count, sizes}, parts);
}

tensord_status tensord_tensor_split_at(tensord_value *value, const int64_t *positions, size_t count,
                                       int64_t dim, tensord_parts *parts) {
    return split(value, &(struct step){STEP_TENSOR_SPLIT_AT, 0, dim, count, positions}, parts);
}

tensord_status tensord_unbind(tensord_value *value, int64_t dim, tensord_parts *parts) {
    return split(value, &(struct step){STEP_UNBIND, .dim = dim}, parts);
}

struct moments {
    size_t count;
    struct moment *items;
};

static void moments_free(struct moments *moments) {
    for (size_t at = 0; at < moments->count; at++) moment_free(&moments->items[at]);
    free(moments->items);
}

static tensord_status join(enum step_kind kind, tensord_value *const *parts, size_t count,
                           int64_t dim, tensord_value **result) {
    TRY(check_part_count(count));
    tensord_store *store = NULL;
    for (size_t at = 0; at < count && !store; at++) store = parts[at]->store;
    CLEANUP(moments_free) struct moments sources = {0, calloc(count, sizeof *sources.items)};
    AUTO_FREE struct node **nodes = malloc(count * sizeof(struct node *));
    if (!sources.items || !nodes) return FAIL_NOMEM();
    for (size_t at = 0; at < count; at++) {
        TRY(intake_value(store, INTAKE_SHARE, parts[at], &sources.items[sources.count++]));
        nodes[at] = sources.items[at].node;
    }
    struct step step = {kind, .dim = dim};
    AUTO_LIST struct node_list results = {0};
    tensord_status status =
        step_apply(&step, &(struct node_list){(int)count, 0, nodes}, NULL, &results);
    if (!status) return value_new(store, node_ref(results.nodes[0]), result);
    if (status == STATUS_DEFER)
        status = derive_directly(store, sources.items, count, &step, result);
    if (status != STATUS_DEFER) return status;
    // Parts are spelled out only for as long as they are sure to fit one message.
    int64_t spelled = 0;
    for (size_t at = 0; at < count && store; at++) {
        struct moment *source = &sources.items[at];
        // A part that is repeated must not cost the daemon a tree each time.
        if (at && !source->kept && source[-1].kept && source[-1].node == source->node)
            source->kept = hold_ref(source[-1].kept);
        if (parts[at]->store == store) TRY(value_keep(parts[at], source));
        if (source->kept || on_gpu(source->node)) continue;
        int64_t each = at && is_shifted(source->node, nodes[0]) ? SHIFTED_BYTES : SPELLED_BYTES;
        int64_t bytes = each * node_weight(source->node).entries;
        if (spelled + bytes > MAX_FRAME) TRY(moment_keep(store, source));
        else spelled += bytes;
    }
    return derive_by_copying(store, sources.items, count, &step, result);
}

#define JOIN_STEP(name, NAME)                                                                      \
    tensord_status tensord_##name(tensord_value *const *parts, size_t count, int64_t dim,          \
                                  tensord_value **result) {                                        \
        return join(STEP_##NAME, parts, count, dim, result);                                       \
    }
JOIN_STEP(stack, STACK)
JOIN_STEP(cat, CAT)
JOIN_STEP(lazy_stack, LAZY_STACK)
JOIN_STEP(maybe_dense_stack, MAYBE_DENSE_STACK)
