#include <arpa/inet.h>
#include <errno.h>
#include <inttypes.h>
#include <sys/stat.h>
#include <unistd.h>

#include "snapshot/format.h"
#include "tensor/edit.h"

enum { CHUNKS_PER_STRETCH = 512, RESERVED_AT_ONCE = 4096 };

#define FAIL_DAMAGED(...) FAIL(TENSORD_E_DAMAGED, __VA_ARGS__)

struct file {
    struct block_names names;
    const struct image_reading *reading;
    int fd;
    struct header header;
    uint64_t *index;
    msgpack_zone zone;
    struct extents extents;
    int64_t first_extent;   // of the tree that is being read
    struct node_list trees; // over the extents
    int home;               // the device of a buffer's cells
    int *homes;             // each tree's device, for its leaves without elements
};

static void file_free(struct file *file) {
    node_list_free(&file->trees);
    extents_free(&file->extents);
    if (file->zone.chunk_list.head) msgpack_zone_destroy(&file->zone);
    free(file->index);
    free(file->homes);
}

static tensord_status read_all(int fd, char *bytes, int64_t length, int64_t offset) {
    while (length) {
        ssize_t got = pread(fd, bytes, (size_t)length, offset);
        if (got < 0 && errno == EINTR) continue;
        if (got < 0) return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot read");
        if (!got) return FAIL_DAMAGED("it has been cut short");
        bytes += got;
        offset += got;
        length -= got;
    }
    return TENSORD_OK;
}

static tensord_status check_header(const struct header *header, uint64_t size) {
    if (header->version != SNAPSHOT_VERSION)
        return FAIL_DAMAGED("it is damaged, or from a later tensord: its format is version %" PRIu32
                            ", and tensord %s reads up to %d",
                            header->version, TENSORD_VERSION, SNAPSHOT_VERSION);
    if (header->data_bytes > INT64_MAX / 4 || header->index_bytes > INT64_MAX / 4 ||
        header->index_bytes < (uint64_t)chunk_count((int64_t)header->data_bytes) * sizeof(uint64_t))
        return FAIL_DAMAGED("its header is damaged");
    uint64_t expected = DATA_OFFSET + header->data_bytes + header->index_bytes;
    if (size == expected) return TENSORD_OK;
    return FAIL_DAMAGED("it has %" PRIu64 " bytes, and its header says %" PRIu64 "%s", size,
                        expected, size < expected ? "; it has been cut short" : "");
}

static tensord_status read_index_of(struct file *file) {
    struct stat status;
    struct header *header = &file->header;
    if (fstat(file->fd, &status)) return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot read");
    if (!S_ISREG(status.st_mode)) return FAIL(TENSORD_E_VALUE, "it is not a regular file");
    if (!status.st_size) return FAIL_DAMAGED("it is empty");
    int64_t length = status.st_size < (off_t)sizeof header->magic ? status.st_size
                                                                  : (int64_t)sizeof header->magic;
    TRY(read_all(file->fd, header->magic, length, 0));
    if (memcmp(header->magic, SNAPSHOT_MAGIC, (size_t)length) != 0)
        return FAIL_DAMAGED("it is not a tensord snapshot");
    TRY(read_all(file->fd, (char *)header, sizeof *header, 0));
    TRY(check_header(header, (uint64_t)status.st_size));
    if (!(file->index = malloc(header->index_bytes + 1))) return FAIL_NOMEM();
    TRY(read_all(file->fd, (char *)file->index, (int64_t)header->index_bytes,
                 DATA_OFFSET + (int64_t)header->data_bytes));
    if (hash_of(file->index, (int64_t)header->index_bytes) == header->digest) return TENSORD_OK;
    return FAIL_DAMAGED("its index is damaged");
}

