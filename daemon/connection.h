// One client. Its holds last until end of file on its socket, whatever else it does.
#pragma once

#include "daemon/holds.h"
#include "daemon/server.h"
#include "proto/channel.h"

struct connection {
    struct link link, active, watched;
    struct server *server;
    uv_poll_t poll;
    int events;
    struct channel channel;
    struct holds holds;
    pid_t pid;
    bool greeted, is_owner;
    bool maps_gpu;
    bool dismissed;   // it broke the protocol and is no longer served
    bool awaits_turn; // its next frame has been looked at out of turn, and is no release
    int task_count, waiter_count;
    struct link waiters, producing;
    int unreceived_fds;
    int64_t last_active, census_period;
};

// Takes over `socket`, unless it fails.
tensord_status connection_new(struct server *server, int socket, struct connection **connection);
// Ends all that others could be waiting on it for. Its memory stays held.
void connection_leave(struct connection *connection);
void connection_close(struct connection *connection);

// Makes the next descriptor that it has sent a connection with a copy of its holds.
tensord_status connection_fork(struct connection *parent);

// Serves out of turn what it has sent next, for as long as that only gives memory back.
void connection_serve_releases(struct connection *connection);
// Has the loop look at it: there are replies to send, or it may be read from again.
void connection_stir(struct connection *connection);
// Keeps the loop from sleeping in this turn.
void connections_poll(struct server *server);
// Tells the client the last error and stops serving it.
void connection_dismiss(struct connection *connection, tensord_status status);

void send_last_reply(int socket, uint64_t id, tensord_status status, const char *message);
// Sends the last error as the final word on a socket.
static inline void say_farewell(int socket, tensord_status status) {
    send_last_reply(socket, 0, status, error_message());
}
