#include "daemon/stop.h"

#include <fcntl.h>
#include <inttypes.h>
#include <unistd.h>

#include "daemon/stats.h"
#include "daemon/tasks.h"

enum { LOSSES_NAMED = 4 };

struct losses {
    struct server *server;
    int64_t count;
    const char *names[LOSSES_NAMED];
};

// A record's version advances only when a write has ended.
static bool is_being_written(struct server *server, const struct record *record) {
    LIST_EACH(&server->tasks) {
        const struct task *task = CONTAINER_OF(link, struct task, link);
        if (task->target && task->record == record) return true;
    }
    return false;
}

static void note_loss(struct record *record, void *context) {
    struct losses *losses = context;
    struct server *server = losses->server;
    tensord_name_stats stats;
    stats_describe(server, record, &stats);
    bool is_empty = record->service && !stats.length;
    bool will_be_kept = server->state.path && stats.device == TENSORD_CPU;
    if (is_empty || will_be_kept || !(stats.unsaved || is_being_written(server, record))) return;
    if (losses->count < LOSSES_NAMED) losses->names[losses->count] = record->name;
    losses->count++;
}

static tensord_status check_nothing_is_lost(struct server *server) {
    struct losses losses = {server};
    catalog_each(&server->catalog, note_loss, &losses);
    if (!losses.count) return TENSORD_OK;
    error_set("stopping would discard unsaved data%s:", server->state.path ? " on a GPU" : "");
    for (int at = 0; at < LOSSES_NAMED && at < losses.count; at++)
        error_set("%s%s %s", error_message(), at ? "," : "", QUOTED(losses.names[at]));
    if (losses.count > LOSSES_NAMED)
        error_set("%s and %" PRId64 " more", error_message(), losses.count - LOSSES_NAMED);
    return TENSORD_E_VALUE;
}

static tensord_status check_may_stop(int socket) {
    struct ucred peer;
    socklen_t size = sizeof peer;
    if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size))
        return FAIL_ERRNO(TENSORD_E_DENIED, "cannot identify the client");
    if (peer.uid == geteuid() || peer.uid == 0) return TENSORD_OK;
    return FAIL(TENSORD_E_DENIED, "only root and the daemon's own user, %u, may stop it",
                geteuid());
}

struct stopping {
    struct waiter waiter;
    bool forces;
    uint64_t round; // of saves, which must succeed first; or 0
};

// Data is lost if the last save fails, so one is tried while the daemon can still go on.
static tensord_status attempt_stop(struct request *request, struct waiter *waiter) {
    const struct stopping *stopping = (struct stopping *)waiter;
    struct server *server = request->server;
    const struct channel *channel = &request->connection->channel;
    if (server->stop.id || server->state.rounds_ended < stopping->round) return STATUS_DEFER;
    if (stopping->round && server->state.last_round_failed)
        return FAIL(TENSORD_E_VALUE,
                    "stopping would discard data that cannot be saved in %s, and the log says why",
                    QUOTED(server->state.path));
    if (!channel->lane && request->writer.before) // a frame that is half sent would be cut in two
        return FAIL(TENSORD_E_LIMIT, "read earlier replies before asking the daemon to stop");
    if (!stopping->forces) TRY(check_nothing_is_lost(server));
    int socket = fcntl(channel->socket, F_DUPFD_CLOEXEC, 0);
    if (socket < 0) return FAIL_ERRNO(TENSORD_E_LIMIT, "the daemon cannot keep the socket open");
    server->stop = (struct stop){request->id, socket};
    log_line("stopping at the request of pid %d", request->connection->pid);
    uv_stop(&server->loop);
    return STATUS_HANDED;
}

static const char *explain_stop(const struct waiter *waiter, const char **name) {
    (void)waiter, (void)name;
    return "turn";
}

tensord_status serve_stop(struct request *request) {
    static const struct waiter_kind kind = {sizeof(struct stopping), attempt_stop,
                                            .explain = explain_stop};
    struct server *server = request->server;
    struct stopping stopping = {{&kind}, read_bool(&request->arguments)};
    TRY(arguments_end(request));
    TRY(check_may_stop(request->connection->channel.socket));
    if (!stopping.forces && server->state.path) {
        TRY(check_nothing_is_lost(server));
        stopping.round = state_hurry(server);
    }
    return waiter_serve(request, &server->state.waiting, &stopping.waiter);
}

void stop_answer(const struct stop *stop, tensord_status status) {
    if (!stop->id) return;
    char message[ERROR_CAPACITY];
    snprintf(message, sizeof message, "the daemon has stopped, but %s; its log says why",
             error_message());
    send_last_reply(stop->socket, stop->id, status ? TENSORD_E_SYSTEM : TENSORD_OK, message);
}
