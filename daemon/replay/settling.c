// In a full store, rows wait in their rings while a copy has the cells that they need. Whoever is
// about to save or empty the buffer waits here until they are in.
#include "daemon/replay/buffer.h"
#include "shm/host.h"

struct settling {
    struct waiter waiter;
    struct replay *replay;
    int64_t asked; // later rows do not count, or busy writers could keep it waiting
};

static tensord_status attempt_settling(struct request *request, struct waiter *waiter) {
    const struct settling *settling = (struct settling *)waiter;
    writers_drain(settling->replay);
    if (writers_have_rows_before(settling->replay, settling->asked)) return STATUS_DEFER;
    write_nil(&request->writer);
    return TENSORD_OK;
}

static void release_settling(struct waiter *waiter) {
    record_unref(((struct settling *)waiter)->replay->waiting.owner);
}

tensord_status serve_settle(struct request *request) {
    static const struct waiter_kind kind = {sizeof(struct settling), attempt_settling,
                                            release_settling, "turn"};
    struct settling settling = {{&kind}, .asked = host_now()};
    TRY(read_replay(request, &settling.replay));
    TRY(arguments_end(request));
    record_ref(settling.replay->waiting.owner);
    return waiter_serve(request, &settling.replay->waiting, &settling.waiter);
}
