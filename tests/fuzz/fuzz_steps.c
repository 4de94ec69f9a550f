// The planners and the kernels. The input's bytes are choices that make up trees, steps and
// assignments. Every leaf has exactly the memory that it needs, and the oracle checks each result.
#include <sanitizer/asan_interface.h>
#include <string.h>

#include "shm/kernel.h"
#include "tensor/assign.h"
#include "tensor/random.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/oracle.h"

// Past these a case is dropped, since a larger one would only be slower.
enum { ALLOWANCE = 1 << 18, MAX_LEAF = 1024, MAX_NODES = 128, MAX_TREES = 16, ROUNDS = 8 };
enum { MAX_LIST = TENSORD_MAX_DIMS + 2, MAX_ITEMS = 8 };

static const uint8_t *input, *input_end;
static uint64_t noise;
static int nodes_left;
static bool is_uniform; // so far, a key has the same dtype and sizes in every tree

static int pick(int count) { return input < input_end ? *input++ % count : 0; }
static bool rarely(void) { return pick(32) == 31; }

static int64_t pick_number(void) {
    static const int64_t edges[] = {INT32_MAX,    INT64_C(1) << 32, MAX_ELEMENTS / 4,
                                    MAX_ELEMENTS, MAX_ELEMENTS + 1, INT64_MAX / 2 + 1,
                                    INT64_MAX,    INT64_MIN,        -MAX_ELEMENTS};
    static const int64_t usual[] = {0, 1, -1, 2, 0, 1, 3, -2, 4, -3, 6, 5, 8, -5, 12, 33};
    return rarely() ? edges[pick(COUNT_OF(edges))] : usual[pick(COUNT_OF(usual))];
}

static int64_t pick_size(void) {
    static const int64_t sizes[] = {2, 3, 1, 4, 2, 3, 1, 0, 6, 5, 2, 1, 8, 17, 70, 200};
    return sizes[pick(COUNT_OF(sizes))];
}

static struct shape widened(struct shape shape, int most) {
    for (int more = pick(most + 1); more-- && shape.ndim < TENSORD_MAX_DIMS;)
        shape.sizes[shape.ndim++] = pick_size();
    return shape;
}

static void storage_destroy(struct storage *storage) {
    free(storage->data);
    free(storage);
}

static struct storage *noisy_storage(int64_t size) {
    struct storage *storage = malloc(sizeof *storage);
    *storage = (struct storage){1, malloc((size_t)size), size, storage_destroy};
    for (int64_t at = 0; at < size; at += 8) {
        uint64_t word = random_at(noise++, 0);
        memcpy(storage->data + at, &word, size - at < 8 ? (size_t)(size - at) : 8);
    }
    return storage;
}

// Strides may be in any order and leave gaps, but no two elements share memory.
static tensord_status make_leaf(tensord_dtype dtype, struct shape shape, bool is_strided,
                                struct node **leaf) {
    int64_t strides[TENSORD_MAX_DIMS];
    TRY(shape_check(shape.ndim, shape.sizes));
    if (shape_numel(shape.ndim, shape.sizes) > MAX_LEAF || shape.ndim > 8) return STATUS_DEFER;
    int turn = is_strided ? pick(8) : 0;
    int64_t stride = 1;
    for (int at = shape.ndim - 1; at >= 0; at--) {
        int dim = (at + turn) % shape.ndim;
        if (is_strided && stride < MAX_LEAF) stride += pick(2);
        strides[dim] = stride;
        stride *= shape.sizes[dim] ? shape.sizes[dim] : 1;
    }
    TRY(leaf_new(dtype, shape.ndim, shape.sizes, strides, leaf));
    if (!node_numel(*leaf)) return TENSORD_OK;
    struct storage *storage =
        noisy_storage(strides_span(shape.ndim, shape.sizes, strides) * dtype_size(dtype));
    for (int64_t at = 0; dtype == TENSORD_BOOL && at < storage->size; at++) storage->data[at] &= 1;
    leaf_place(*leaf, storage, storage->data);
    storage_unref(storage);
    return TENSORD_OK;
}

// All trees of an input follow one outline, so that they can be joined and assigned.
static struct outline {
    int count;
    struct entry {
        enum { ENTRY_LEAF, ENTRY_NESTED, ENTRY_UNBATCHED } kind;
        tensord_dtype dtype;
        struct shape sizes; // after the batch's
    } entries[3];
} outlines[3]; // by depth

static struct entry pick_entry(int depth) {
    int kind = pick(8);
    struct entry entry = {kind == 7 ? ENTRY_UNBATCHED : ENTRY_LEAF};
    if ((kind == 5 || kind == 6) && depth + 1 < (int)COUNT_OF(outlines)) entry.kind = ENTRY_NESTED;
    entry.dtype = (tensord_dtype)pick(TENSORD_DTYPE_COUNT);
    entry.sizes = widened((struct shape){0}, entry.kind == ENTRY_NESTED ? 1 : 2);
    return entry;
}

