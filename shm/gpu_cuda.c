#include <cudaTypedefs.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>

#include "shm/cuda_calls.h"
#include "shm/gpu.h"
#include "shm/gpu_kernel.h"

// The Makefile compiles gpu_kernel.cu to this file.
__asm__(
    ".pushsection .rodata\n.balign 64\n.globl kernel_image\n.hidden kernel_image\nkernel_image:\n"
    ".incbin \"" GPU_KERNEL_IMAGE "\"\n.popsection");
extern const char kernel_image[] __attribute__((visibility("hidden")));

// Pasted, because cuda.h redefines many of these names.
#define DECLARE(name, version) PFN_##name##_v##version name##_;
static struct {
    CUDA_CALLS(DECLARE)
} driver;

#define TRY_CUDA(name, ...) TRY(checked(driver.name##_(__VA_ARGS__), #name))

enum { EXIT_PATIENCE_SECONDS = 5 };

static struct gpu {
    CUdevice device;
    struct gpu_uuid uuid;
    pthread_mutex_t lock; // makes each launch follow the one before
    _Atomic(CUcontext) context;
    CUmodule module;
    CUfunction kernel;
    CUevent launched, uploaded;
    CUstream uploads;
    _Atomic(CUstream) last_stream;
} gpus[TENSORD_MAX_DEVICES];

static struct {
    pthread_mutex_t opening;
    atomic_bool is_open, is_forked;
    int count;
    // Keeps a background thread out of the driver while that is torn down.
    pthread_rwlock_t exit_lock;
    atomic_bool is_exiting;
} state = {PTHREAD_MUTEX_INITIALIZER, .exit_lock = PTHREAD_RWLOCK_INITIALIZER};

static const char *advice(CUresult result) {
    switch (result) {
    case CUDA_ERROR_NO_DEVICE: return "; check CUDA_VISIBLE_DEVICES";
    case CUDA_ERROR_NOT_INITIALIZED: return "; was this process forked after CUDA had started?";
    case CUDA_ERROR_NO_BINARY_FOR_GPU:
    case CUDA_ERROR_INVALID_IMAGE:
    case CUDA_ERROR_UNSUPPORTED_PTX_VERSION:
        return "; the toolkit that built tensord is too new for this driver or GPU";
    default: return "";
    }
}

static tensord_status checked(CUresult result, const char *call) {
    if (result == CUDA_SUCCESS) return TENSORD_OK;
    const char *reason = NULL;
    driver.cuGetErrorString_(result, &reason);
    return FAIL(result == CUDA_ERROR_OUT_OF_MEMORY ? TENSORD_E_FULL : TENSORD_E_DEVICE,
                "CUDA error %d in %s: %s%s", (int)result, call, reason ? reason : "unknown",
                advice(result));
}

static tensord_status resolve(PFN_cuGetProcAddress_v12000 find, const char *name, int version,
                              void *slot) {
    void *function = NULL;
    CUdriverProcAddressQueryResult ignored;
    if (find(name, &function, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, &ignored) || !function)
        return FAIL(TENSORD_E_DEVICE, "the CUDA driver lacks %s", name);
    memcpy(slot, &function, sizeof function);
    return TENSORD_OK;
}

static tensord_status load_driver(void) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library)
        return FAIL(TENSORD_E_DEVICE,
                    "there is no CUDA driver (%s); install NVIDIA's, give a container its GPUs, or "
                    "leave out device= and pin_memory= to stay on the host",
                    dlerror());
    PFN_cuGetProcAddress_v12000 find =
        (PFN_cuGetProcAddress_v12000)dlsym(library, "cuGetProcAddress_v2");
    if (!find) return FAIL(TENSORD_E_DEVICE, "the CUDA driver is older than CUDA 12");
    tensord_status status = TENSORD_OK;
