#include <errno.h>
#include <setjmp.h>
#include <stdio.h>
#include <string.h>

#include "client/c/store.h"
#include "tests/faults/digest.h"
#include "tests/faults/run.h"
#include "tests/faults/world.h"

enum { MAX_OWNED = 256 };

tensord_store *store;
int device;

static struct {
    struct reference *reference;
    int step;
    bool is_repeating;
    enum outcome outcome;
    uint64_t observed;
    tensord_store *watched;
    jmp_buf end;
    int owned_count;
    struct owned {
        void *object;
        void (*release)(void *object);
    } owned[MAX_OWNED];
} run;

static void arm(bool is_armed) { control->is_armed = is_armed && run.reference->is_recorded; }

void *own(void *object, void (*release)(void *object)) {
    CHECK(run.owned_count < MAX_OWNED);
    run.owned[run.owned_count++] = (struct owned){object, release};
    return object;
}

static void free_value(void *value) { tensord_free(value); }

tensord_value *own_value(tensord_value *value) { return own(value, free_value); }

void observe(const void *bytes, size_t length) { digest_bytes(&run.observed, bytes, length); }

void watch(tensord_store *connection) { run.watched = connection; }

// Only the daemon may end a connection: when it has no memory even to read a request or to refuse
// it.
static bool is_disconnected(void) {
    if (!run.watched->failure) return false;
    if (!control->failures || control->fault.side != DAEMON_SIDE)
        problem("the connection has ended: %s", run.watched->failure_message);
    run.outcome = DISCONNECTED;
    return true;
}

void check_succeeded(tensord_status status, const char *call) {
    if (!status) return;
    if (is_disconnected()) longjmp(run.end, 1);
    problem("%s: %s", call, tensord_error());
}

static bool names_cause(const char *message) {
    static const struct {
        int error;
        const char *words;
    } others[] = {{ENOMEM, "out of heap memory"},  {ENOMEM, "no memory to give"},
                  {ENOMEM, "not enough memory"},   {EMFILE, "no file descriptor is free"},
                  {DRIVER_ERROR, "out of memory"}, {DRIVER_ERROR, "the GPU is full"}};
    for (size_t at = 0; at < sizeof others / sizeof *others; at++)
        if (control->errors[others[at].error] && strstr(message, others[at].words)) return true;
    for (int error = 1; error < DRIVER_ERROR; error++)
        if (control->errors[error] && strcasestr(message, strerror(error))) return true;
    return false;
}

void check_cause(const char *call) {
    const char *message = tensord_error();
    if (names_cause(message) || (strstr(message, "log says why") && names_cause(world_log())))
        return;
    problem("%s does not name the cause: %s", call, message);
}

// That the observer gets its answers shows that other clients are still served.
static struct state current_state(void) {
    struct state state = {digest_world(), run.observed};
    for (int at = 0; at < run.owned_count; at++)
        if (run.owned[at].release == free_value &&
            digest_value(&state.values, run.owned[at].object) && !is_disconnected())
            problem("a value cannot be read: %s", tensord_error());
    return state;
}

// Gives the part that differs from what was recorded before a step, or NULL.
static const char *difference(struct state state, int step) {
    const struct state *recorded = &run.reference->states[step];
    if (state.store != recorded->store) return "the store";
    return state.values != recorded->values && !is_disconnected() ? "a value" : NULL;
}

void step_begin(void) {
    CHECK(run.step < MAX_STEPS_OF_RUN);
    if (!run.reference->is_recorded) run.reference->states[run.step] = current_state();
    run.is_repeating = false;
    arm(true);
}

// Three calls have a first part that cannot be taken back if the second fails, and must say so.
static bool admits_change(const char *message) {
    return strstr(message, "it has been replaced, but") ||
           strstr(message, "on the GPU has been written, but") ||
           strstr(message, "key has been added, as zeros, but");
}

bool step_must_repeat(tensord_status status, tensord_status expected, enum promise promise,
                      const char *call) {
    arm(false);
    if (status == expected) {
        run.step++;
        return false;
    }
    if (!status) problem("%s has succeeded", call);
    if (run.is_repeating && !is_disconnected())
        problem("%s fails again: %s", call, tensord_error());
    control->outage_end = 0;
    check_cause(call);
    AUTO_FREE char *message = strdup(tensord_error());
    bool is_excused = promise == KEEPS_RESULT || admits_change(message);
    const char *changed = is_excused ? NULL : difference(current_state(), run.step);
    if (changed) problem("%s has changed %s, and failed: %s", call, changed, message);
    if (is_disconnected()) {
        free(message);
        longjmp(run.end, 1);
    }
    run.outcome = RETRIED;
    run.is_repeating = true;
    return true;
}

static void check_end(void) {
    struct state state = current_state();
    if (!run.reference->is_recorded) run.reference->states[run.step] = state;
    const char *changed = difference(state, run.step);
    if (changed) problem("every step has succeeded, but %s is wrong", changed);
}

// Letting go cannot fail, so faults go on during it.
static void let_go(void) {
    run.watched = store;
    arm(true);
    for (struct owned *owned; run.owned_count && (owned = &run.owned[--run.owned_count]);)
        if (owned->object) owned->release(owned->object);
    arm(false);
    world_await_releases(store);
    is_disconnected();
    arm(true);
    tensord_close(store);
    world_await_hang_up();
    arm(false);
}

enum outcome run_scenario(const struct scenario *scenario, struct reference *reference) {
    run.reference = reference;
    run.step = 0;
    run.observed = 0;
    run.outcome = ABSORBED;
    device = scenario->traits & USES_GPU ? TENSORD_CUDA(0) : TENSORD_CPU;
    run.watched = store = world_begin_run();
    if (!setjmp(run.end)) {
        scenario->play();
        check_end();
    }
    let_go();
    world_end_run();
    reference->is_recorded = true;
    return run.outcome;
}