static tensord_status make_tree(struct shape batch, int depth, struct node **tree);

static tensord_status make_entry(struct shape batch, struct entry entry, int depth,
                                 struct node **node) {
    struct shape shape = entry.sizes;
    if (entry.kind != ENTRY_UNBATCHED)
        TRY(shape_splice(batch.ndim, batch.sizes, batch.ndim, 0, &entry.sizes, &shape));
    if (entry.kind == ENTRY_NESTED) return make_tree(shape, depth + 1, node);
    uint64_t before = noise;
    if (entry.kind == ENTRY_UNBATCHED) noise = 0; // only equal ones can be joined
    tensord_status status = make_leaf(entry.dtype, shape, pick(4) == 3, node);
    if (entry.kind == ENTRY_UNBATCHED) noise = before;
    if (!status && entry.kind == ENTRY_UNBATCHED) (*node)->flags = TENSORD_UNBATCHED;
    return status;
}

static tensord_status make_stack(struct shape batch, int depth, struct node **stack) {
    int dim = pick(batch.ndim);
    struct shape inner;
    TRY(shape_splice(batch.ndim, batch.sizes, dim, 1, &(struct shape){0}, &inner));
    TRY(lazy_new(batch.ndim, batch.sizes, dim, stack));
    for (int64_t at = 0; at < batch.sizes[dim]; at++) {
        AUTO_NODE struct node *member = NULL;
        TRY(make_tree(inner, depth, &member));
        TRY(branch_add(*stack, node_take(&member)));
    }
    return TENSORD_OK;
}

// The caller drops `*tree` even after a failure.
static tensord_status make_tree(struct shape batch, int depth, struct node **tree) {
    if (--nodes_left < 0) return STATUS_DEFER;
    if (batch.ndim && pick(4) == 3) return make_stack(batch, depth, tree);
    TRY(dict_new(batch.ndim, batch.sizes, NULL, tree));
    const struct outline *outline = &outlines[depth];
    for (int at = 0, turn = pick(3); at < outline->count; at++) {
        int position = (at + turn) % outline->count;
        struct entry entry = outline->entries[position];
        if (rarely()) {
            is_uniform = false;
            if (pick(4) == 3) continue;
            if (pick(2)) entry = pick_entry(depth);
            else entry.dtype = (tensord_dtype)pick(TENSORD_DTYPE_COUNT);
        }
        AUTO_NODE struct node *node = NULL;
        TRY(make_entry(batch, entry, depth, &node));
        TRY(dict_put(tree, (char[]){(char)('a' + position), 0}, node));
    }
    return TENSORD_OK;
}

// Positions in a dimension of `size`, from either end; or a mask.
static tensord_status make_array(tensord_dtype dtype, struct shape shape, int64_t size,
                                 struct node_list *arrays, struct node **array) {
    TRY(make_leaf(dtype, shape, false, array));
    int64_t width = dtype_size(dtype) < 8 ? dtype_size(dtype) : 8;
    uint64_t density = (uint64_t)pick(5);
    bool is_signed = dtypes[dtype].family == FAMILY_INT;
    for (int64_t at = 0; at < node_numel(*array); at++) {
        uint64_t random = random_at(noise++, 0);
        int64_t value = size ? (int64_t)((random >> 8) % (uint64_t)size) : 0;
        if (is_signed && random % 4 == 0) value -= size;
        if (dtype <= TENSORD_UINT8) value = random % 4 < density ? 1 + 127 * (int64_t)dtype : 0;
        if (!at && rarely()) value = pick_number();
        memcpy((*array)->data + at * dtype_size(dtype), &value, (size_t)width);
    }
    return node_list_add(arrays, *array);
}

static tensord_dtype pick_integer_dtype(void) {
    return rarely() ? (tensord_dtype)pick(TENSORD_DTYPE_COUNT)
                    : (tensord_dtype)(TENSORD_INT64 - pick(TENSORD_INT64 - TENSORD_UINT8));
}

