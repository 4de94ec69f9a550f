#include "snapshot/image.h"

#include "proto/key.h"

void image_free(struct image *image) {
    buffer_free(&image->state);
    node_list_free(&image->trees);
    for (int at = 0; at < image->list_count; at++) storage_unref(image->lists[at].block);
    arena_free(&image->arena);
}

tensord_status image_set_text(struct image *image, struct slice text, const char **field) {
    return name_copy(text, &image->arena, field);
}

tensord_status image_set_state(struct image *image, struct slice frame) {
    if (!buffer_reserve(&image->state, frame.length + 1)) return FAIL_NOMEM();
    memcpy(image->state.data, frame.bytes, frame.length);
    image->state.end = frame.length;
    return TENSORD_OK;
}

tensord_status image_add_lists(struct image *image, int64_t count) {
    if (count > MAX_FRAMES + 1) return FAIL(TENSORD_E_PROTOCOL, "too many lists of cells");
    image->lists = arena_take(&image->arena, (size_t)count + 1, sizeof *image->lists);
    if (!image->lists) return FAIL_NOMEM();
    memset(image->lists, 0, (size_t)count * sizeof *image->lists);
    image->list_count = (int)count;
    return TENSORD_OK;
}

bool image_is_on_gpu(const struct image *image) {
    for (int at = 0; at < image->trees.count; at++)
        if (on_gpu(image->trees.nodes[at])) return true;
    return image->awaits_gpu || (image->list_count && image->lists[0].memory.device);
}

void write_awaited_gpu(struct writer *writer, const struct image *image) {
    if (image->awaits_gpu) write_bytes(writer, &image->gpu, sizeof image->gpu);
    else write_nil(writer);
}

void read_awaited_gpu(struct reader *reader, struct image *image) {
    image->awaits_gpu = !skip_nil(reader);
    if (image->awaits_gpu) read_gpu(reader, &image->gpu);
}

bool leaf_is_dense(const struct node *leaf) {
    int64_t distinct = 1;
    for (int dim = 0; dim < leaf->ndim; dim++)
        if (leaf_strides(leaf)[dim]) distinct *= leaf->shape[dim];
    return !node_numel(leaf) ||
           strides_span(leaf->ndim, leaf->shape, leaf_strides(leaf)) <= distinct;
}
