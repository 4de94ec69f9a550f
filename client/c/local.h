// Runs a plan in this process: to bring data in, for small and private copies, and for all GPU
// work.
#pragma once

#include "client/c/value.h"
#include "shm/kernel.h"

// A plan for `store`, whose planner may look at device memory.
struct plan local_plan(tensord_store *store);

// Blocks of the store's with stale contents. After a failure, those that are set must be released.
tensord_status local_reserve(tensord_store *store, int device, int count, const int64_t *sizes,
                             struct storage **blocks);
// Gives the outputs memory: in the store, or for those on the host, if asked, on the heap.
tensord_status local_place(tensord_store *store, struct plan *plan, bool host_on_heap);
// Host work and transfers have ended when this returns. Kernels have only if it `waits`.
tensord_status local_run(tensord_store *store, struct plan *plan, bool waits);
// Like local_run, except that uploads only start, on the stream of gpu_upload.
tensord_status local_start_uploads(tensord_store *store, struct plan *plan);

// Copies an array of the caller's, wherever it is, to contiguous `values` of another dtype.
tensord_status local_read(tensord_store *store, const tensord_array *array, tensord_dtype dtype,
                          void *values);
