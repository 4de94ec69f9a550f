#include "client/c/service.h"

#include <unistd.h>

enum { NAP_MICROSECONDS = 200 };

tensord_status service_request(tensord_store *store, enum op op, const char *name, bool exist_ok,
                               size_t more, struct call **call) {
    if (name) TRY(name_check(name, strlen(name)));
    TRY(call_new(store, op, 2 + more, call));
    if (name) write_string(&(*call)->writer, name);
    else write_nil(&(*call)->writer);
    write_bool(&(*call)->writer, exist_ok);
    return TENSORD_OK;
}

tensord_status service_make(struct call **call, tensord_value **value) {
    AUTO_VALUE tensord_value *made = NULL;
    TRY(value_prepare(*call, NULL, &made));
    TRY(call_run(call));
    return value_attach(*call, made, value);
}

tensord_status service_call(tensord_value *service, enum op op, size_t more, struct call **call) {
    TRY(call_new(service->store, op, 1 + more, call));
    write_uint(&(*call)->writer, service->attachment->record->id);
    return TENSORD_OK;
}

tensord_status service_wait(struct call **call, const char *awaited) {
    tensord_status status = call_run(call);
    if (status == TENSORD_E_TIMEOUT && *call) error_set("timed out waiting for %s", awaited);
    return status;
}

static tensord_status ask_for_lease(tensord_value *service, enum op op, struct hold **hold) {
    AUTO_CALL struct call *call = NULL;
    TRY(service_call(service, op, 0, &call));
    TRY(call_expect_holds(call, 1));
    service->store->has_leases = true;
    TRY(call_run(&call));
    return call_take_hold(call, &call->value, hold);
}

// Threads that share a lease must not each ask for one, since there may be only so many.
tensord_status lease_ensure(struct lease *lease, tensord_value *service, enum op op, uint64_t *id) {
    values_lock();
    while (lease->is_coming && lease->generation == service->store->generation) {
        values_unlock();
        void *paused = runtime_pause();
        usleep(NAP_MICROSECONDS);
        runtime_resume(paused);
        values_lock();
    }
    tensord_status status = TENSORD_OK;
    if (!lease->hold || lease->generation != service->store->generation) {
        hold_unref(lease->hold);
        *lease = (struct lease){NULL, service->store->generation, true};
        values_unlock();
        struct hold *hold = NULL;
        status = ask_for_lease(service, op, &hold);
        values_lock();
        lease->hold = hold;
        lease->is_coming = false;
    }
    if (!status) *id = lease->hold->id;
    values_unlock();
    return status;
}
