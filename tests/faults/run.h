// One run of a scenario, with at most one fault.
//
// A scenario is a list of steps. Its first run has no fault, and records what the store and the
// scenario's values hold before each step and at the end. In later runs, a step that fails must
// name the cause, must have left all that as it was, and must succeed when it is made again. The
// end must be the same too, and once all is let go, both sides must have what they had at the
// start.
#pragma once

#include <tensord.h>

#include "tensor/error.h"
#include "tests/faults/inject.h"

enum trait {
    USES_GPU = 1,
    // Calls on sockets fail too. They are alike in most scenarios, and slow to recover from.
    FAILS_SOCKETS = 2,
    // Each run has a new process, for what a process does only once.
    STARTS_AFRESH = 4,
};

struct scenario {
    const char *name;
    void (*play)(void);
    unsigned traits;
};
#define SCENARIO(function, ...) {#function, function, ##__VA_ARGS__}
#define ON_GPU(function) {#function "_on_gpu", function, USES_GPU}
// Each list ends with an empty one.
extern const struct scenario value_scenarios[], sharing_scenarios[], stream_scenarios[],
    replay_scenarios[], daemon_scenarios[];

struct state {
    uint64_t store, values;
};

enum { MAX_STEPS_OF_RUN = 128 };
struct reference {
    bool is_recorded;
    struct state states[MAX_STEPS_OF_RUN + 1];
};

enum outcome { ABSORBED, RETRIED, DISCONNECTED, OUTCOME_COUNT };
// With `control->fault`, unless the reference is yet to be recorded.
enum outcome run_scenario(const struct scenario *scenario, struct reference *reference);

// The run's own connection, and the device on which its data is to be.
extern tensord_store *store;
extern int device;

// Says that the steps from here on use another connection, on which the daemon may hang up.
void watch(tensord_store *connection);

// Reports a finding and ends the process.
__attribute__((noreturn, format(printf, 1, 2))) void problem(const char *format, ...);
#define CHECK(condition)                                                                           \
    ((condition) ? (void)0 : problem("%s:%d: %s", __FILE__, __LINE__, #condition))
// A call outside the steps, which no fault reaches.
#define MUST(call) check_succeeded(call, #call)
void check_succeeded(tensord_status status, const char *call);
// The last error names a cause that has been injected.
void check_cause(const char *call);

enum promise {
    CHANGES_NOTHING,
    KEEPS_RESULT, // a failure may have taken something, which the next call then gives
};
#define STEP_WITH(promise, expected, call)                                                         \
    for (step_begin(); step_must_repeat(call, expected, promise, #call);) {}
#define STEP(call) STEP_WITH(CHANGES_NOTHING, TENSORD_OK, call)
void step_begin(void);
bool step_must_repeat(tensord_status status, tensord_status expected, enum promise promise,
                      const char *call);

// Has `release` called at the end of the run, in reverse order.
void *own(void *object, void (*release)(void *object));
// Also makes its contents part of the state. It may be NULL.
tensord_value *own_value(tensord_value *value);
// Makes a result part of the state.
void observe(const void *bytes, size_t length);
#define OBSERVE(variable) observe(&(variable), sizeof(variable))

// A step whose last argument is for its result, which a failure must not set.
#define RESULT(type, promise, function, ...)                                                       \
    ({                                                                                             \
        type *result = NULL;                                                                       \
        STEP_WITH(promise, TENSORD_OK, (CHECK(!result), function(__VA_ARGS__, &result)));          \
        result;                                                                                    \
    })
#define MAKE(function, ...) own_value(RESULT(tensord_value, CHANGES_NOTHING, function, __VA_ARGS__))
#define OPEN(type, close, function, ...)                                                           \
    ((type *)own(RESULT(type, CHANGES_NOTHING, function, __VA_ARGS__), (void (*)(void *))close))
// The same outside the steps.
#define GIVEN(function, ...)                                                                       \
    ({                                                                                             \
        tensord_value *given = NULL;                                                               \
        MUST(function(__VA_ARGS__, &given));                                                       \
        own_value(given);                                                                          \
    })
