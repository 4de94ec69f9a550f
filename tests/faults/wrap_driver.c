// The calls to the CUDA driver, which the product looks up by name.
#include <dlfcn.h>
#include <errno.h>
#include <string.h>

#include "shm/cuda_calls.h"
#include "tests/faults/inject.h"

enum { OUT_OF_MEMORY = 2 }; // a CUresult

// These need no resources. They fail only once a context is dead, and then for good.
static bool is_spared(const char *name) {
    static const char *const endings[] = {"String", "Current",    "Synchronize", "Release",
                                          "Free",   "Unmap",      "Unregister",  "WaitEvent",
                                          "Record", "CtxGetState"};
    for (size_t at = 0; at < sizeof endings / sizeof *endings; at++)
        if (strstr(name, endings[at])) return true;
    return false;
}

// No call has more arguments, and all are passed as integers are.
typedef uintptr_t word;
#define WORDS(type)                                                                                \
    type a, type b, type c, type d, type e, type f, type g, type h, type i, type j, type k
typedef int driver_call(WORDS(word));

#define WRAP_CALL(name, version)                                                                   \
    static driver_call *real_##name;                                                               \
    static int wrapped_##name(WORDS(word)) {                                                       \
        return FAILS(DRIVER, name, DRIVER_ERROR) ? OUT_OF_MEMORY : real_##name(WORDS());           \
    }
CUDA_CALLS(WRAP_CALL)

static int (*real_find)(const char *name, void **call, int version, uint64_t flags, void *found);

static int find(const char *name, void **call, int version, uint64_t flags, void *found) {
    int result = real_find(name, call, version, flags, found);
    if (result || is_spared(name)) return result;
#define SWAP(known, ...)                                                                           \
    if (strcmp(name, #known) == 0) {                                                               \
        real_##known = (driver_call *)*call;                                                       \
        *call = (void *)wrapped_##known;                                                           \
    }
    CUDA_CALLS(SWAP)
    return result;
}

WRAPPER(void *, dlsym, (void *library, const char *name)) {
    real_find = (typeof(real_find))dlsym(library, name);
    return real_find ? (void *)find : NULL;
}

static _Thread_local bool has_failed_to_open;

WRAPPER(void *, dlopen, (const char *name, int flags)) {
    has_failed_to_open = FAILS(SYSTEM, dlopen, EMFILE);
    return has_failed_to_open ? NULL : dlopen(name, flags);
}

WRAPPER(char *, dlerror, (void)) { return has_failed_to_open ? strerror(EMFILE) : dlerror(); }
