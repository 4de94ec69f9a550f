// Trees, indices and steps on the wire. Readers trust nothing: what they return is safe to plan on.
#pragma once

#include "proto/wire.h"
#include "shm/gpu.h"
#include "tensor/step.h"

// How one end names the blocks under leaves.
struct block_names {
    // 0 if the storage is not the store's. Such a leaf must be contiguous, and travels inline.
    uint64_t (*name)(struct block_names *names, struct storage *storage);
    // Borrowed; NULL if there is no such block.
    struct storage *(*find)(struct block_names *names, uint64_t name);
};

// A GPU goes by its UUID, since processes number them differently.
void write_gpu(struct writer *writer, int device);
void read_gpu(struct reader *reader, struct gpu_uuid *uuid);

void write_tree(struct writer *writer, struct node *tree, struct block_names *names);
// `similar` may be NULL. Where its keys are the same, the new tree shares their table.
tensord_status read_tree(struct reader *reader, struct block_names *names,
                         const struct node *similar, struct node **tree);

// A shifted tree differs from its model only in where its leaves start, as views of one size do. It
// travels as a number for each node. The model's leaves must be in blocks.
bool is_shifted(const struct node *tree, const struct node *model);
void write_shifted(struct writer *writer, const struct node *tree);
bool next_is_shifted(struct reader reader);
tensord_status read_shifted(struct reader *reader, const struct node *model, struct node **tree);

// An int64 or float64 leaf of the caller's, without dimensions, travels as a list of that number.
bool is_plain_number(const struct node *tree);
void write_plain_number(struct writer *writer, const struct node *leaf);
bool next_is_plain_number(struct reader reader);
tensord_status read_plain_number(struct reader *reader, struct node **leaf);

void write_index(struct writer *writer, const struct index *index, struct block_names *names);
void write_step(struct writer *writer, const struct step *step, struct block_names *names);

// What a decoded index or step points into.
struct step_memory {
    struct arena arena;
    struct node_list arrays;
};
void step_memory_free(struct step_memory *memory);

tensord_status read_index(struct reader *reader, struct block_names *names,
                          struct step_memory *memory, struct index *index);
tensord_status read_step(struct reader *reader, struct block_names *names,
                         struct step_memory *memory, struct step *step);