#define RESOLVE(name, version)                                                                     \
    status = status ? status : resolve(find, #name, version, &driver.name##_);
    CUDA_CALLS(RESOLVE)
    TRY(status);
    TRY_CUDA(cuInit, 0);
    TRY_CUDA(cuDeviceGetCount, &state.count);
    if (state.count >= TENSORD_MAX_DEVICES) state.count = TENSORD_MAX_DEVICES - 1;
    for (int ordinal = 0; ordinal < state.count; ordinal++) {
        struct gpu *gpu = &gpus[TENSORD_CUDA(ordinal)];
        CUuuid uuid;
        TRY_CUDA(cuDeviceGet, &gpu->device, ordinal);
        TRY_CUDA(cuDeviceGetUuid, &uuid, gpu->device);
        memcpy(gpu->uuid.bytes, uuid.bytes, GPU_UUID_BYTES);
        pthread_mutex_init(&gpu->lock, NULL);
    }
    return TENSORD_OK;
}

static void note_fork(void) {
    state.is_forked = state.is_open;
    pthread_mutex_init(&state.opening, NULL);
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, note_fork);
}

static void note_exit(void) {
    if (state.is_forked) return;
    state.is_exiting = true;
    // Not for ever, since the thread may be waiting for a kernel that is stuck.
    struct timespec end = {.tv_sec = time(NULL) + EXIT_PATIENCE_SECONDS};
    if (!pthread_rwlock_timedwrlock(&state.exit_lock, &end))
        pthread_rwlock_unlock(&state.exit_lock);
}

// A failure is not remembered, since it may be for want of memory or of a descriptor.
static tensord_status try_to_open(void) {
    TRY(load_driver());
    // After the driver's own handlers are set, so that it runs before them.
    if (atexit(note_exit)) return FAIL_NOMEM();
    state.is_open = true;
    return TENSORD_OK;
}

static tensord_status open_driver(void) {
    if (state.is_forked)
        return FAIL(TENSORD_E_DEVICE,
                    "CUDA cannot be used in a process that was forked after it had "
                    "started; use the spawn or forkserver start method");
    if (state.is_open) return TENSORD_OK;
    pthread_mutex_lock(&state.opening);
    tensord_status status = state.is_open ? TENSORD_OK : try_to_open();
    pthread_mutex_unlock(&state.opening);
    return status;
}

bool gpu_is_usable(void) { return state.is_open && !state.is_forked; }

static tensord_status check_device(int device) {
    TRY(open_driver());
    if (device >= TENSORD_CUDA(0) && device < TENSORD_CUDA(state.count)) return TENSORD_OK;
    return FAIL(TENSORD_E_DEVICE, "there is no cuda:%d: this process sees %d GPUs", device - 1,
                state.count);
}

tensord_status gpu_uuid_of(int device, struct gpu_uuid *uuid) {
    TRY(check_device(device));
    *uuid = gpus[device].uuid;
    return TENSORD_OK;
}

tensord_status gpu_find(const struct gpu_uuid *uuid, int *device) {
    TRY(open_driver());
    for (*device = TENSORD_CUDA(0); *device < TENSORD_CUDA(state.count); ++*device)
        if (memcmp(&gpus[*device].uuid, uuid, sizeof *uuid) == 0) return TENSORD_OK;
    return FAIL(TENSORD_E_DEVICE, "%s is not visible to this process; check CUDA_VISIBLE_DEVICES",
                text_uuid(uuid).chars);
}

static CUmemAllocationProp properties_for(int device) {
    return (CUmemAllocationProp){
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
        .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device - 1}};
}

