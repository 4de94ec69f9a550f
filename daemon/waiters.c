#include "daemon/waiters.h"

#include "daemon/rehearsal.h"
#include "shm/host.h"

enum { MAX_WAITERS = 4096 }; // of one connection
// Trying again can stir a list anew for as long as rows keep arriving.
enum { RETRIES_PER_TURN = 64 };
// A burst of changes has no longer gap than this, and is waited out for no longer.
enum { GAP_NANOSECONDS = 60000, BURST_NANOSECONDS = 300000 };
// Pausing a client that does not read stops only its new calls. Past this, those that wait fail.
enum { MAX_UNREAD_BYTES = 4 * MAX_FRAME };

static tensord_status enlist(struct request *request, struct waitlist *list,
                             const struct waiter *given) {
    struct connection *connection = request->connection;
    if (connection->waiter_count == MAX_WAITERS)
        return FAIL(TENSORD_E_LIMIT, "a connection may have at most %d calls waiting", MAX_WAITERS);
    struct waiter *waiter = malloc(given->kind->size);
    if (!waiter) return FAIL_NOMEM();
    memcpy(waiter, given, given->kind->size);
    waiter->connection = connection;
    waiter->id = request->id;
    waiter->timing = request->timing;
    waiter->about = list->owner;
    link_append(&list->waiters, &waiter->link);
    link_append(&connection->waiters, &waiter->own);
    connection->waiter_count++;
    channel_set_deferring(&connection->channel, true);
    return STATUS_DEFER;
}

tensord_status waiter_serve(struct request *request, struct waitlist *list, struct waiter *waiter) {
    tensord_status status = waiter->kind->attempt(request, waiter);
    if (status == STATUS_DEFER) status = enlist(request, list, waiter);
    if (status != STATUS_DEFER && waiter->kind->release) waiter->kind->release(waiter);
    return status;
}

static void stop_waiting(struct waiter *waiter) {
    channel_set_deferring(&waiter->connection->channel, --waiter->connection->waiter_count);
    link_remove(&waiter->link);
    link_remove(&waiter->own);
    if (waiter->kind->release) waiter->kind->release(waiter);
    free(waiter);
}

static void refuse(struct waiter *waiter, tensord_status status, const char *reason) {
    if (write_outcome(&waiter->connection->channel.out, waiter->id, status, reason))
        connection_dismiss(waiter->connection, TENSORD_E_NOMEM);
    stop_waiting(waiter);
}

void waitlist_stir(struct server *server, struct waitlist *list) {
    list->due = list->latest = 0;
    if (link_is_alone(&list->waiters) || !link_is_alone(&list->stirred)) return;
    link_append(&server->stirred, &list->stirred);
    if (list->owner) record_ref(list->owner);
}

void waitlist_stir_soon(struct server *server, struct waitlist *list) {
    int64_t now = host_now();
    int64_t latest = link_is_alone(&list->stirred) ? now + BURST_NANOSECONDS : list->latest;
    bool is_burst = now - list->last_change < GAP_NANOSECONDS;
    list->last_change = now;
    waitlist_stir(server, list);
    if (!is_burst) return;
    list->latest = latest;
    list->due = now + GAP_NANOSECONDS < latest ? now + GAP_NANOSECONDS : latest;
}

static void retry(struct waitlist *list) {
    LIST_EACH(&list->waiters) {
        struct waiter *waiter = CONTAINER_OF(link, struct waiter, link);
        if (buffer_length(&waiter->connection->channel.out) > MAX_UNREAD_BYTES) {
            refuse(waiter, TENSORD_E_LIMIT, "too many earlier replies are unread");
            continue;
        }
        struct request request;
        reply_begin(&request, waiter->connection, waiter->id, timing_from_now(waiter->timing.op));
        tensord_status status =
            reply_is_sure(&request) ? waiter->kind->attempt(&request, waiter) : TENSORD_OK;
        reply_end(&request, status);
        if (status == STATUS_DEFER) continue;
        channel_flush(&waiter->connection->channel);
        connection_stir(waiter->connection);
        stop_waiting(waiter);
    }
}

void waiters_wake(struct server *server) {
    if (server->catalog.changed) waitlist_stir(server, &server->name_waiters);
    server->catalog.changed = false;
    int retries = 0;
    for (struct link *link = server->stirred.next; link != &server->stirred;) {
        struct waitlist *list = CONTAINER_OF(link, struct waitlist, stirred);
        link = link->next;
        if (server->connection_count &&
            (retries >= RETRIES_PER_TURN || (list->due && host_now() < list->due)))
            continue;
        link_remove(&list->stirred);
        retry(list);
        record_unref(list->owner);
        retries++;
        link = server->stirred.next;
    }
}

void waiters_cancel(struct connection *connection, uint64_t id) {
    tensord_status status = id ? TENSORD_E_TIMEOUT : TENSORD_E_DISCONNECTED;
    const char *reason = id ? "cancelled" : "the store has been closed";
    LIST_EACH(&connection->waiters) {
        struct waiter *waiter = CONTAINER_OF(link, struct waiter, own);
        if (!id || waiter->id == id) refuse(waiter, status, reason);
    }
}

tensord_status serve_cancel(struct request *request) {
    uint64_t id = read_uint(&request->arguments);
    TRY(arguments_end(request));
    if (id) waiters_cancel(request->connection, id);
    return TENSORD_OK;
}
