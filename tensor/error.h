// The one error convention: a function returns a status, and leaves a message for its thread.
#pragma once

#include <stdlib.h>

#include "tensor/tensord_types.h"

// Not a failure: the step needs more than its plan allows, so run it where it is allowed.
#define STATUS_DEFER ((tensord_status)31)

// Nor is this: a task has taken the request over, and will answer it.
#define STATUS_HANDED ((tensord_status)30)

#define FAIL(status, ...) (error_set(__VA_ARGS__), (tensord_status)(status))
#define FAIL_NOMEM() FAIL(TENSORD_E_NOMEM, "out of heap memory")
// Appends errno's text.
#define FAIL_ERRNO(status, ...) (error_set_errno(__VA_ARGS__), (tensord_status)(status))

#define TRY(call) TRY_UNDER(NULL, call)
// Like TRY, and names `key` in the message, so that a failure deep in a tree shows its whole path.
#define TRY_UNDER(key, call)                                                                       \
    do {                                                                                           \
        tensord_status failure_ = (call);                                                          \
        if (__builtin_expect(failure_ != TENSORD_OK, 0)) {                                         \
            error_under(key);                                                                      \
            return failure_;                                                                       \
        }                                                                                          \
    } while (0)

#define CLEANUP(function) __attribute__((cleanup(function)))
#define AUTO_FREE CLEANUP(free_pointer)
static inline void free_pointer(void *address) { free(*(void **)address); }

enum { ERROR_CAPACITY = 1024 };

__attribute__((cold, format(printf, 1, 2))) void error_set(const char *format, ...);
__attribute__((cold, format(printf, 1, 2))) void error_set_errno(const char *format, ...);
__attribute__((cold)) void error_under(const char *key);
const char *error_message(void);

// Pieces of a message. Each lives until the end of the expression that made it.
struct text {
    char chars[200];
};
struct text text_quote(const char *string);
struct text text_shape(int ndim, const int64_t *sizes);
struct text text_bytes(int64_t bytes);
#define QUOTED(string) (text_quote(string).chars)
#define SHAPE(ndim, sizes) (text_shape(ndim, sizes).chars)
#define BYTES(bytes) (text_bytes(bytes).chars)
