#include "tensor/packing.h"

static tensord_status list_fields(struct packing *packing, struct node *node) {
    if (is_lazy(node) || is_unbatched(node))
        return FAIL(TENSORD_E_TYPE, "a row cannot have lazy stacks or unbatched entries");
    if (is_leaf(node)) {
        int64_t bytes = shape_numel(node->ndim - 1, node->shape + 1) * dtype_size(node->dtype);
        packing->fields[packing->field_count++] = (struct field){node, .bytes = bytes};
        return TENSORD_OK;
    }
    for (int at = 0; at < node->count; at++)
        TRY_UNDER(branch_key(node, at), list_fields(packing, node->children[at]));
    return TENSORD_OK;
}

tensord_status packing_begin(struct packing *packing, struct node *model) {
    *packing = (struct packing){node_ref(model)};
    if (is_leaf(model) || !model->ndim || model->shape[0] || !model->weight.leaves)
        return FAIL(TENSORD_E_VALUE, "a row must be a TensorDict with at least one leaf");
    packing->fields = calloc((size_t)model->weight.leaves, sizeof *packing->fields);
    return packing->fields ? list_fields(packing, model) : FAIL_NOMEM();
}

void packing_free(struct packing *packing) {
    node_drop(&packing->model);
    free(packing->fields);
    free(packing->widths);
    free(packing->frame_fields);
}

static int64_t whole_units(int64_t bytes) { return (bytes + CELL_UNIT - 1) & -CELL_UNIT; }

// The widest items come first, so that each is aligned without a gap.
static tensord_status place_in_row(struct packing *packing) {
    int64_t used = 0;
    for (int64_t size = CELL_UNIT; size; size /= 2)
        for (int at = 0; at < packing->field_count; at++) {
            struct field *field = &packing->fields[at];
            if (field->depth || dtype_size(field->model->dtype) != size) continue;
            field->offset = used;
            used += field->bytes;
            if (used > MAX_ELEMENTS) return FAIL(TENSORD_E_LIMIT, "a row is too large");
        }
    packing->widths[0] = used ? whole_units(used) : CELL_UNIT;
    return TENSORD_OK;
}

static tensord_status place_frames(struct packing *packing, int position) {
    struct field *field = &packing->fields[position];
    if (field->depth > MAX_FRAMES - packing->frame_count)
        return FAIL(TENSORD_E_LIMIT, "a row may have at most %d frames", MAX_FRAMES);
    if (field->depth < 1 || field->group < 1 || field->group > MAX_FRAMES || !field->bytes ||
        field->bytes > MAX_ELEMENTS / MAX_FRAMES ||
        field->bytes % (field->depth * dtype_size(field->model->dtype)))
        return FAIL(TENSORD_E_VALUE, "shape %s cannot be stored as frames",
                    SHAPE(field->model->ndim - 1, field->model->shape + 1));
    for (int at = 0; at < packing->frame_count; at++)
        if (frame_field(packing, at)->group == field->group &&
            frame_bytes(frame_field(packing, at)) != frame_bytes(field))
            return FAIL(TENSORD_E_MISMATCH,
                        "leaves that share frames must have frames of one size");
    field->offset = packing->frame_count;
    for (int at = 0; at < field->depth; at++)
        packing->frame_fields[packing->frame_count++] = position;
    packing->widths[field->group] = whole_units(frame_bytes(field));
    if (field->group >= packing->group_count) packing->group_count = field->group + 1;
    return TENSORD_OK;
}

tensord_status packing_finish(struct packing *packing) {
    packing->widths = calloc(MAX_FRAMES + 1, sizeof *packing->widths);
    packing->frame_fields = calloc(MAX_FRAMES, sizeof *packing->frame_fields);
    if (!packing->widths || !packing->frame_fields) return FAIL_NOMEM();
    packing->group_count = 1;
    for (int at = 0; at < packing->field_count; at++) {
        const struct field *field = &packing->fields[at];
        if (field->group || field->depth) TRY(place_frames(packing, at));
        packing->has_done |= (field->roles & ROLE_DONE) != 0;
        packing->has_terminated |= (field->roles & ROLE_TERMINATED) != 0;
        if (!(field->roles & ROLE_REWARD)) continue;
        if (packing->reward || dtypes[field->model->dtype].family != FAMILY_FLOAT)
            return FAIL(TENSORD_E_TYPE, "the reward must be one leaf of floats");
        packing->reward = field;
        packing->reward_count = field->bytes / dtype_size(field->model->dtype);
    }
    return place_in_row(packing);
}

int64_t picked_words(const struct packing *packing, int64_t count, bool sums) {
    return count * (1 + packing->frame_count + (sums ? 2 + packing->reward_count : 0));
}

struct picked picked_over(const struct packing *packing, int64_t count, bool sums, void *words) {
    struct picked picked = {count, count * (1 + sums + packing->frame_count), words};
    picked.last_rows = picked.rows + count * sums;
    picked.frames = picked.last_rows + count;
    if (sums) {
        picked.discounts = (double *)(picked.rows + picked.address_count);
        picked.returns = picked.discounts + count;
    }
    return picked;
}

