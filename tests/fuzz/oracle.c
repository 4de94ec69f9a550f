#include "tests/fuzz/oracle.h"

#include <string.h>

#include "tensor/random.h"
#include "tests/fuzz/fuzz.h"

enum { MAX_CELLS = 1024, MAX_VISITS = 1 << 14 };

static int64_t cell_count(const struct shape *shape) {
    return shape_numel(shape->ndim, shape->sizes);
}

static void unravel(int64_t position, int ndim, const int64_t *sizes, int64_t *point) {
    for (int dim = ndim - 1; dim >= 0; position /= sizes[dim--]) point[dim] = position % sizes[dim];
}

// The point's last dimensions line up with the shape's, whose sizes of 1 broadcast.
static int64_t ravel(const struct shape *shape, int ndim, const int64_t *point) {
    int64_t position = 0;
    for (int dim = 0; dim < shape->ndim; dim++) {
        int at = dim + ndim - shape->ndim;
        int64_t coordinate = at < 0 || shape->sizes[dim] == 1 ? 0 : point[at];
        CHECK(coordinate >= 0 && coordinate < shape->sizes[dim]);
        position = position * shape->sizes[dim] + coordinate;
    }
    return position;
}

static void insert(struct shape *point, int dim, int64_t coordinate) {
    for (int at = point->ndim++; at > dim; at--) point->sizes[at] = point->sizes[at - 1];
    point->sizes[dim] = coordinate;
}

static uint64_t mix(uint64_t hash, const char *bytes, size_t length) {
    while (length--) hash = (hash ^ (uint8_t)*bytes++) * UINT64_C(0x100000001b3);
    return random_at(hash, 0);
}

// The members of the lazy stacks that lie above a node, innermost first.
struct member {
    int dim, position;
    const struct member *outer;
};

static bool add_leaf(struct grid *grid, const struct node *leaf, uint64_t key,
                     const struct member *members, int64_t *visits) {
    int64_t count = is_unbatched(leaf) ? 0 : node_numel(leaf);
    if ((*visits += count) > MAX_VISITS) return false;
    for (int64_t at = 0; at < count; at++) {
        struct shape point = {leaf->ndim};
        unravel(at, leaf->ndim, leaf->shape, point.sizes);
        const char *element = leaf->data;
        for (int dim = 0; dim < leaf->ndim; dim++)
            element += point.sizes[dim] * leaf_strides(leaf)[dim] * dtype_size(leaf->dtype);
        for (const struct member *member = members; member; member = member->outer) {
            if (point.ndim == TENSORD_MAX_DIMS) return false;
            insert(&point, member->dim, member->position);
        }
        uint64_t hash = mix(key, element, (size_t)dtype_size(leaf->dtype));
        for (int dim = grid->shape.ndim; dim < point.ndim; dim++)
            hash = random_at(hash, (uint64_t)point.sizes[dim]);
        grid->cells[ravel(&grid->shape, grid->shape.ndim, point.sizes)] += hash;
    }
    return true;
}

static bool add_node(struct grid *grid, const struct node *node, uint64_t key,
                     const struct member *members, int64_t *visits) {
    if (is_leaf(node)) return add_leaf(grid, node, key, members, visits);
    for (int at = 0; at < node->count; at++) {
        const char *name = branch_key(node, at);
        struct member member = {node->stack_dim, at, members};
        if (++*visits > MAX_VISITS ||
            !add_node(grid, node->children[at], name ? mix(key, name, strlen(name)) : key,
                      name ? members : &member, visits))
            return false;
    }
    return true;
}

struct grid grid_of(const struct node *tree) {
    struct grid grid = {shape_from(tree->ndim, tree->shape)};
    if (is_leaf(tree) || node_numel(tree) > MAX_CELLS) return grid;
    grid.cells = calloc((size_t)node_numel(tree) + 1, sizeof *grid.cells);
    if (add_node(&grid, tree, 0, NULL, &(int64_t){0})) return grid;
    free(grid.cells);
    return (struct grid){grid.shape};
}

