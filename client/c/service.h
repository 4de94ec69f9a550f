// Calls to what the daemon serves under a name beside TensorDicts.
#pragma once

#include "client/c/value.h"

// Begins the call that makes one. `name` may be NULL. `more` arguments follow.
tensord_status service_request(tensord_store *store, enum op op, const char *name, bool exist_ok,
                               size_t more, struct call **call);
// Runs that call.
tensord_status service_make(struct call **call, tensord_value **value);
// Begins a call whose first argument is the service.
tensord_status service_call(tensord_value *service, enum op op, size_t more, struct call **call);
// call_run, with a message that says what a timeout was spent waiting for.
tensord_status service_wait(struct call **call, const char *awaited);

// A hold that the child of a fork does not inherit. Guarded by the values' lock.
struct lease {
    struct hold *hold;
    int generation;
    bool is_coming; // another thread has asked for it
};

// Gives the lease's id, having got one with `op` unless this process has it already.
tensord_status lease_ensure(struct lease *lease, tensord_value *service, enum op op, uint64_t *id);
