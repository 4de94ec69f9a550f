// The CUDA driver, which is opened on first use. A `device` is TENSORD_CUDA(ordinal) of this
// process. The calls for the daemon need no context. The others use each device's primary one, as
// torch does.
#pragma once

#include "tensor/error.h"

enum { GPU_UUID_BYTES = 16 };

struct gpu_uuid {
    char bytes[GPU_UUID_BYTES];
};

// As nvidia-smi prints it.
struct text text_uuid(const struct gpu_uuid *uuid);

// Whether the driver is open and may be used, which it may not in the child of a fork.
bool gpu_is_usable(void);
tensord_status gpu_uuid_of(int device, struct gpu_uuid *uuid);
tensord_status gpu_find(const struct gpu_uuid *uuid, int *device);

// For the daemon. An allocation's size is a multiple of the granularity, and it lives in `fd`.
tensord_status gpu_describe(int device, int64_t *total_bytes, int64_t *granularity);
tensord_status gpu_allocate(int device, int64_t size, int *fd);

tensord_status gpu_map(int device, int fd, int64_t size, char **base);
tensord_status gpu_pin(int device, char *start, int64_t size);
// No queued work may touch the memory any more.
void gpu_unmap(int device, char *base, int64_t size);
void gpu_unpin(int device, char *start);

// This process's launches on a device run in order, whatever their streams. Each of these makes
// `stream` wait for those so far.
tensord_status gpu_follow(int device, void *stream);
struct gpu_argument;
tensord_status gpu_launch(int device, void *stream, const struct gpu_argument *argument,
                          int64_t tiles);
tensord_status gpu_copy(int device, void *stream, bool uploads, char *to, const char *from,
                        int64_t size);

// Queues a copy on a stream that no launch follows until gpu_await_uploads, so that it overlaps.
tensord_status gpu_upload(int device, char *to, const char *from, int64_t size);
// Makes `stream`, and all that follows from now on, wait for the uploads so far.
tensord_status gpu_await_uploads(int device, void *stream);

tensord_status gpu_finish_uploads(int device);
tensord_status gpu_finish_stream(int device, void *stream);
// Waits for everything that this process has queued on any device. Gives
// TENSORD_E_CONFLICT, having waited for nothing, while a graph is being captured.
tensord_status gpu_finish(void);
