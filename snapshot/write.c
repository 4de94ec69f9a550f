#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "shm/kernel.h"
#include "snapshot/format.h"

// A leaf's bytes. Dense leaves that overlap share an extent, so they still do when they are read.
struct span {
    struct node *leaf;
    char *start, *end;
    struct extent *extent;
};

struct spans {
    struct span *items; // in the order of tree_visit
    int count, next;
};

static tensord_status add_span(struct node *leaf, void *context) {
    struct spans *spans = context;
    if (!node_numel(leaf)) return TENSORD_OK;
    int64_t elements = strides_span(leaf->ndim, leaf->shape, leaf_strides(leaf));
    spans->items[spans->count++] =
        (struct span){leaf, leaf->data, leaf->data + elements * dtype_size(leaf->dtype)};
    return TENSORD_OK;
}

static int by_start(const void *a, const void *b) {
    uintptr_t first = (uintptr_t)(*(struct span *const *)a)->start;
    uintptr_t second = (uintptr_t)(*(struct span *const *)b)->start;
    return (first > second) - (first < second);
}

// Rows of one leaf touch, and a lazy stack of them would otherwise come back as a block for each.
static bool joins(const struct span *first, const struct span *next) {
    return (uintptr_t)next->start < (uintptr_t)first->end ||
           (next->start == first->end && next->leaf->storage == first->leaf->storage);
}

// Widens each dense span to the whole of those that it joins, and has it point at their first.
static void merge_spans(struct span **sorted, int count, struct span **firsts,
                        const struct span *all) {
    qsort(sorted, (size_t)count, sizeof(struct span *), by_start);
    for (int at = 0, end = 0; at < count; at = end) {
        struct span *first = sorted[at];
        int64_t alignment = 1;
        for (end = at; end < count && joins(first, sorted[end]); end++) {
            if ((uintptr_t)sorted[end]->end > (uintptr_t)first->end) first->end = sorted[end]->end;
            if (dtype_size(sorted[end]->leaf->dtype) > alignment)
                alignment = dtype_size(sorted[end]->leaf->dtype);
            firsts[sorted[end] - all] = first;
        }
        first->start -= (uintptr_t)first->start % (uintptr_t)alignment;
    }
}

// In the order of the leaves, so that a file does not depend on where they happen to lie.
static tensord_status give_extents(struct spans *spans, struct extents *extents) {
    AUTO_FREE struct span **sorted = calloc(2 * (size_t)spans->count + 1, sizeof(struct span *));
    if (!sorted) return FAIL_NOMEM();
    struct span **firsts = sorted + spans->count;
    int dense = 0;
    for (int at = 0; at < spans->count; at++)
        if (leaf_is_dense(spans->items[at].leaf)) sorted[dense++] = &spans->items[at];
    merge_spans(sorted, dense, firsts, spans->items);
    int64_t before = extents->count;
    for (int at = 0; at < spans->count; at++) {
        struct span *span = &spans->items[at];
        struct span *first = firsts[at] ? firsts[at] : span;
        if (!first->extent) {
            int64_t size = firsts[at] ? first->end - first->start : leaf_bytes(span->leaf);
            TRY(extents_add(extents, first->start, size, span->leaf->device, &first->extent));
            first->extent->number = (uint64_t)(extents->count - before);
            first->extent->strided = firsts[at] ? NULL : span->leaf;
        }
        span->extent = first->extent;
    }
    return TENSORD_OK;
}

// The tree over its extents, without what means nothing in another process.
static tensord_status stored_tree(const struct node *node, struct spans *spans,
                                  struct node **stored) {
    AUTO_NODE struct node *made = NULL;
    if (is_leaf(node)) {
        struct extent *extent = node_numel(node) ? spans->items[spans->next++].extent : NULL;
        TRY(leaf_new(node->dtype, node->ndim, node->shape,
                     extent && !extent->strided ? leaf_strides(node) : NULL, &made));
        made->flags = node->flags & TENSORD_UNBATCHED;
        if (extent) leaf_place(made, &extent->storage, node->data);
    } else {
        TRY(is_lazy(node) ? lazy_new(node->ndim, node->shape, node->stack_dim, &made)
                          : dict_new(node->ndim, node->shape, node->keys, &made));
        made->identity = 0;
    }
    for (int at = 0; !is_leaf(node) && at < node->count; at++) {
        struct node *child = NULL;
        TRY(stored_tree(node->children[at], spans, &child));
        TRY(branch_add(made, child));
    }
    *stored = node_take(&made);
    return TENSORD_OK;
}