// Mostly one that fits the tree.
static tensord_status make_index(const struct node *tree, struct node_list *arrays,
                                 struct index *index) {
    struct shape picked = widened((struct shape){0}, 2);
    int dim = 0;
    for (int left = pick(4) + (rarely() ? 5 : 0); left--;) {
        struct index_item *item = &index->items[index->count++];
        int kind = pick(7);
        *item = (struct index_item){kind < 4 ? (tensord_index_kind)kind : TENSORD_INDEX_ARRAY};
        int64_t size = dim < tree->ndim ? tree->shape[dim] : 1;
        if (item->kind <= TENSORD_INDEX_SLICE) item->start = pick_number();
        if (item->kind == TENSORD_INDEX_SLICE) {
            item->stop = pick(2) ? pick_number() : INT64_MAX;
            item->step = pick(2) ? pick_number() : 1;
        }
        if (item->kind == TENSORD_INDEX_ELLIPSIS && tree->ndim - left > dim)
            dim = tree->ndim - left;
        if (kind == 4) {
            int span = dim < tree->ndim ? (1 + pick(4)) % (tree->ndim - dim + 1) : 0;
            TRY(make_array((tensord_dtype)pick(2), shape_from(span, tree->shape + (span ? dim : 0)),
                           0, arrays, &item->array));
            dim += span;
        } else if (kind > 4) {
            struct shape shape = pick(4) == 3 ? widened((struct shape){0}, 3) : picked;
            TRY(make_array(pick_integer_dtype(), shape, size, arrays, &item->array));
        }
        dim += item->kind <= TENSORD_INDEX_SLICE || kind > 4;
    }
    return TENSORD_OK;
}

static tensord_status make_positions(const struct node *tree, struct node_list *arrays,
                                     struct step *step) {
    struct shape shape = shape_from(tree->ndim - (tree->ndim && pick(4) == 3), tree->shape);
    int64_t dim = step->dim < 0 ? step->dim + tree->ndim : step->dim;
    int64_t size = dim >= 0 && dim < tree->ndim ? tree->shape[dim] : 1;
    for (int at = 0; at < shape.ndim; at++)
        if (pick(2)) shape.sizes[at] = pick_size();
    struct index_item *item = &step->index.items[step->index.count++];
    *item = (struct index_item){TENSORD_INDEX_ARRAY};
    return make_array(pick_integer_dtype(), shape, size, arrays, &item->array);
}

static void pick_list(const struct node *tree, struct step *step, int64_t *list) {
    bool follows_tree = pick(2);
    step->length = (size_t)(rarely() ? MAX_LIST - pick(8) : pick(4));
    if (follows_tree) step->length = (size_t)tree->ndim + (size_t)pick(2);
    for (size_t at = 0; at < step->length; at++) {
        int dim = tree->ndim - (int)(step->length - at);
        list[at] = follows_tree && dim >= 0 && pick(2) ? tree->shape[dim] : pick_number();
        if (at > 4 && !follows_tree) list[at] = 1;
    }
    step->list = list;
}

// Outputs share blocks, so the gaps between them are poisoned.
static void run(struct plan *plan) {
    struct storage **blocks = calloc((size_t)plan->block_count + 1, sizeof(struct storage *));
    for (int at = 0; at < plan->block_count; at++) {
        blocks[at] = noisy_storage(plan->block_sizes[at]);
        ASAN_POISON_MEMORY_REGION(blocks[at]->data, (size_t)blocks[at]->size);
    }
    plan_place(plan, blocks);
    for (const struct job *job = plan->jobs.first; job; job = job->next)
        if (job->to.output)
            ASAN_UNPOISON_MEMORY_REGION(job->to.output->data, (size_t)leaf_bytes(job->to.output));
    kernel_run(plan, NULL);
    for (int at = 0; at < plan->block_count; at++) storage_unref(blocks[at]);
    free(blocks);
}

static struct plan new_plan(void) {
    struct plan plan = kernel_plan(ALLOWANCE);
    plan.allowance = ALLOWANCE;
    return plan;
}

static tensord_status apply(const struct step *step, const struct node_list *sources,
                            struct node_list *results) {
    AUTO_PLAN struct plan plan = new_plan();
    TRY(step_apply(step, sources, &plan, results));
    run(&plan);
    return TENSORD_OK;
}

static tensord_status apply_to_one(struct step step, struct node *source, struct node **result) {
    AUTO_LIST struct node_list results = {0};
    TRY(apply(&step, &(struct node_list){1, 1, &source}, &results));
    node_replace(result, node_ref(results.nodes[0]));
    return TENSORD_OK;
}

