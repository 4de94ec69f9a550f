#include "client/c/call.h"

// The daemon serves nothing after a stop, so a ping ends only with its process.
static tensord_status await_end(struct call **ping) {
    tensord_status status = call_run(ping);
    return status == TENSORD_E_TIMEOUT || status == TENSORD_E_INTERRUPTED ? status : TENSORD_OK;
}

tensord_status tensord_stop(tensord_store *store, bool force) {
    AUTO_CALL struct call *call = NULL;
    AUTO_CALL struct call *ping = NULL;
    TRY(call_new(store, OP_PING, 0, &ping));
    TRY(frame_end(&ping->writer));
    TRY(call_new(store, OP_STOP, 1, &call));
    write_bool(&call->writer, force);
    tensord_status status = call_run(&call);
    if (status != TENSORD_E_SYSTEM) return status ? status : await_end(&ping);
    char message[ERROR_CAPACITY];
    snprintf(message, sizeof message, "%s", error_message());
    await_end(&ping);
    return FAIL(status, "%s", message);
}
