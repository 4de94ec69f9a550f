#include "client/c/extras.h"

#include "client/c/local.h"

tensord_status extras_add(struct node **extras, const char *name, tensord_dtype dtype,
                          const struct shape *shape, struct node **leaf) {
    AUTO_NODE struct node *made = NULL;
    if (!*extras) TRY(dict_new(0, NULL, NULL, extras));
    TRY(leaf_new(dtype, shape->ndim, shape->sizes, NULL, &made));
    struct storage *storage = storage_on_heap(leaf_bytes(made));
    if (!storage) return FAIL_NOMEM();
    leaf_place(made, storage, storage->data);
    storage_unref(storage);
    *leaf = made;
    return dict_put(extras, name, made);
}

tensord_status tensord_extra(tensord_value *batch, const char *name, tensord_array *array) {
    struct node *leaf = batch->extras ? dict_find(batch->extras, name) : NULL;
    if (!leaf) return FAIL(TENSORD_E_KEY, "this TensorDict has no %s", QUOTED(name));
    *array = array_of(node_ref(leaf));
    return TENSORD_OK;
}

tensord_status tensord_set_extra(tensord_value *batch, const char *name,
                                 const tensord_array *array) {
    AUTO_NODE struct node *given = NULL;
    struct node *leaf = NULL;
    TRY(leaf_of(array, &given));
    struct shape shape = shape_from(given->ndim, given->shape);
    AUTO_NODE struct node *extras = batch->extras ? node_ref(batch->extras) : NULL;
    TRY(extras_add(&extras, name, given->dtype, &shape, &leaf));
    TRY(local_read(batch->store, array, given->dtype, leaf->data));
    node_replace(&batch->extras, node_take(&extras));
    return TENSORD_OK;
}

bool tensord_is_sample(const tensord_value *batch) { return batch->is_sample; }

void tensord_mark_sample(tensord_value *batch) { batch->is_sample = true; }
