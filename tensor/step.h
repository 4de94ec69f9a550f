// The operations that derive trees from trees. The daemon and libtensord both run this table.
#pragma once

#include "tensor/index.h"

// X(NAME, name, arity, arguments). Arguments, in their order on the wire:
// n `number`, d `dim`, l `list`, x `index`.
#define STEPS(X)                                                                                   \
    X(INDEX, index, EACH, "x")                                                                     \
    X(GATHER, gather, EACH, "dx")                                                                  \
    X(CLONE, clone, EACH, "")                                                                      \
    X(COPY, copy, EACH, "")                                                                        \
    X(CONTIGUOUS, contiguous, EACH, "")                                                            \
    X(DENSIFY, densify, EACH, "")                                                                  \
    X(RESHAPE, reshape, EACH, "l")                                                                 \
    X(VIEW, view, EACH, "l")                                                                       \
    X(FLATTEN, flatten, EACH, "dn")                                                                \
    X(UNFLATTEN, unflatten, EACH, "dl")                                                            \
    X(SQUEEZE, squeeze, EACH, "l")                                                                 \
    X(UNSQUEEZE, unsqueeze, EACH, "d")                                                             \
    X(PERMUTE, permute, EACH, "l")                                                                 \
    X(TRANSPOSE, transpose, EACH, "dn")                                                            \
    X(EXPAND, expand, EACH, "l")                                                                   \
    X(SPLIT, split, SPLITS, "nd")                                                                  \
    X(SPLIT_WITH_SIZES, split_with_sizes, SPLITS, "ld")                                            \
    X(CHUNK, chunk, SPLITS, "nd")                                                                  \
    X(TENSOR_SPLIT, tensor_split, SPLITS, "nd")                                                    \
    X(TENSOR_SPLIT_AT, tensor_split_at, SPLITS, "ld")                                              \
    X(UNBIND, unbind, SPLITS, "d")                                                                 \
    X(STACK, stack, JOINS, "d")                                                                    \
    X(CAT, cat, JOINS, "d")                                                                        \
    X(LAZY_STACK, lazy_stack, JOINS, "d")                                                          \
    X(MAYBE_DENSE_STACK, maybe_dense_stack, JOINS, "d")

#define STEP_ENUM(NAME, ...) STEP_##NAME,
enum step_kind { STEPS(STEP_ENUM) STEP_COUNT };

struct step {
    enum step_kind kind;
    int64_t number, dim;
    size_t length;
    const int64_t *list;
    struct index index;
};

extern const struct step_info {
    const char *name, *arguments;
} step_infos[STEP_COUNT];

// Adds the results to `results`. A join takes all sources at once; other steps take each in turn.
tensord_status step_apply(const struct step *step, const struct node_list *sources,
                          struct plan *plan, struct node_list *results);

#define STEP_EACH(name)                                                                            \
    tensord_status step_##name(struct node *source, const struct step *step, struct plan *plan,    \
                               struct node **result)
#define STEP_SPLITS(name)                                                                          \
    tensord_status step_##name(struct node *source, const struct step *step, struct plan *plan,    \
                               struct node_list *parts)
#define STEP_JOINS(name)                                                                           \
    tensord_status step_##name(const struct node_list *sources, const struct step *step,           \
                               struct plan *plan, struct node **result)
#define STEP_DECLARE(NAME, name, arity, arguments) STEP_##arity(name);
STEPS(STEP_DECLARE)
