// What a snapshot holds, and how it is written and read. docs/snapshots.md has the format.
#pragma once

#include "proto/codec.h"
#include "shm/parallel.h"
#include "tensor/packing.h"

// Cells of a replay buffer, which are saved one after the other and come back as one block.
struct cell_list {
    struct cell_memory memory;
    const int64_t *addresses;
    int64_t count, width;
    int64_t room;          // the bytes of that block
    struct storage *block; // once it has been read
};

// Any named object at one moment. A zeroed one is empty.
struct image {
    tensord_kind kind;
    const char *name, *tag;
    struct buffer state; // a frame that only its kind understands, or nothing
    struct node_list trees;
    int list_count;
    struct cell_list *lists;
    bool awaits_gpu; // a buffer that has no cells yet will have them on `gpu`
    struct gpu_uuid gpu;
    struct arena arena; // for the name, the tag and the lists
};

#define AUTO_IMAGE CLEANUP(image_free)
void image_free(struct image *image);
tensord_status image_set_text(struct image *image, struct slice text, const char **field);
tensord_status image_set_state(struct image *image, struct slice frame);
// Zeroed ones.
tensord_status image_add_lists(struct image *image, int64_t count);
bool image_is_on_gpu(const struct image *image);
// In a message: nil, or the GPU that it awaits.
void write_awaited_gpu(struct writer *writer, const struct image *image);
void read_awaited_gpu(struct reader *reader, struct image *image);

// Whether a leaf's elements leave no gap, so that it is saved as it lies. On a GPU it must be.
bool leaf_is_dense(const struct node *leaf);

// Writes from the start of a regular file. With an `fd` of -1 it only works out the digest, which
// is the same for two images only if their files would be.
tensord_status image_write(const struct image *image, int fd, struct runner *runner,
                           uint64_t *digest);

struct image_reading {
    // Fills `blocks` with ones of these sizes. After a failure, those that are set are released.
    tensord_status (*reserve)(void *context, int device, int count, const int64_t *sizes,
                              struct storage **blocks);
    // Brackets each stretch of reading; may be NULL. A failure of the second ends it.
    void (*pause)(void *context);
    tensord_status (*resume)(void *context);
    void *context;
    struct runner *runner;
    bool moves; // everything to `device`, or else each leaf to where it was
    int device;
    const tensord_key *keys; // of a TensorDict, or NULL for all
    size_t key_count;
    bool is_in_daemon; // so that a buffer's bookkeeping need not pass through the store
};

// Fails with TENSORD_E_DAMAGED unless all that it has read is what was written.
tensord_status image_read(int fd, const struct image_reading *reading, struct image *image,
                          uint64_t *digest);