static uint64_t name_extent(struct block_names *names, struct storage *storage) {
    (void)names;
    return ((struct extent *)storage)->number;
}

static void write_extents(struct writer *writer, const struct extents *extents, int64_t first) {
    write_list(writer, (size_t)(extents->count - first));
    for (int64_t at = first; at < extents->count; at++) {
        const struct extent *extent = extents->items[at];
        write_ints(writer, 3,
                   (int64_t[]){extent->storage.size, extent->room, extent->storage.device});
    }
}

static tensord_status describe_tree(struct node *tree, struct extents *extents,
                                    struct buffer *frames) {
    AUTO_FREE struct span *items = malloc(((size_t)node_weight(tree).entries + 1) * sizeof *items);
    if (!items) return FAIL_NOMEM();
    struct spans spans = {items};
    int64_t first = extents->count;
    AUTO_NODE struct node *stored = NULL;
    tree_visit(tree, add_span, &spans);
    TRY(give_extents(&spans, extents));
    TRY(stored_tree(tree, &spans, &stored));
    struct writer writer;
    frame_begin(&writer, frames);
    write_list(&writer, 3);
    write_extents(&writer, extents, first);
    write_tree(&writer, stored, &(struct block_names){name_extent});
    int device = sole_device(node_devices(tree));
    write_int(&writer, device > 0 ? device : TENSORD_CPU);
    return frame_end(&writer);
}

static tensord_status describe(const struct image *image, struct extents *extents,
                               struct buffer *frames) {
    for (const struct cell_list *list = image->lists;
         list && list < image->lists + image->list_count; list++) {
        struct extent *extent = NULL;
        TRY(extents_add(extents, NULL, list->count * list->width, list->memory.device, &extent));
        extent->cells = list;
        extent->room = list->room;
    }
    int device = image->list_count ? image->lists[0].memory.device : TENSORD_CPU;
    if (image->awaits_gpu) TRY(gpu_find(&image->gpu, &device));
    struct writer writer;
    frame_begin(&writer, frames);
    write_list(&writer, 6);
    write_extents(&writer, extents, 0);
    write_uint(&writer, image->kind);
    write_string(&writer, image->name ? image->name : "");
    write_string(&writer, image->tag ? image->tag : "");
    write_bytes(&writer, image->state.data ? image->state.data : "", buffer_length(&image->state));
    write_int(&writer, device);
    TRY(frame_end(&writer));
    for (int at = 0; at < image->trees.count; at++)
        TRY(describe_tree(image->trees.nodes[at], extents, frames));
    return TENSORD_OK;
}

// Plans copying `count` elements of a layout, from the `first` in row-major order, to `*to`.
static tensord_status plan_elements(struct plan *plan, const struct layout *from, int64_t first,
                                    int64_t count, struct layout *to) {
    int64_t row = from->ndim ? shape_numel(from->ndim - 1, from->shape + 1) : 1;
    for (int64_t length = 0; count; first += length, count -= length) {
        struct layout part = *from;
        bool is_whole = first % row == 0 && count >= row;
        length = is_whole                    ? count / row * row
                 : row - first % row < count ? row - first % row
                                             : count;
        TRY(layout_view(&part,
                        &(struct view){is_whole ? VIEW_SLICE : VIEW_SELECT, .start = first / row,
                                       .length = length / row, .step = 1}));
        if (!is_whole) {
            TRY(plan_elements(plan, &part, first % row, length, to));
            continue;
        }
        to->ndim = part.ndim;
        memcpy(to->shape, part.shape, sizeof to->shape);
        strides_contiguous(to->ndim, to->shape, to->strides);
        TRY(plan_copy(plan, to, &part, NULL));
        to->offset += length;
    }
    return TENSORD_OK;
}

static tensord_status fetch_strided(struct node *leaf, struct piece piece, char *bytes) {
    AUTO_PLAN struct plan plan = kernel_plan(0);
    int64_t size = dtype_size(leaf->dtype);
    struct layout from;
    layout_of(leaf, &from);
    struct layout to = {&(struct node){.dtype = leaf->dtype, .data = bytes}};
    TRY(plan_elements(&plan, &from, piece.start / size, piece.length / size, &to));
    kernel_run(&plan, NULL);
    return TENSORD_OK;
}

