// Steps on trees that have leaves on a GPU.
//
// The daemon owns that memory but has no context, which would take turns with the trainer for the
// whole GPU. So the same planner runs here, and the copy is launched on the caller's stream.
#pragma once

#include "client/c/value.h"

// The daemon's half, for the leaves on the host.
typedef tensord_status host_deriver(tensord_store *store, const struct moment *sources,
                                    size_t count, const struct step *step, tensord_value **result);

tensord_status derive_on_device(tensord_store *store, const struct moment *sources, size_t count,
                                const struct step *step, host_deriver *derive,
                                tensord_value **result);

// Replaces `*tree` by a copy on a GPU, which is uploaded beside the caller's work and is there
// after gpu_await_uploads. Nothing may write to the tree meanwhile.
tensord_status device_start_upload(tensord_store *store, int device, struct node **tree);

// A value on `device`, along with the extras that take part in a loss.
typedef tensord_status tree_mover(tensord_store *store, int device, struct node **tree);
tensord_status device_move(tensord_value *value, int device, tree_mover *move,
                           tensord_value **result);