// An index with its ellipsis spelled out and each mask turned into coordinates, as numpy has it.
struct spelled {
    int count;
    struct term {
        enum { TERM_FIXED, TERM_RANGE, TERM_ARRAY } kind;
        bool is_new; // it takes no dimension of the source
        int64_t start, step, length;
        struct shape shape;
        int64_t values[MAX_CELLS];
    } terms[4 * TENSORD_MAX_DIMS];
    struct shape picked; // what the arrays broadcast to
    int picked_at;       // how many ranges come before it; -1 without arrays
    struct shape result;
};

static int64_t integer_at(const struct node *array, int64_t at, int64_t size) {
    int64_t value = 0;
    int unused = 64 - 8 * (int)dtype_size(array->dtype);
    memcpy(&value, array->data + at * dtype_size(array->dtype), (size_t)dtype_size(array->dtype));
    if (dtypes[array->dtype].family == FAMILY_INT)
        value = (int64_t)((uint64_t)value << unused) >> unused;
    value += value < 0 ? size : 0;
    CHECK(value >= 0 && value < size);
    return value;
}

static bool is_mask(const struct index_item *item) {
    return item->kind == TENSORD_INDEX_ARRAY && item->array->dtype <= TENSORD_UINT8;
}

static struct term *add_term(struct spelled *spelled, int kind, int64_t start, int64_t length) {
    struct term *term = &spelled->terms[spelled->count++];
    term->kind = (__typeof__(term->kind))kind;
    term->is_new = false;
    term->start = start;
    term->step = 1;
    term->length = length;
    term->shape = (struct shape){1};
    return term;
}

static void spell_mask(struct spelled *spelled, const struct node *mask) {
    for (int dim = 0; dim < mask->ndim || !dim; dim++) {
        struct term *term = add_term(spelled, TERM_ARRAY, 0, 0);
        term->is_new = !mask->ndim;
        for (int64_t at = 0; at < node_numel(mask); at++) {
            int64_t point[TENSORD_MAX_DIMS] = {0};
            unravel(at, mask->ndim, mask->shape, point);
            if (mask->data[at]) term->values[term->shape.sizes[0]++] = point[dim];
        }
    }
}

static void spell_item(struct spelled *spelled, const struct index_item *item, int64_t size) {
    if (item->kind == TENSORD_INDEX_INTEGER) {
        CHECK(item->start >= -size && item->start < size);
        add_term(spelled, TERM_FIXED, item->start + (item->start < 0 ? size : 0), 1);
    } else if (item->kind == TENSORD_INDEX_SLICE) {
        int64_t start = item->start < 0 ? item->start + size : item->start;
        int64_t stop = item->stop < 0 ? item->stop + size : item->stop;
        struct term *term = add_term(spelled, TERM_RANGE, start < 0 ? 0 : start, 0);
        term->step = item->step;
        for (int64_t at = term->start; at < size && at < stop; at++)
            term->length += (at - term->start) % item->step == 0;
    } else if (!item->array->ndim) {
        add_term(spelled, TERM_FIXED, integer_at(item->array, 0, size), 1);
    } else {
        struct term *term = add_term(spelled, TERM_ARRAY, 0, 0);
        term->shape = shape_from(item->array->ndim, item->array->shape);
        for (int64_t at = 0; at < node_numel(item->array); at++)
            term->values[at] = integer_at(item->array, at, size);
    }
}

static void shape_result(struct spelled *spelled) {
    spelled->picked = spelled->result = (struct shape){0};
    spelled->picked_at = -1;
    for (const struct term *term = spelled->terms; term < spelled->terms + spelled->count; term++) {
        if (term->kind == TERM_RANGE) insert(&spelled->result, spelled->result.ndim, term->length);
        if (term->kind != TERM_ARRAY) continue;
        CHECK(shape_broadcast(&spelled->picked, term->shape.ndim, term->shape.sizes));
        bool is_apart = spelled->picked_at >= 0 && spelled->picked_at != spelled->result.ndim;
        spelled->picked_at = is_apart ? 0 : spelled->result.ndim;
    }
    for (int dim = 0; dim < spelled->picked.ndim; dim++)
        insert(&spelled->result, spelled->picked_at + dim, spelled->picked.sizes[dim]);
}

