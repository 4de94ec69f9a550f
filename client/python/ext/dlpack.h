// The DLPack 1.3 ABI, as far as tensord uses it. Debian's dlpack.h predates the versioned structs.
#pragma once

#include <stdint.h>

enum {
    DLPACK_MAJOR = 1,
    DLPACK_MINOR = 3,
    DLPACK_CPU = 1,
    DLPACK_CUDA = 2,
    DLPACK_PINNED = 3,
    DLPACK_MANAGED = 13,
    DLPACK_READ_ONLY = 1,
    DLPACK_COPIED = 2
};

struct dl_tensor {
    void *data;
    int32_t device_type, device_id;
    int32_t ndim;
    uint8_t code, bits;
    uint16_t lanes;
    const int64_t *shape, *strides;
    uint64_t byte_offset;
};

struct dl_legacy {
    struct dl_tensor tensor;
    void *context;
    void (*deleter)(struct dl_legacy *self);
};

struct dl_versioned {
    uint32_t major, minor;
    void *context;
    void (*deleter)(struct dl_versioned *self);
    uint64_t flags;
    struct dl_tensor tensor;
};

// What a type's __dlpack_c_exchange_api__ capsule points at. Failures set a Python exception.
struct dl_exchange {
    uint32_t major, minor;
    void *older, *allocate, *export_owned;
    int (*import_owned)(struct dl_versioned *tensor, void **object);
    int (*borrow)(void *object, struct dl_tensor *tensor); // may be NULL
    int (*current_stream)(int32_t device_type, int32_t device_id, void **stream);
};