static tensord_status open_frame(struct file *file, struct slice *rest, struct reader *fields) {
    uint32_t length = 0;
    if (rest->length >= FRAME_HEADER) memcpy(&length, rest->bytes, FRAME_HEADER);
    length = ntohl(length);
    if (!length || length > MAX_FRAME || length > rest->length - FRAME_HEADER)
        return FAIL(TENSORD_E_PROTOCOL, "a frame is cut short");
    struct slice body = {rest->bytes + FRAME_HEADER, length};
    *rest = (struct slice){body.bytes + length, rest->length - FRAME_HEADER - length};
    msgpack_zone_clear(&file->zone);
    return frame_open(body, &file->zone, fields);
}

static int device_for(const struct file *file, int64_t saved) {
    return file->reading->moves ? file->reading->device : (int)saved;
}

// Until it is read, an extent's address is only a number, which leaves count their offsets from.
static tensord_status read_extents(struct file *file, struct reader *fields) {
    char *nowhere = (char *)(uintptr_t)DATA_OFFSET; // NOLINT(performance-no-int-to-ptr)
    struct reader list = read_list(fields);
    file->first_extent = file->extents.count;
    while (list.left) {
        int64_t numbers[3] = {0};
        read_ints(&list, 3, numbers);
        if (numbers[0] < 1 || numbers[0] > (int64_t)file->header.data_bytes - file->extents.bytes ||
            numbers[1] < numbers[0] || numbers[1] > INT64_MAX / 2 || numbers[2] < 0 ||
            numbers[2] >= TENSORD_MAX_DEVICES)
            return FAIL(TENSORD_E_PROTOCOL, "an extent lies outside the data");
        struct extent *extent = NULL;
        TRY(extents_add(&file->extents, nowhere, numbers[0], device_for(file, numbers[2]),
                        &extent));
        extent->room = numbers[1];
    }
    return read_check(&list, "list of extents");
}

static struct storage *find_extent(struct block_names *names, uint64_t number) {
    const struct file *file = (struct file *)names;
    if (number - 1 >= (uint64_t)(file->extents.count - file->first_extent)) return NULL;
    return &file->extents.items[file->first_extent + (int64_t)number - 1]->storage;
}

static tensord_status read_head(struct file *file, struct slice *rest, struct image *image) {
    struct reader fields;
    TRY(open_frame(file, rest, &fields));
    TRY(read_extents(file, &fields));
    TRY(image_add_lists(image, file->extents.count));
    uint64_t kind = read_uint(&fields);
    fields.failed |= kind != TENSORD_DICT && kind != TENSORD_QUEUE && kind != TENSORD_REPLAY;
    image->kind = (tensord_kind)kind;
    TRY(image_set_text(image, read_string(&fields), &image->name));
    TRY(image_set_text(image, read_string(&fields), &image->tag));
    TRY(image_set_state(image, read_bytes(&fields)));
    uint64_t home = read_uint(&fields);
    fields.failed |= home >= TENSORD_MAX_DEVICES;
    fields.failed |= kind != TENSORD_REPLAY && (home || image->list_count);
    file->home = kind == TENSORD_REPLAY ? device_for(file, (int64_t)home) : TENSORD_CPU;
    return read_end(&fields, "head");
}

static tensord_status read_frames(struct file *file, struct image *image) {
    size_t hash_bytes = (size_t)chunk_count((int64_t)file->header.data_bytes) * sizeof(uint64_t);
    struct slice rest = {(const char *)file->index + hash_bytes,
                         file->header.index_bytes - hash_bytes};
    file->homes = calloc(rest.length / FRAME_HEADER + 1, sizeof *file->homes);
    if (!file->homes || !msgpack_zone_init(&file->zone, MSGPACK_ZONE_CHUNK_SIZE))
        return FAIL_NOMEM();
    TRY(read_head(file, &rest, image));
    while (rest.length) {
        struct reader fields;
        struct node *tree = NULL;
        TRY(open_frame(file, &rest, &fields));
        TRY(read_extents(file, &fields));
        TRY(read_tree(&fields, &file->names, file->trees.count ? file->trees.nodes[0] : NULL,
                      &tree));
        TRY(node_list_add(&file->trees, tree));
        uint64_t home = read_uint(&fields);
        fields.failed |= is_leaf(tree) || home >= TENSORD_MAX_DEVICES;
        file->homes[file->trees.count - 1] = device_for(file, (int64_t)home);
        TRY(read_end(&fields, "tree"));
    }
    if (file->extents.bytes != (int64_t)file->header.data_bytes ||
        (image->kind == TENSORD_DICT && file->trees.count != 1))
        return FAIL(TENSORD_E_PROTOCOL, "its parts do not add up");
    return TENSORD_OK;
}