static tensord_status take_step(struct node_list *trees) {
    AUTO_LIST struct node_list arrays = {0};
    AUTO_LIST struct node_list results = {0};
    struct index_item items[MAX_ITEMS];
    int64_t list[MAX_LIST];
    int kind = pick(STEP_COUNT + 8);
    struct step step = {kind < STEP_COUNT ? (enum step_kind)kind : STEP_INDEX, .index = {0, items}};
    const char *arguments = step_infos[step.kind].arguments;
    if (strchr(arguments, 'd')) step.dim = pick_number();
    if (strchr(arguments, 'n')) step.number = pick_number();
    if (strchr(arguments, 'l')) pick_list(trees->nodes[0], &step, list);
    if (step.kind == STEP_INDEX) TRY(make_index(trees->nodes[0], &arrays, &step.index));
    if (step.kind == STEP_GATHER) TRY(make_positions(trees->nodes[0], &arrays, &step));
    TRY(apply(&step, trees, &results));
    bool may_convert =
        step.kind >= STEP_STACK || step.kind == STEP_DENSIFY || step.kind == STEP_CONTIGUOUS;
    if (is_uniform || !may_convert) check_step(&step, trees, &results);
    if (!results.count || results.count > MAX_TREES) return STATUS_DEFER;
    for (int at = 0; at < results.count; at++)
        if (results.nodes[at]->weight.entries > 4 * MAX_NODES) return STATUS_DEFER;
    struct node_list before = *trees;
    *trees = results;
    results = before;
    return TENSORD_OK;
}

// As the daemon does it: a source that overlaps its target is copied first.
static tensord_status assign(struct node *target, const struct index *index, struct node *source) {
    AUTO_PLAN struct plan plan = new_plan();
    AUTO_NODE struct node *copy = NULL;
    bool overlaps = false;
    TRY(assign_plan(target, index, source, &plan, &overlaps));
    if (overlaps) TRY(apply_to_one((struct step){STEP_CLONE}, source, &copy));
    if (overlaps) return assign(target, index, copy);
    run(&plan);
    return TENSORD_OK;
}

// The source is new, or a part of the target, or anything at all, for which there is no oracle.
static tensord_status make_assignment(struct node *model) {
    AUTO_LIST struct node_list arrays = {0};
    AUTO_NODE struct node *target = NULL;
    AUTO_NODE struct node *rows = NULL;
    AUTO_NODE struct node *source = NULL;
    struct index_item items[2][MAX_ITEMS];
    struct index index = {0, items[0]};
    struct index other = {0, items[1]};
    bool is_new = pick(4) < 3; // or else its elements may share memory
    if (is_new) TRY(make_tree(shape_from(model->ndim, model->shape), 0, &target));
    else target = node_ref(model);
    TRY(make_index(target, &arrays, &index));
    TRY(apply_to_one((struct step){STEP_INDEX, .index = index}, target, &rows));
    int kind = pick(5);
    if (kind < 2) TRY(make_tree(shape_from(rows->ndim, rows->shape), 0, &source));
    if (kind == 2) TRY(make_index(target, &arrays, &other));
    if (kind == 2) TRY(apply_to_one((struct step){STEP_INDEX, .index = other}, target, &source));
    if (kind == 3) TRY(make_tree(widened((struct shape){0}, 3), 0, &source));
    if (kind == 4) {
        tensord_dtype dtype = (tensord_dtype)pick(TENSORD_DTYPE_COUNT);
        TRY(make_leaf(dtype, widened((struct shape){0}, 1), false, &source));
    }
    AUTO_GRID struct grid before = grid_of(target);
    AUTO_GRID struct grid given = grid_of(source);
    AUTO_PLAN struct plan plan = new_plan();
    AUTO_NODE struct node *grown = node_ref(target);
    if (!is_uniform) assign_add_missing(&grown, &index, source, &plan);
    TRY(assign(target, &index, source));
    if (is_new && is_uniform && has_shape(source, rows->ndim, rows->shape))
        check_assignment(&before, &index, &given, target);
    return TENSORD_OK;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length) {
    input = bytes;
    input_end = bytes + length;
    noise = 1 << 20;
    nodes_left = MAX_NODES;
    is_uniform = true;
    for (int depth = 0; depth < (int)COUNT_OF(outlines); depth++) {
        outlines[depth].count = (1 + pick(7)) % 4;
        for (int at = 0; at < outlines[depth].count; at++)
            outlines[depth].entries[at] = pick_entry(depth);
    }
    struct shape batch = widened((struct shape){0}, 3);
    AUTO_LIST struct node_list trees = {0};
    for (int left = pick(4) == 3 ? 2 + pick(2) : 1; left--;) {
        AUTO_NODE struct node *tree = NULL;
        if (make_tree(batch, 0, &tree)) return 0;
        CHECK_OK(node_list_add(&trees, node_take(&tree)));
    }
    for (int round = 0; round < ROUNDS && input < input_end; round++)
        if (pick(4) == 3) make_assignment(trees.nodes[0]);
        else take_step(&trees);
    return 0;
}

// Any bytes are a case.
void fuzz_start(bool wants_seeds) {
    for (uint64_t seed = 0; wants_seeds && seed < 256; seed++) {
        uint64_t words[24];
        for (size_t at = 0; at < COUNT_OF(words); at++) words[at] = random_at(seed, at);
        seed_add(words, sizeof words);
    }
}