// Cells that lie one after the other, as most do, are one copy.
static tensord_status fetch_cells(const struct cell_list *list, struct piece piece, char *bytes) {
    int64_t end = piece.start + piece.length;
    for (int64_t start = piece.start, stop = 0; start < end; bytes += stop - start, start = stop) {
        int64_t first = start / list->width;
        int64_t last = first;
        while ((last + 1) * list->width < end &&
               list->addresses[last + 1] == list->addresses[last] + list->width / CELL_UNIT)
            last++;
        stop = (last + 1) * list->width < end ? (last + 1) * list->width : end;
        const char *from =
            list->memory.base + list->addresses[first] * CELL_UNIT + start % list->width;
        TRY(move_bytes(list->memory.device, false, bytes, from, stop - start));
    }
    return TENSORD_OK;
}

static tensord_status write_all(int fd, const char *bytes, int64_t length, int64_t offset) {
    while (length && fd >= 0) {
        ssize_t written = pwrite(fd, bytes, (size_t)length, offset);
        if (written < 0 && errno == EINTR) continue;
        if (written < 0) return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot write");
        bytes += written;
        offset += written;
        length -= written;
    }
    return TENSORD_OK;
}

// The disk is the slowest part of a save, so it is set to work as soon as there is this much.
enum { CHUNKS_PER_FLUSH = 4, FLUSH_BYTES = CHUNKS_PER_FLUSH * CHUNK_BYTES };
_Static_assert(CHUNKS_PER_PART % CHUNKS_PER_FLUSH == 0, "a thread flushes only what it wrote");

struct writing {
    int fd;
    uint64_t *hashes;
};

// By way of a copy, so that the hash is of the very bytes that are written, even if a program is
// storing into the arrays.
static tensord_status write_chunk(struct chunk chunk, void *context) {
    const struct writing *writing = context;
    int64_t filled = 0;
    for (struct piece piece; chunk_next_piece(&chunk, &piece);
         filled = piece.place + piece.length) {
        const struct extent *extent = piece.extent;
        char *to = chunk.buffer + piece.place;
        memset(chunk.buffer + filled, 0, (size_t)(piece.place - filled));
        if (extent->cells) TRY(fetch_cells(extent->cells, piece, to));
        else if (extent->strided) TRY(fetch_strided(extent->strided, piece, to));
        else
            TRY(move_bytes(extent->storage.device, false, to, extent->storage.data + piece.start,
                           piece.length));
    }
    memset(chunk.buffer + filled, 0, (size_t)(chunk.length - filled));
    writing->hashes[chunk.number] = hash_of(chunk.buffer, chunk.length);
    TRY(write_all(writing->fd, chunk.buffer, chunk.length, DATA_OFFSET + chunk.offset));
    if (writing->fd >= 0 && (chunk.number + 1) % CHUNKS_PER_FLUSH == 0)
        sync_file_range(writing->fd, DATA_OFFSET + chunk.offset + CHUNK_BYTES - FLUSH_BYTES,
                        FLUSH_BYTES, SYNC_FILE_RANGE_WRITE);
    return TENSORD_OK;
}

tensord_status image_write(const struct image *image, int fd, struct runner *runner,
                           uint64_t *digest) {
    CLEANUP(extents_free) struct extents extents = {0};
    CLEANUP(buffer_free) struct buffer frames = {0};
    TRY(describe(image, &extents, &frames));
    int64_t chunks = chunk_count(extents.bytes);
    int64_t index_bytes = chunks * (int64_t)sizeof(uint64_t) + (int64_t)frames.end;
    AUTO_FREE uint64_t *index = malloc((size_t)index_bytes);
    if (!index) return FAIL_NOMEM();
    memcpy(index + chunks, frames.data, frames.end);
    TRY(chunks_visit(&extents, 0, chunks, runner, write_chunk, &(struct writing){fd, index}));
    *digest = hash_of(index, index_bytes);
    struct header header = {SNAPSHOT_MAGIC, SNAPSHOT_VERSION, (uint64_t)extents.bytes,
                            (uint64_t)index_bytes, *digest};
    TRY(write_all(fd, (const char *)index, index_bytes, DATA_OFFSET + extents.bytes));
    return write_all(fd, (const char *)&header, sizeof header, 0);
}