// A replay buffer's trees are its bookkeeping, which stays on the host wherever its cells go.
static void keep_trees_on_host(struct file *file, const struct image *image) {
    for (int64_t at = image->list_count; at < file->extents.count; at++)
        file->extents.items[at]->storage.device = TENSORD_CPU;
    memset(file->homes, 0, (size_t)file->trees.count * sizeof *file->homes);
}

static bool is_wanted(const struct extent *extent, int64_t position, const struct image *image) {
    return position < image->list_count || extent->storage.refs > 1;
}

static tensord_status advise(tensord_status status) {
    if (status == TENSORD_E_DEVICE)
        error_set("%s; device=\"cpu\" loads it on the host", error_message());
    return status;
}

static tensord_status reserve_on(struct file *file, const struct image *image, int device) {
    const struct extents *extents = &file->extents;
    for (int64_t at = 0; at < extents->count;) {
        struct extent *group[RESERVED_AT_ONCE];
        int64_t sizes[RESERVED_AT_ONCE];
        struct storage *blocks[RESERVED_AT_ONCE] = {0};
        int count = 0;
        for (; at < extents->count && count < RESERVED_AT_ONCE; at++) {
            if (extents->items[at]->storage.device != device || extents->items[at]->block ||
                !is_wanted(extents->items[at], at, image))
                continue;
            group[count] = extents->items[at];
            sizes[count++] = extents->items[at]->room;
        }
        tensord_status status =
            count ? file->reading->reserve(file->reading->context, device, count, sizes, blocks)
                  : TENSORD_OK;
        while (count--) group[count]->block = blocks[count];
        TRY(advise(status));
    }
    return TENSORD_OK;
}

// A buffer that filled the budget must fit it again.
static tensord_status reserve_bookkeeping(struct file *file, const struct image *image) {
    for (int64_t at = image->list_count; at < file->extents.count; at++) {
        struct extent *extent = file->extents.items[at];
        if (!(extent->block = storage_on_heap(extent->storage.size))) return FAIL_NOMEM();
    }
    return TENSORD_OK;
}

// What has no bytes reserves nothing, and still needs its GPU to be there.
static tensord_status find_homes(const struct file *file, struct image *image) {
    struct gpu_uuid uuid;
    for (int at = 0; at < file->trees.count; at++)
        if (file->homes[at]) TRY(gpu_uuid_of(file->homes[at], &uuid));
    image->awaits_gpu = file->home && !image->list_count;
    return image->awaits_gpu ? gpu_uuid_of(file->home, &image->gpu) : TENSORD_OK;
}

static tensord_status reserve(struct file *file, const struct image *image) {
    if (image->kind == TENSORD_REPLAY && file->reading->is_in_daemon)
        TRY(reserve_bookkeeping(file, image));
    uint64_t devices = 0;
    for (int64_t at = 0; at < file->extents.count; at++)
        devices |= DEVICE_BIT(file->extents.items[at]->storage.device);
    for (; devices; devices &= devices - 1) TRY(reserve_on(file, image, __builtin_ctzll(devices)));
    return TENSORD_OK;
}

