#include "daemon/connection.h"

#include <unistd.h>

#include "daemon/gpus.h"
#include "daemon/queue.h"
#include "daemon/rehearsal.h"
#include "daemon/tasks.h"
#include "shm/host.h"

enum {
    FRAMES_PER_TURN = 64,
    // Past these, reading from a client pauses until it has caught up.
    MAX_TASKS = 64,
    MAX_UNSENT_BYTES = 1 << 20,
    // A quiet lane is polled this long, about as long as a wake-up and the sleep before it cost.
    POLL_NANOSECONDS = 100000,
    // The loop polls lanes for this long between looks at its sockets and timers.
    TURN_NANOSECONDS = 20000,
};

static void on_socket(uv_poll_t *poll, int status, int events);

static bool is_paused(const struct connection *connection) {
    return !connection->channel.hung_up &&
           (connection->task_count >= MAX_TASKS ||
            buffer_length(&connection->channel.out) > MAX_UNSENT_BYTES);
}

static void watch_socket(struct connection *connection) {
    const struct channel *channel = &connection->channel;
    int events = UV_DISCONNECT;
    if (!is_paused(connection) || (channel->lane && buffer_length(&channel->socket_in) < 4096))
        events |= UV_READABLE;
    if (channel_awaits_socket(channel)) events |= UV_WRITABLE;
    if (events != connection->events) uv_poll_start(&connection->poll, events, on_socket);
    connection->events = events;
}

// There may be no heap. The buffer never grows, since ERROR_CAPACITY bounds a message.
void send_last_reply(int socket, uint64_t id, tensord_status status, const char *message) {
    char room[3 * ERROR_CAPACITY];
    struct buffer frame = {room, .capacity = sizeof room};
    if (!write_outcome(&frame, id, status, message)) socket_send_frame(socket, &frame);
}

void connection_dismiss(struct connection *connection, tensord_status status) {
    struct channel *channel = &connection->channel;
    if (connection->dismissed) return;
    log_warning("no longer serving pid %d: %s", connection->pid, error_message());
    channel_flush(channel);
    if (channel->lane || !buffer_length(&channel->out)) say_farewell(channel->socket, status);
    shutdown(channel->socket, SHUT_WR);
    connection->dismissed = channel->deaf = true;
}

// Returns how many frames it served.
static int serve(struct connection *connection) {
    struct channel *channel = &connection->channel;
    int served = 0;
    channel_flush(channel);
    for (; served < FRAMES_PER_TURN && !connection->dismissed && !is_paused(connection); served++) {
        struct slice body;
        tensord_status status = channel_next(channel, &body);
        connection->awaits_turn = false;
        if (!status && !body.length) break;
        if (!status && !channel->deaf && !buffer_reserve(&channel->out, REPLY_ROOM))
            status = FAIL_NOMEM();
        if (!status) status = request_serve(connection, body);
        channel_end_frame(channel);
        if (status) connection_dismiss(connection, status);
        // In a crowd the client sleeps, and one wake-up does for all that it has sent ahead.
        if (!connection->server->census.is_crowded) channel_flush(channel);
        waiters_wake(connection->server);
    }
    channel_flush(channel);
    return served;
}

void connection_serve_releases(struct connection *connection) {
    struct channel *channel = &connection->channel;
    bool is_being_served = channel->opened;
    if (is_being_served || connection->awaits_turn || connection->dismissed) return;
    // A `shelved` may come between any two, but a client cannot keep the daemon here with them.
    for (int64_t left = 2 * (int64_t)connection->holds.count; left > 0; left--) {
        struct slice body;
        if (channel_next(channel, &body) || !body.length) return;
        if (!request_serve_if_release(connection, body)) {
            channel_put_back(channel);
            connection->awaits_turn = true;
            return;
        }
        channel_end_frame(channel);
    }
}

static void note_activity(struct connection *connection) {
    struct census *census = &connection->server->census;
    connection->last_active = host_now();
    census_count(census, connection->last_active, &connection->census_period);
    channel_set_deferring(&connection->channel, connection->waiter_count || census->is_crowded);
}