// NULL if that would take long. The next call overwrites it.
static const struct spelled *spell(const struct index *index, const struct shape *source) {
    static struct spelled spelled;
    spelled.count = 0;
    int spare = source->ndim;
    for (int dim = 0; dim < source->ndim; dim++)
        if (source->sizes[dim] > MAX_CELLS) return NULL;
    for (const struct index_item *item = index->items; item < index->items + index->count; item++)
        if (is_mask(item)) spare -= item->array->ndim;
        else spare -= item->kind != TENSORD_INDEX_ELLIPSIS && item->kind != TENSORD_INDEX_NEW_AXIS;
    CHECK(spare >= 0);
    const int64_t *size = source->sizes;
    for (const struct index_item *item = index->items; item < index->items + index->count; item++) {
        if (item->kind == TENSORD_INDEX_ELLIPSIS) {
            for (; spare; spare--) add_term(&spelled, TERM_RANGE, 0, *size++);
        } else if (item->kind == TENSORD_INDEX_NEW_AXIS) {
            add_term(&spelled, TERM_RANGE, 0, 1)->is_new = true;
        } else if (is_mask(item)) {
            CHECK(shape_equal(item->array->ndim, item->array->shape, size));
            spell_mask(&spelled, item->array);
            size += item->array->ndim;
        } else {
            spell_item(&spelled, item, *size++);
        }
    }
    while (spare--) add_term(&spelled, TERM_RANGE, 0, *size++);
    shape_result(&spelled);
    return cell_count(&spelled.result) > MAX_CELLS ? NULL : &spelled;
}

// The cell of the source that a point of the result stands for.
static int64_t indexed_cell(const struct spelled *spelled, const struct shape *source,
                            const int64_t *point) {
    struct shape from = {0};
    int ranges = 0;
    for (const struct term *term = spelled->terms; term < spelled->terms + spelled->count; term++) {
        int64_t coordinate = term->start;
        if (term->kind == TERM_RANGE) {
            int dim = ranges + (ranges >= spelled->picked_at ? spelled->picked.ndim : 0);
            coordinate += term->step * point[dim];
            ranges++;
        } else if (term->kind == TERM_ARRAY) {
            coordinate =
                term->values[ravel(&term->shape, spelled->picked.ndim, point + spelled->picked_at)];
        }
        if (!term->is_new) insert(&from, from.ndim, coordinate);
    }
    return ravel(source, from.ndim, from.sizes);
}

static int dim_in(int64_t dim, int ndim) {
    CHECK(dim >= -ndim && dim < ndim);
    return (int)(dim < 0 ? dim + ndim : dim);
}

static int64_t source_cell(const struct step *step, const struct spelled *spelled,
                           const struct shape *source, const struct shape *result, int64_t cell) {
    int64_t point[TENSORD_MAX_DIMS];
    int64_t from[TENSORD_MAX_DIMS];
    int ndim = result->ndim;
    unravel(cell, ndim, result->sizes, point);
    memcpy(from, point, (size_t)ndim * sizeof *from);
    switch (step->kind) {
    case STEP_INDEX: return indexed_cell(spelled, source, point);
    case STEP_EXPAND: break;
    case STEP_GATHER: {
        const struct node *array = step->index.items[0].array;
        struct shape shape = shape_from(array->ndim, array->shape);
        int dim = dim_in(step->dim, ndim);
        CHECK(shape_equal(shape.ndim, shape.sizes, result->sizes));
        from[dim] = integer_at(array, ravel(&shape, shape.ndim, point), source->sizes[dim]);
        break;
    }
    case STEP_PERMUTE:
        for (size_t at = 0; at < step->length; at++) from[dim_in(step->list[at], ndim)] = point[at];
        break;
    case STEP_TRANSPOSE:
        from[dim_in(step->dim, ndim)] = point[dim_in(step->number, ndim)];
        from[dim_in(step->number, ndim)] = point[dim_in(step->dim, ndim)];
        break;
    default: return cell; // it changes only the shape or the layout
    }
    return ravel(source, ndim, from);
}