// `count` pieces of `length` elements, a stride apart.
static void pieces_of(struct node *leaf, int64_t count, int64_t length, int64_t stride,
                      int64_t step, struct layout *layout) {
    layout->leaf = leaf;
    layout->offset = 0;
    layout->ndim = 2;
    layout->shape[0] = count;
    layout->shape[1] = length;
    layout->strides[0] = stride;
    layout->strides[1] = step;
}

// Stands for the field in every cell. A job keeps only its address.
static struct node cell_leaf(const struct field *field, struct cell_memory memory) {
    return (struct node){.dtype = field->model->dtype,
                         .device = memory.device,
                         .data = memory.base + (field->depth ? 0 : field->offset)};
}

struct gathering {
    const struct packing *packing;
    struct cell_memory memory;
    const struct picked *picked;
    const struct shape *lead;
    struct plan *plan;
    const struct field *next;
};

static tensord_status new_output(const struct gathering *gathering, const struct node *model,
                                 struct node **output) {
    struct shape shape;
    TRY(shape_splice(model->ndim, model->shape, 0, 1, gathering->lead, &shape));
    if (!is_leaf(model)) return dict_new(shape.ndim, shape.sizes, model->keys, output);
    return plan_output(gathering->plan, model->dtype, gathering->memory.device, shape.ndim,
                       shape.sizes, output);
}

// Fills a leaf like the reward from `length` numbers for each row, or from one.
static tensord_status convert_sums(const struct gathering *gathering, double *sums, int64_t length,
                                   struct node *output) {
    int64_t count = gathering->picked->count;
    AUTO_NODE struct node *on_host = NULL;
    AUTO_NODE struct node *reached = NULL;
    TRY(leaf_new(TENSORD_FLOAT64, 1, &(int64_t){count * length}, NULL, &on_host));
    leaf_place(on_host, NULL, (char *)sums);
    TRY(plan_reach(gathering->plan, on_host, output->device, &reached));
    struct layout to;
    struct layout from;
    int64_t width = gathering->packing->reward_count;
    pieces_of(output, count, width, width, 1, &to);
    pieces_of(reached, count, width, length, length == width, &from);
    return plan_copy(gathering->plan, &to, &from, NULL);
}

static tensord_status gather_field(const struct gathering *gathering, const struct field *field,
                                   struct node *output) {
    const struct picked *picked = gathering->picked;
    if (picked->returns && field->roles & ROLE_REWARD)
        return convert_sums(gathering, picked->returns, gathering->packing->reward_count, output);
    int64_t size = dtype_size(output->dtype);
    int64_t count = picked->count * (field->depth ? field->depth : 1);
    int64_t length = (field->depth ? frame_bytes(field) : field->bytes) / size;
    const int64_t *addresses = field->roles & ROLE_NEXT ? picked->last_rows : picked->rows;
    if (field->depth) addresses = picked->frames + field->offset * picked->count;
    struct node cell = cell_leaf(field, gathering->memory);
    struct layout to;
    struct layout from;
    pieces_of(output, count, length, length, 1, &to);
    pieces_of(&cell, count, length, 0, 1, &from);
    return plan_copy(gathering->plan, &to, &from,
                     &(struct indexing){addresses, 0, 1, CELL_UNIT / size, false});
}

static tensord_status gather(struct gathering *gathering, const struct node *model,
                             struct node **result) {
    AUTO_NODE struct node *output = NULL;
    TRY(new_output(gathering, model, &output));
    if (is_leaf(model)) TRY(gather_field(gathering, gathering->next++, output));
    for (int at = 0; !is_leaf(model) && at < model->count; at++) {
        struct node *child = NULL;
        TRY_UNDER(branch_key(model, at), gather(gathering, model->children[at], &child));
        TRY(branch_add(output, child));
    }
    *result = node_take(&output);
    return TENSORD_OK;
}

tensord_status packing_gather(const struct packing *packing, struct cell_memory memory,
                              const struct picked *picked, const struct shape *lead,
                              struct plan *plan, struct node **batch) {
    struct gathering gathering = {packing, memory, picked, lead, plan, packing->fields};
    AUTO_NODE struct node *tree = NULL;
    TRY(gather(&gathering, packing->model, &tree));
    if (picked->discounts) {
        AUTO_NODE struct node *discount = NULL;
        TRY(new_output(&gathering, packing->reward->model, &discount));
        TRY(convert_sums(&gathering, picked->discounts, 1, discount));
        TRY(dict_put(&tree, "discount", discount));
    }
    *batch = node_take(&tree);
    return TENSORD_OK;
}

tensord_status packing_scatter(const struct field *field, struct cell_memory memory,
                               const int64_t *addresses, struct node *values, struct plan *plan) {
    AUTO_NODE struct node *reached = NULL;
    TRY(plan_reach(plan, values, memory.device, &reached));
    struct node cell = cell_leaf(field, memory);
    struct layout from;
    layout_of(reached, &from);
    struct layout to = from;
    to.leaf = &cell;
    strides_contiguous(to.ndim, to.shape, to.strides);
    to.strides[0] = 0;
    return plan_copy(plan, &to, &from,
                     &(struct indexing){addresses, 0, 1, CELL_UNIT / dtype_size(cell.dtype), true});
}