// Whether it may leave the active list, sure of an event when there is more to do.
static bool settle(struct connection *connection, int64_t now) {
    struct channel *channel = &connection->channel;
    if (connection->dismissed || is_paused(connection)) return true;
    const struct server *server = connection->server;
    // Workers, or a crowd of clients, have better use for the CPU.
    bool polls = channel_is_worth_polling(channel) && link_is_alone(&server->tasks) &&
                 !server->census.is_crowded && now - connection->last_active < POLL_NANOSECONDS;
    return !polls && channel_doze(channel);
}

static void serve_active(uv_idle_t *idle) {
    struct server *server = idle->loop->data;
    for (int64_t start = host_now(), now = start;
         now - start < TURN_NANOSECONDS && !link_is_alone(&server->active); now = host_now()) {
        LIST_EACH(&server->active) {
            struct connection *connection = CONTAINER_OF(link, struct connection, active);
            channel_wake(&connection->channel);
            if (serve(connection)) note_activity(connection);
            else if (settle(connection, now)) link_remove(link);
            watch_socket(connection);
        }
        cpu_relax();
    }
    if (link_is_alone(&server->active)) uv_idle_stop(idle);
}

void connections_poll(struct server *server) { uv_idle_start(&server->polling, serve_active); }

void connection_stir(struct connection *connection) {
    struct server *server = connection->server;
    connection->last_active = host_now();
    if (link_is_alone(&connection->active)) link_append(&server->active, &connection->active);
    connections_poll(server);
}

static bool read_socket(struct connection *connection) {
    struct channel *channel = &connection->channel;
    bool got = false;
    tensord_status status = channel_read_socket(channel, &got);
    if (status) connection_dismiss(connection, status);
    if (connection->dismissed)
        buffer_consume(&channel->socket_in, buffer_length(&channel->socket_in));
    return got;
}

// What a client sent before it went still counts: a fork notice protects its child's arrays.
static void hang_up(struct connection *connection) {
    connection->channel.hung_up = connection->channel.deaf = true;
    waiters_cancel(connection, 0); // first, or it could still be given an item
    do {
        while (serve(connection)) {}
    } while (read_socket(connection));
    // Its lane was full, and it has not lived to send these forks' notices.
    while (connection->greeted && connection->channel.fd_count) connection_fork(connection);
    if (connection->is_owner) uv_stop(&connection->server->loop);
    connection_leave(connection);
    gpus_outlive(connection);
    connection_close(connection);
}

static void on_socket(uv_poll_t *poll, int status, int events) {
    struct connection *connection = CONTAINER_OF(poll, struct connection, poll);
    if (events & UV_READABLE) read_socket(connection);
    if (status < 0 || events & UV_DISCONNECT || connection->channel.hung_up) hang_up(connection);
    else connection_stir(connection);
}

tensord_status connection_new(struct server *server, int socket, struct connection **connection) {
    struct connection *made = malloc(sizeof *made);
    if (!made) return FAIL_NOMEM();
    *made = (struct connection){.server = server, .channel = {.socket = socket}};
    tensord_status status = server_admits(server, socket, &made->pid);
    int failure = status ? 0 : uv_poll_init(&server->loop, &made->poll, socket);
    if (failure)
        status = FAIL(TENSORD_E_SYSTEM, "cannot watch a client's socket: %s", uv_strerror(failure));
    if (status) {
        free(made);
        return status;
    }
    link_init(&made->active);
    link_init(&made->watched);
    link_init(&made->waiters);
    link_init(&made->producing);
    link_append(&server->connections, &made->link);
    server->connection_count++;
    watch_socket(made);
    *connection = made;
    return TENSORD_OK;
}

static void free_connection(uv_handle_t *poll) {
    free(CONTAINER_OF(poll, struct connection, poll));
}

void connection_leave(struct connection *connection) {
    waiters_cancel(connection, 0);
    queues_forget(connection);
    holds_end_leases(&connection->holds);
}

void connection_close(struct connection *connection) {
    connection_leave(connection);
    tasks_forget(connection);
    link_remove(&connection->link);
    link_remove(&connection->active);
    link_remove(&connection->watched);
    shelf_count_rows(connection);
    connection->server->connection_count--;
    uv_close((uv_handle_t *)&connection->poll, free_connection);
    channel_close(&connection->channel);
    holds_free(&connection->holds);
}
