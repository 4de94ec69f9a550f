// Takes the place of gpu_cuda.c in a build without the CUDA toolkit.
#include "shm/gpu.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

#define ABSENT                                                                                     \
    FAIL(TENSORD_E_DEVICE,                                                                         \
         "this tensord was built without the CUDA toolkit; put nvcc 12 or later on $PATH, and "    \
         "build it again (for pip, with --force-reinstall --no-cache-dir)")

bool gpu_is_usable(void) { return false; }
tensord_status gpu_uuid_of(int device, struct gpu_uuid *uuid) { return ABSENT; }
tensord_status gpu_find(const struct gpu_uuid *uuid, int *device) { return ABSENT; }
tensord_status gpu_describe(int device, int64_t *total_bytes, int64_t *granularity) {
    return ABSENT;
}
tensord_status gpu_allocate(int device, int64_t size, int *fd) { return ABSENT; }
tensord_status gpu_map(int device, int fd, int64_t size, char **base) { return ABSENT; }
tensord_status gpu_pin(int device, char *start, int64_t size) { return ABSENT; }
void gpu_unmap(int device, char *base, int64_t size) {}
void gpu_unpin(int device, char *start) {}
tensord_status gpu_follow(int device, void *stream) { return ABSENT; }
tensord_status gpu_launch(int device, void *stream, const struct gpu_argument *argument,
                          int64_t tiles) {
    return ABSENT;
}
tensord_status gpu_copy(int device, void *stream, bool uploads, char *to, const char *from,
                        int64_t size) {
    return ABSENT;
}
tensord_status gpu_upload(int device, char *to, const char *from, int64_t size) { return ABSENT; }
tensord_status gpu_await_uploads(int device, void *stream) { return ABSENT; }
tensord_status gpu_finish_uploads(int device) { return ABSENT; }
tensord_status gpu_finish_stream(int device, void *stream) { return ABSENT; }
tensord_status gpu_finish(void) { return ABSENT; }