static tensord_status read_chunk(struct chunk chunk, void *context) {
    const struct file *file = context;
    struct chunk scout = chunk;
    struct piece piece = {0};
    bool is_needed = false;
    while (!is_needed && chunk_next_piece(&scout, &piece)) is_needed = piece.extent->block;
    if (!is_needed) return TENSORD_OK;
    bool is_direct = piece.length == chunk.length && !piece.extent->block->device;
    char *bytes = is_direct ? piece.extent->block->data + piece.start : chunk.buffer;
    TRY(read_all(file->fd, bytes, chunk.length, DATA_OFFSET + chunk.offset));
    if (hash_of(bytes, chunk.length) != file->index[chunk.number])
        return FAIL_DAMAGED("it is damaged between bytes %" PRId64 " and %" PRId64,
                            DATA_OFFSET + chunk.offset, DATA_OFFSET + chunk.offset + chunk.length);
    while (!is_direct && chunk_next_piece(&chunk, &piece)) {
        const struct storage *block = piece.extent->block;
        if (block)
            TRY(move_bytes(block->device, true, block->data + piece.start, bytes + piece.place,
                           piece.length));
    }
    return TENSORD_OK;
}

static tensord_status read_data(struct file *file) {
    const struct image_reading *reading = file->reading;
    int64_t chunks = chunk_count(file->extents.bytes);
    for (int64_t first = 0; first < chunks; first += CHUNKS_PER_STRETCH) {
        int64_t end = first + CHUNKS_PER_STRETCH < chunks ? first + CHUNKS_PER_STRETCH : chunks;
        if (reading->pause) reading->pause(reading->context);
        tensord_status status =
            chunks_visit(&file->extents, first, end, reading->runner, read_chunk, file);
        if (reading->resume) TRY(reading->resume(reading->context));
        TRY(status);
    }
    return TENSORD_OK;
}

static tensord_status place_leaf(struct node *leaf, void *home, struct node **placed) {
    if (leaf->storage && leaf->storage->destroy) return FAIL_DAMAGED("its index has data in it");
    TRY(leaf_new(leaf->dtype, leaf->ndim, leaf->shape, leaf_strides(leaf), placed));
    (*placed)->flags = leaf->flags & TENSORD_UNBATCHED;
    (*placed)->device = *(int *)home;
    const struct extent *extent = (struct extent *)leaf->storage;
    if (extent)
        leaf_place(*placed, extent->block,
                   extent->block->data + (leaf->data - extent->storage.data));
    return TENSORD_OK;
}

tensord_status image_read(int fd, const struct image_reading *reading, struct image *image,
                          uint64_t *digest) {
    CLEANUP(file_free) struct file file = {{.find = find_extent}, reading, fd};
    TRY(read_index_of(&file));
    tensord_status status = read_frames(&file, image);
    if (status)
        return status == TENSORD_E_NOMEM
                   ? status
                   : FAIL_DAMAGED("its index is malformed: %s", error_message());
    if (reading->keys && image->kind != TENSORD_DICT)
        return FAIL(TENSORD_E_VALUE, "only a TensorDict has keys to choose from");
    if (reading->keys)
        TRY(tree_keep(&file.trees.nodes[0], reading->keys, reading->key_count, true));
    if (image->kind == TENSORD_REPLAY) keep_trees_on_host(&file, image);
    TRY(reserve(&file, image));
    TRY(advise(find_homes(&file, image)));
    TRY(read_data(&file));
    for (int at = 0; at < image->list_count; at++) {
        image->lists[at].block = storage_ref(file.extents.items[at]->block);
        image->lists[at].room = file.extents.items[at]->room;
    }
    for (int at = 0; at < file.trees.count; at++) {
        struct node *tree = NULL;
        TRY(tree_map(file.trees.nodes[at], place_leaf, &file.homes[at], &tree));
        if (!tree->weight.leaves && file.homes[at])
            tree->weight.devices = DEVICE_BIT(file.homes[at]);
        TRY(node_list_add(&image->trees, tree));
    }
    *digest = file.header.digest;
    return TENSORD_OK;
}