tensord_status gpu_describe(int device, int64_t *total_bytes, int64_t *granularity) {
    TRY(check_device(device));
    int manages = 0;
    int exports = 0;
    TRY_CUDA(cuDeviceGetAttribute, &manages,
             CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, gpus[device].device);
    TRY_CUDA(cuDeviceGetAttribute, &exports,
             CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, gpus[device].device);
    if (!manages || !exports)
        return FAIL(TENSORD_E_DEVICE, "%s cannot share memory through file descriptors",
                    text_uuid(&gpus[device].uuid).chars);
    size_t total = 0;
    size_t unit = 0;
    CUmemAllocationProp properties = properties_for(device);
    TRY_CUDA(cuDeviceTotalMem, &total, gpus[device].device);
    TRY_CUDA(cuMemGetAllocationGranularity, &unit, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    *total_bytes = (int64_t)total;
    *granularity = (int64_t)unit;
    return TENSORD_OK;
}

tensord_status gpu_allocate(int device, int64_t size, int *fd) {
    CUmemAllocationProp properties = properties_for(device);
    CUmemGenericAllocationHandle handle = 0;
    CUresult result = driver.cuMemCreate_(&handle, (size_t)size, &properties, 0);
    if (result == CUDA_ERROR_OUT_OF_MEMORY)
        return FAIL(TENSORD_E_FULL, "the GPU is full: its driver has no %s to give", BYTES(size));
    TRY(checked(result, "cuMemCreate"));
    result = driver.cuMemExportToShareableHandle_(fd, handle, properties.requestedHandleTypes, 0);
    driver.cuMemRelease_(handle);
    TRY(checked(result, "cuMemExportToShareableHandle"));
    fcntl(*fd, F_SETFD, FD_CLOEXEC);
    return TENSORD_OK;
}

// Makes a device's context current until the end of the scope, and then restores the caller's.
#define WITH_CONTEXT(device)                                                                       \
    CLEANUP(leave_context) struct gpu *gpu = NULL;                                                 \
    TRY(enter_context(device, &gpu))

static void leave_context(struct gpu **gpu) {
    CUcontext ours = NULL;
    if (*gpu) driver.cuCtxPopCurrent_(&ours);
}

static tensord_status enter_context(int device, struct gpu **entered) {
    TRY(check_device(device));
    struct gpu *gpu = &gpus[device];
    CUcontext context = gpu->context;
    // Kept until exit, so it does no harm if two threads both retain it.
    if (!context) TRY_CUDA(cuDevicePrimaryCtxRetain, &context, gpu->device);
    gpu->context = context;
    TRY_CUDA(cuCtxPushCurrent, context);
    *entered = gpu;
    return TENSORD_OK;
}

static CUdeviceptr address_of(const char *pointer) { return (CUdeviceptr)(uintptr_t)pointer; }

static tensord_status map_at(CUdeviceptr address, size_t size, CUmemGenericAllocationHandle handle,
                             int device) {
    CUmemAccessDesc access = {properties_for(device).location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    TRY_CUDA(cuMemMap, address, size, 0, handle, 0);
    tensord_status status =
        checked(driver.cuMemSetAccess_(address, size, &access, 1), "cuMemSetAccess");
    if (status) driver.cuMemUnmap_(address, size);
    // Torch takes any tensor to be within reach of its GPU's peers. If one refuses, so be it.
    for (int peer = TENSORD_CUDA(0); peer < TENSORD_CUDA(state.count) && !status; peer++) {
        int reaches = 0;
        access.location = properties_for(peer).location;
        if (peer != device &&
            !driver.cuDeviceCanAccessPeer_(&reaches, gpus[peer].device, gpus[device].device) &&
            reaches)
            driver.cuMemSetAccess_(address, size, &access, 1);
    }
    return status;
}

// NOLINTBEGIN(performance-no-int-to-ptr): the driver passes descriptors and addresses this way
tensord_status gpu_map(int device, int fd, int64_t size, char **base) {
    WITH_CONTEXT(device);
    CUmemGenericAllocationHandle handle = 0;
    CUdeviceptr address = 0;
    TRY_CUDA(cuMemImportFromShareableHandle, &handle, (void *)(intptr_t)fd,
             CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    tensord_status status = checked(driver.cuMemAddressReserve_(&address, (size_t)size, 0, 0, 0),
                                    "cuMemAddressReserve");
    if (!status && (status = map_at(address, (size_t)size, handle, device)))
        driver.cuMemAddressFree_(address, (size_t)size);
    driver.cuMemRelease_(handle); // the mapping keeps the memory
    if (!status) *base = (char *)(uintptr_t)address;
    return status;
}
// NOLINTEND(performance-no-int-to-ptr)

tensord_status gpu_pin(int device, char *start, int64_t size) {
    WITH_CONTEXT(device);
    TRY_CUDA(cuMemHostRegister, start, (size_t)size, CU_MEMHOSTREGISTER_PORTABLE);
    madvise(start, (size_t)size, MADV_DOFORK); // in case the driver has hidden it from children
    return TENSORD_OK;
}

enum chore { UNMAP, UNPIN, FINISH };

static tensord_status do_chore(enum chore chore, int device, char *start, size_t size) {
    unsigned flags = 0;
    int is_active =
        gpus[device].context != NULL; // if not, the program may be using it all the same
    if (!is_active) TRY_CUDA(cuDevicePrimaryCtxGetState, gpus[device].device, &flags, &is_active);
    if (!is_active) return TENSORD_OK;
    WITH_CONTEXT(device);
    if (chore == UNPIN) TRY_CUDA(cuMemHostUnregister, start);
    if (chore == UNMAP) TRY_CUDA(cuMemUnmap, address_of(start), size);
    if (chore == UNMAP) TRY_CUDA(cuMemAddressFree, address_of(start), size);
    CUresult result = chore == FINISH ? driver.cuCtxSynchronize_() : CUDA_SUCCESS;
    if (result == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
        return FAIL(TENSORD_E_CONFLICT,
                    "GPU work cannot be waited for while a graph is being captured");
    return checked(result, "cuCtxSynchronize");
}

// These three also run in the background, perhaps while the process exits.
static tensord_status unless_exiting(enum chore chore, int device, char *start, size_t size) {
    TRY(open_driver());
    pthread_rwlock_rdlock(&state.exit_lock);
    tensord_status status = state.is_exiting ? FAIL(TENSORD_E_CONFLICT, "the process is exiting")
                                             : do_chore(chore, device, start, size);
    pthread_rwlock_unlock(&state.exit_lock);
    return status;
}

void gpu_unmap(int device, char *base, int64_t size) {
    unless_exiting(UNMAP, device, base, (size_t)size);
}
void gpu_unpin(int device, char *start) { unless_exiting(UNPIN, device, start, 0); }

tensord_status gpu_finish(void) {
    TRY(open_driver());
    for (int device = TENSORD_CUDA(0); device < TENSORD_CUDA(state.count); device++)
        TRY(unless_exiting(FINISH, device, NULL, 0));
    return TENSORD_OK;
}

// Only the default stream is sure to be the same stream when its handle is the same.
static bool is_behind(const struct gpu *gpu, CUstream stream) {
    CUstream last = gpu->last_stream;
    return last && (last != CU_STREAM_LEGACY || (stream && stream != last));
}

static tensord_status follow(struct gpu *gpu, CUstream stream) {
    if (is_behind(gpu, stream)) TRY_CUDA(cuStreamWaitEvent, stream, gpu->launched, 0);
    return TENSORD_OK;
}

tensord_status gpu_follow(int device, void *stream) {
    TRY(check_device(device));
    if (!is_behind(&gpus[device], stream)) return TENSORD_OK;
    WITH_CONTEXT(device);
    return follow(gpu, stream);
}

// With the lock held: what has been queued on `stream` is from now on what others follow.
static tensord_status lead(struct gpu *gpu, CUstream stream) {
    TRY_CUDA(cuEventRecord, gpu->launched, stream);
    gpu->last_stream = stream ? stream : CU_STREAM_LEGACY;
    return TENSORD_OK;
}

static tensord_status launch(struct gpu *gpu, CUstream stream, const struct gpu_argument *argument,
                             int64_t tiles) {
    if (!gpu->module) TRY_CUDA(cuModuleLoadData, &gpu->module, kernel_image);
    if (!gpu->kernel) TRY_CUDA(cuModuleGetFunction, &gpu->kernel, gpu->module, GPU_KERNEL_NAME);
    if (!gpu->launched) TRY_CUDA(cuEventCreate, &gpu->launched, CU_EVENT_DISABLE_TIMING);
    TRY(follow(gpu, stream));
    void *arguments[] = {(void *)argument};
    TRY_CUDA(cuLaunchKernel, gpu->kernel, (unsigned)tiles, 1, 1, GPU_THREADS, 1, 1, 0, stream,
             arguments, NULL);
    return lead(gpu, stream);
}

tensord_status gpu_launch(int device, void *stream, const struct gpu_argument *argument,
                          int64_t tiles) {
    if (tiles > INT32_MAX) return FAIL(TENSORD_E_LIMIT, "a copy is too large for one launch");
    WITH_CONTEXT(device);
    pthread_mutex_lock(&gpu->lock);
    tensord_status status = launch(gpu, stream, argument, tiles);
    pthread_mutex_unlock(&gpu->lock);
    return status;
}

tensord_status gpu_copy(int device, void *stream, bool uploads, char *to, const char *from,
                        int64_t size) {
    WITH_CONTEXT(device);
    TRY(follow(gpu, stream));
    if (uploads) TRY_CUDA(cuMemcpyHtoDAsync, address_of(to), from, (size_t)size, stream);
    else TRY_CUDA(cuMemcpyDtoHAsync, to, address_of(from), (size_t)size, stream);
    return TENSORD_OK;
}

static tensord_status open_uploads(struct gpu *gpu) {
    if (!gpu->launched) TRY_CUDA(cuEventCreate, &gpu->launched, CU_EVENT_DISABLE_TIMING);
    if (!gpu->uploaded) TRY_CUDA(cuEventCreate, &gpu->uploaded, CU_EVENT_DISABLE_TIMING);
    if (!gpu->uploads) TRY_CUDA(cuStreamCreate, &gpu->uploads, CU_STREAM_NON_BLOCKING);
    return TENSORD_OK;
}

tensord_status gpu_upload(int device, char *to, const char *from, int64_t size) {
    WITH_CONTEXT(device);
    pthread_mutex_lock(&gpu->lock);
    tensord_status status = open_uploads(gpu);
    pthread_mutex_unlock(&gpu->lock);
    TRY(status);
    TRY_CUDA(cuMemcpyHtoDAsync, address_of(to), from, (size_t)size, gpu->uploads);
    return TENSORD_OK;
}

static tensord_status await_uploads(struct gpu *gpu, CUstream stream) {
    if (!gpu->uploads) return TENSORD_OK;
    TRY_CUDA(cuEventRecord, gpu->uploaded, gpu->uploads);
    TRY(follow(gpu, stream));
    TRY_CUDA(cuStreamWaitEvent, stream, gpu->uploaded, 0);
    return lead(gpu, stream);
}

tensord_status gpu_await_uploads(int device, void *stream) {
    WITH_CONTEXT(device);
    pthread_mutex_lock(&gpu->lock);
    tensord_status status = await_uploads(gpu, stream);
    pthread_mutex_unlock(&gpu->lock);
    return status;
}

tensord_status gpu_finish_stream(int device, void *stream) {
    WITH_CONTEXT(device);
    TRY_CUDA(cuStreamSynchronize, stream);
    return TENSORD_OK;
}

tensord_status gpu_finish_uploads(int device) {
    pthread_mutex_lock(&gpus[device].lock);
    CUstream uploads = gpus[device].uploads;
    pthread_mutex_unlock(&gpus[device].lock);
    return uploads ? gpu_finish_stream(device, uploads) : TENSORD_OK;
}
