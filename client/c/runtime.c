// What the calling program has said about waiting and about streams.
#include "client/c/store.h"
#include "shm/host.h"

// A copy that costs less is over before the runtime could use the time.
enum { QUICK_COST = 1 << 20 };

static tensord_hooks hooks;
static char not_paused; // its address is no hook's result
static _Thread_local double timeout = -1;
static _Thread_local void *own_stream;

const char *tensord_error(void) { return error_message(); }

double tensord_set_timeout(double seconds) {
    double before = timeout;
    timeout = seconds;
    return before;
}

void tensord_set_hooks(const tensord_hooks *given) { hooks = *given; }

void *runtime_pause(void) { return hooks.pause ? hooks.pause() : NULL; }

void *runtime_pause_for(int64_t cost) { return cost < QUICK_COST ? &not_paused : runtime_pause(); }

void runtime_resume(void *paused) {
    if (paused != &not_paused && hooks.resume) hooks.resume(paused);
}

bool runtime_interrupted(void) { return hooks.interrupted && hooks.interrupted(); }

int64_t runtime_deadline(void) {
    return timeout >= 0 && timeout < 1e9 ? host_now() + (int64_t)(timeout * 1e9) : INT64_MAX;
}

void *tensord_set_stream(void *stream) {
    void *before = own_stream;
    own_stream = stream;
    return before;
}

void *runtime_stream(int device) {
    return own_stream || !hooks.stream ? own_stream : hooks.stream(device);
}
