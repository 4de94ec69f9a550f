// The operations on a connection itself and on its holds.
#include <errno.h>
#include <inttypes.h>
#include <unistd.h>

#include "daemon/request.h"

tensord_status serve_hello(struct request *request) {
    uint64_t version = read_uint(&request->arguments);
    TRY(read_check(&request->arguments, "hello")); // a later version may say more
    if (version != PROTOCOL_VERSION)
        return FAIL(TENSORD_E_PROTOCOL,
                    "the client speaks protocol %" PRIu64 " and the daemon, tensord %s, speaks %d; "
                    "run the same release on both sides",
                    version, TENSORD_VERSION, PROTOCOL_VERSION);
    request->connection->greeted = true;
    write_list(&request->writer, 2);
    write_int(&request->writer, getpid());
    write_uint(&request->writer, request->server->instance);
    return TENSORD_OK;
}

tensord_status serve_ping(struct request *request) {
    write_nil(&request->writer);
    return arguments_end(request);
}

tensord_status serve_budget(struct request *request) {
    int64_t wanted = read_int(&request->arguments);
    TRY(arguments_end(request));
    struct server *server = request->server;
    if (server->options.lifetime == RUN_WHILE_USED)
        pool_raise_limit(server->pools[TENSORD_CPU], wanted);
    int64_t limit = pool_usage(server->pools[TENSORD_CPU]).limit;
    if (limit < wanted)
        return FAIL(
            TENSORD_E_FULL,
            "asked for a budget of %s, but this daemon was started with %s; ask for less, or "
            "restart it with a larger --memory",
            BYTES(wanted), BYTES(limit));
    write_int(&request->writer, limit);
    return TENSORD_OK;
}

tensord_status serve_lane(struct request *request) {
    struct channel *channel = &request->connection->channel;
    TRY(arguments_end(request));
    if (channel->lane || buffer_length(&channel->out))
        return FAIL(TENSORD_E_PROTOCOL, "a lane must be the first, and follow no unread reply");
    int fd = -1;
    TRY(channel_take_fd(channel, &fd));
    tensord_status status = channel_accept_lane(channel, fd);
    close(fd);
    return status;
}

static tensord_status adopt_child(struct connection *parent) {
    int socket = -1;
    TRY(channel_take_fd(&parent->channel, &socket));
    struct holds holds = {0};
    struct connection *child = NULL;
    pid_t pid = 0;
    tensord_status status = server_admits(parent->server, socket, &pid);
    if (!status) status = holds_copy(&parent->holds, &holds);
    else if (status == TENSORD_E_DENIED || errno != ENOBUFS) status = TENSORD_E_PROTOCOL;
    if (!status) status = connection_new(parent->server, socket, &child);
    if (status) {
        holds_free(&holds);
        say_farewell(socket, status);
        close(socket);
        return status;
    }
    child->greeted = true;
    child->holds = holds;
    return TENSORD_OK;
}

// The fork has happened already. If the child cannot be watched, its death will never be known, so
// what it shares with its parent must stay for good.
tensord_status connection_fork(struct connection *parent) {
    tensord_status status = adopt_child(parent);
    if (!status || status == TENSORD_E_PROTOCOL) return status;
    log_warning("cannot serve a child of pid %d, so its holds stay: %s", parent->pid,
                error_message());
    holds_freeze(&parent->holds);
    return TENSORD_OK;
}

tensord_status serve_fork(struct request *request) {
    TRY(arguments_end(request));
    return connection_fork(request->connection);
}

tensord_status serve_leave(struct request *request) {
    connection_leave(request->connection);
    return arguments_end(request);
}

tensord_status serve_introduce(struct request *request) {
    request->connection->pid = (pid_t)read_int(&request->arguments);
    return arguments_end(request);
}

tensord_status serve_release(struct request *request) {
    while (request->arguments.left) {
        uint64_t id = read_uint(&request->arguments);
        if (!holds_release(&request->connection->holds, id))
            return FAIL(TENSORD_E_PROTOCOL, "released %" PRIu64 ", which is not a hold", id);
    }
    return TENSORD_OK;
}

tensord_status serve_keep(struct request *request) {
    AUTO_NODE struct node *tree = NULL;
    TRY(read_stored_source(request, &tree));
    reply_hold(request, HOLD_TREE, tree);
    return arguments_end(request);
}

tensord_status serve_map(struct request *request) {
    void *block = NULL;
    TRY(read_held(request, HOLD_BLOCK, &block));
    TRY(arguments_end(request));
    request->connection->maps_gpu |= block_of(block)->storage.device != TENSORD_CPU;
    return reply_fd(request, block_of(block)->segment->fd);
}

tensord_status serve_board(struct request *request) {
    TRY(arguments_end(request));
    return reply_fd(request, request->server->catalog.board_fd);
}