static void check_each(const struct step *step, const struct node *source,
                       const struct node *result) {
    AUTO_GRID struct grid before = grid_of(source);
    AUTO_GRID struct grid after = grid_of(result);
    if (!before.cells || !after.cells) return;
    const struct spelled *spelled = NULL;
    if (step->kind == STEP_INDEX) {
        if (!(spelled = spell(&step->index, &before.shape))) return;
        CHECK(has_shape(result, spelled->result.ndim, spelled->result.sizes));
    } else if (step->kind != STEP_GATHER && step->kind != STEP_EXPAND) {
        CHECK(node_numel(source) == node_numel(result));
    }
    for (int64_t cell = 0; cell < node_numel(result); cell++)
        CHECK(after.cells[cell] ==
              before.cells[source_cell(step, spelled, &before.shape, &after.shape, cell)]);
}

// A split and a join are each other's reverse: the parts lie side by side in the whole.
static void check_parts(const struct step *step, const struct node *whole,
                        const struct node_list *parts) {
    AUTO_GRID struct grid all = grid_of(whole);
    int dim = dim_in(step->dim, whole->ndim);
    int64_t start = 0;
    for (int at = 0; at < parts->count; at++) {
        AUTO_GRID struct grid part = grid_of(parts->nodes[at]);
        if (part.shape.ndim < whole->ndim) insert(&part.shape, dim, 1);
        for (int other = 0; other < whole->ndim; other++)
            CHECK(other == dim || part.shape.sizes[other] == whole->shape[other]);
        if (step->kind == STEP_TENSOR_SPLIT_AT && at)
            start = clamp_bound(step->list[at - 1], whole->shape[dim]);
        for (int64_t cell = 0; all.cells && part.cells && cell < cell_count(&part.shape); cell++) {
            int64_t point[TENSORD_MAX_DIMS];
            unravel(cell, whole->ndim, part.shape.sizes, point);
            point[dim] += start;
            CHECK(part.cells[cell] == all.cells[ravel(&all.shape, whole->ndim, point)]);
        }
        start += part.shape.sizes[dim];
    }
    CHECK(start == whole->shape[dim]);
}

void check_step(const struct step *step, const struct node_list *sources,
                const struct node_list *results) {
    enum arity { EACH, SPLITS, JOINS };
#define STEP_ARITY(NAME, name, arity, arguments) arity,
    static const enum arity arities[] = {STEPS(STEP_ARITY)};
    if (arities[step->kind] == JOINS) check_parts(step, results->nodes[0], sources);
    if (arities[step->kind] == SPLITS && sources->count == 1)
        check_parts(step, sources->nodes[0], results);
    for (int at = 0; arities[step->kind] == EACH && at < sources->count; at++)
        check_each(step, sources->nodes[at], results->nodes[at]);
}

void check_assignment(struct grid *target, const struct index *index, const struct grid *source,
                      const struct node *written) {
    AUTO_GRID struct grid after = grid_of(written);
    if (!target->cells || !source->cells || !after.cells) return;
    const struct spelled *spelled = spell(index, &target->shape);
    if (!spelled) return;
    const struct shape *rows = &spelled->result;
    for (int64_t cell = 0; cell < cell_count(rows); cell++) { // the last write to a cell wins
        int64_t point[TENSORD_MAX_DIMS];
        unravel(cell, rows->ndim, rows->sizes, point);
        target->cells[indexed_cell(spelled, &target->shape, point)] =
            source->cells[ravel(&source->shape, rows->ndim, point)];
    }
    CHECK(!memcmp(target->cells, after.cells, (size_t)node_numel(written) * sizeof *after.cells));
}
