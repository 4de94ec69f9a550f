#include "daemon/replay/extras.h"

#include <stdio.h>

static tensord_status add(struct node **extras, const char *name, struct node *entry) {
    if (!*extras) TRY(dict_new(0, NULL, NULL, extras));
    return dict_put(extras, name, entry);
}

tensord_status extras_plan(struct node **extras, const char *name, tensord_dtype dtype,
                           const struct shape *shape, struct plan *plan, struct node **leaf) {
    AUTO_NODE struct node *made = NULL;
    TRY(plan_output(plan, dtype, TENSORD_CPU, shape->ndim, shape->sizes, &made));
    *leaf = made;
    return add(extras, name, made);
}

static tensord_status add_block(struct node **extras, const char *name, struct storage *block) {
    AUTO_NODE struct node *leaf = NULL;
    TRY(leaf_new(TENSORD_UINT8, 1, &block->size, NULL, &leaf));
    leaf_place(leaf, block, block->data);
    return add(extras, name, leaf);
}

tensord_status extras_add_token(struct node **extras, const struct table *table) {
    struct storage *token = NULL;
    TRY(pool_allocate(table->pool, 1, &(int64_t){1}, &transient_threads, &token));
    tensord_status status = add_block(extras, "token", token);
    storage_unref(token);
    return status;
}

tensord_status extras_plan_blocks(struct node **extras, const struct table *table,
                                  struct plan *plan) {
    AUTO_NODE struct node *blocks = NULL;
    int64_t count = 0;
    for (int group = 0; group < table->packing.group_count; group++)
        for (int at = 0; at < table->groups[group].block_count; at++) {
            char name[24];
            snprintf(name, sizeof name, "%d", (int)count++);
            TRY(add_block(&blocks, name, table->groups[group].blocks[at]));
        }
    TRY(add(extras, "blocks", blocks));
    struct node *starts = NULL;
    return extras_plan(extras, "starts", TENSORD_INT64, &(struct shape){1, {count}}, plan, &starts);
}

void extras_write_starts(struct node *extras, const struct table *table) {
    const struct node *blocks = dict_find(extras, "blocks");
    int64_t *starts = (int64_t *)dict_find(extras, "starts")->data;
    for (int at = 0; at < blocks->count; at++)
        starts[at] =
            (int64_t)(((uintptr_t)blocks->children[at]->data - (uintptr_t)table->memory.base) /
                      CELL_UNIT);
}
