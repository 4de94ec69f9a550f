#include "snapshot/format.h"

#include <stdio.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

void extents_free(struct extents *extents) {
    for (int64_t at = 0; at < extents->count; at++) storage_unref(extents->items[at]->block);
    free(extents->items);
    arena_free(&extents->arena);
}

tensord_status extents_add(struct extents *extents, char *data, int64_t size, int device,
                           struct extent **extent) {
    if (extents->count == extents->capacity) {
        int64_t capacity = 2 * extents->capacity + 16;
        struct extent **items =
            reallocarray(extents->items, (size_t)capacity, sizeof(struct extent *));
        if (!items) return FAIL_NOMEM();
        extents->items = items;
        extents->capacity = capacity;
    }
    struct extent *made = arena_take(&extents->arena, 1, sizeof *made);
    if (!made) return FAIL_NOMEM();
    *made = (struct extent){{1, data, size, NULL, device}, .offset = extents->bytes, .room = size};
    extents->bytes += (size + EXTENT_ALIGNMENT - 1) & -EXTENT_ALIGNMENT;
    *extent = extents->items[extents->count++] = made;
    return TENSORD_OK;
}

uint64_t hash_of(const void *bytes, int64_t length) { return XXH3_64bits(bytes, (size_t)length); }

bool chunk_next_piece(struct chunk *chunk, struct piece *piece) {
    if (chunk->next == chunk->extents->count) return false;
    struct extent *extent = chunk->extents->items[chunk->next];
    int64_t start = extent->offset > chunk->offset ? extent->offset : chunk->offset;
    int64_t end = extent->offset + extent->storage.size;
    if (end > chunk->offset + chunk->length) end = chunk->offset + chunk->length;
    *piece = (struct piece){extent, start - extent->offset, end - start, start - chunk->offset};
    chunk->next++;
    return end > start;
}

static int64_t extent_at(const struct extents *extents, int64_t offset) {
    int64_t low = 0;
    for (int64_t high = extents->count; high - low > 1;) {
        int64_t middle = (low + high) / 2;
        *(extents->items[middle]->offset <= offset ? &low : &high) = middle;
    }
    return low;
}

struct visiting {
    const struct extents *extents;
    int64_t first, end;
    chunk_visitor *visit;
    void *context;
    _Atomic tensord_status status;
    char message[ERROR_CAPACITY];
};

static void visit_part(void *context, int64_t part) {
    struct visiting *visiting = context;
    const struct extents *extents = visiting->extents;
    AUTO_FREE char *buffer = visiting->status ? NULL : malloc(CHUNK_BYTES);
    int64_t first = visiting->first + part * CHUNKS_PER_PART;
    for (int64_t at = first;
         at < first + CHUNKS_PER_PART && at < visiting->end && !visiting->status; at++) {
        int64_t offset = at * CHUNK_BYTES;
        int64_t length =
            extents->bytes - offset < CHUNK_BYTES ? extents->bytes - offset : CHUNK_BYTES;
        struct chunk chunk = {at, offset, length, buffer, extents, extent_at(extents, offset)};
        tensord_status status = buffer ? visiting->visit(chunk, visiting->context) : FAIL_NOMEM();
        tensord_status none = TENSORD_OK;
        if (status && atomic_compare_exchange_strong(&visiting->status, &none, status))
            snprintf(visiting->message, sizeof visiting->message, "%s", error_message());
    }
}

tensord_status chunks_visit(const struct extents *extents, int64_t first, int64_t end,
                            struct runner *runner, chunk_visitor *visit, void *context) {
    struct visiting visiting = {extents, first, end, visit, context};
    parallel_for(runner, (end - first + CHUNKS_PER_PART - 1) / CHUNKS_PER_PART, visit_part,
                 &visiting);
    return visiting.status ? FAIL(visiting.status, "%s", visiting.message) : TENSORD_OK;
}

tensord_status move_bytes(int device, bool uploads, char *to, const char *from, int64_t length) {
    if (!device) {
        memcpy(to, from, (size_t)length);
        return TENSORD_OK;
    }
    TRY(gpu_copy(device, NULL, uploads, to, from, length));
    return gpu_finish_stream(device, NULL);
}
