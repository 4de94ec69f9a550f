#include "daemon/listener.h"

#include <errno.h>
#include <string.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <unistd.h>

#include "daemon/connection.h"

enum {
    MAX_CONNECTIONS = 4096,
    SPARE_DESCRIPTORS = 16, // for the segments, lanes and forks of those who are connected
    RETRY_MS = 50,
};

static tensord_status admit(struct server *server, int socket) {
    pid_t pid = 0;
    TRY(server_admits(server, socket, &pid));
    if (server->connection_count >= MAX_CONNECTIONS)
        return FAIL(TENSORD_E_LIMIT, "the daemon is at its limit of %d connections",
                    MAX_CONNECTIONS);
    struct rlimit files;
    if (!getrlimit(RLIMIT_NOFILE, &files) && (rlim_t)socket + SPARE_DESCRIPTORS >= files.rlim_cur)
        return FAIL(TENSORD_E_LIMIT,
                    "the daemon has no file descriptor free for another client; its limit is %ju",
                    (uintmax_t)files.rlim_cur);
    struct connection *connection = NULL;
    return connection_new(server, socket, &connection);
}

static void accept_one(uv_poll_t *poll, int status, int events);

static void resume(uv_timer_t *timer) {
    uv_poll_start(&CONTAINER_OF(timer, struct listener, retry)->poll, UV_READABLE, accept_one);
}

static void accept_one(uv_poll_t *poll, int status, int events) {
    (void)status, (void)events;
    struct listener *listener = CONTAINER_OF(poll, struct listener, poll);
    int socket = accept4(listener->socket, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (socket < 0) {
        if (errno == EAGAIN || errno == ECONNABORTED) return;
        // The client stays queued, so polling on would spin.
        uv_poll_stop(poll);
        uv_timer_start(&listener->retry, resume, RETRY_MS, 0);
        return;
    }
    tensord_status refusal = admit(poll->loop->data, socket);
    if (!refusal) return;
    log_warning("refused a client: %s", error_message());
    say_farewell(socket, refusal);
    close(socket);
}

static tensord_status take_lock(struct listener *listener, const char *path) {
    struct lock_path lock = endpoint_lock_path(path);
    for (;;) {
        int fd = open(lock.chars, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
        if (fd < 0) return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot create %s", QUOTED(lock.chars));
        if (flock(fd, LOCK_EX | LOCK_NB)) {
            tensord_status status =
                errno == EWOULDBLOCK
                    ? FAIL(TENSORD_E_CONFLICT,
                           "another daemon already serves %s; use that one, end it with tensorctl "
                           "stop, or pass another --socket",
                           QUOTED(path))
                    : FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot lock %s", QUOTED(lock.chars));
            close(fd);
            return status;
        }
        // A daemon that was leaving may have removed the file between our open and our lock.
        struct stat held;
        if (fstat(fd, &held) || held.st_nlink) {
            *listener = (struct listener){path, fd, -1};
            return TENSORD_OK;
        }
        close(fd);
    }
}

// Only a socket on which nobody listens is stale.
static tensord_status remove_stale(const struct sockaddr_un *address) {
    const char *path = address->sun_path;
    struct stat file;
    if (lstat(path, &file))
        return errno == ENOENT ? TENSORD_OK
                               : FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot bind %s", QUOTED(path));
    if (!S_ISSOCK(file.st_mode))
        return FAIL(TENSORD_E_VALUE, "%s exists and is not a socket", QUOTED(path));
    int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (probe < 0) return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot create a socket");
    int refusal = connect(probe, (const void *)address, sizeof *address) ? errno : 0;
    close(probe);
    if (refusal == ENOMEM)
        return FAIL(TENSORD_E_SYSTEM, "cannot try %s: %s", QUOTED(path), strerror(refusal));
    if (refusal != ECONNREFUSED)
        return FAIL(TENSORD_E_CONFLICT, "another program already serves %s", QUOTED(path));
    return unlink(path) ? FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot remove the stale %s", QUOTED(path))
                        : TENSORD_OK;
}

static tensord_status watch(struct listener *listener, uv_loop_t *loop) {
    int failure = uv_poll_init(loop, &listener->poll, listener->socket);
    if (failure)
        return FAIL(TENSORD_E_SYSTEM, "cannot watch %s: %s", QUOTED(listener->path),
                    uv_strerror(failure));
    uv_timer_init(loop, &listener->retry);
    resume(&listener->retry);
    return TENSORD_OK;
}

// The mode comes from the umask, since a chmod afterwards would follow a link. No other thread
// makes files yet, and nobody can connect before listen(), by when the file has its group.
static tensord_status bind_file(struct listener *listener, const struct sockaddr_un *address,
                                gid_t group) {
    const char *path = listener->path;
    mode_t mask = umask(group == NO_GROUP ? 0177 : 0117);
    int failed = bind(listener->socket, (const void *)address, sizeof *address);
    umask(mask);
    if (failed || lstat(path, &listener->file))
        return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot bind %s", QUOTED(path));
    if (group != NO_GROUP && lchown(path, (uid_t)-1, group))
        return FAIL_ERRNO(TENSORD_E_SYSTEM,
                          "cannot give %s to group %u, of which the daemon must be a member",
                          QUOTED(path), group);
    return TENSORD_OK;
}

tensord_status listener_open(struct listener *listener, uv_loop_t *loop, const char *path,
                             gid_t group) {
    struct sockaddr_un address;
    TRY(endpoint_address(path, &address));
    TRY(take_lock(listener, path));
    TRY(remove_stale(&address));
    listener->socket = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (listener->socket < 0) return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot create a socket");
    // On Linux this bounds the file's mode even where a default ACL overrides the umask.
    fchmod(listener->socket, group == NO_GROUP ? 0600 : 0660);
    TRY(bind_file(listener, &address, group));
    if (listen(listener->socket, MAX_CONNECTIONS))
        return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot listen on %s", QUOTED(path));
    return watch(listener, loop);
}

tensord_status listener_adopt(struct listener *listener, uv_loop_t *loop, const char *path,
                              int socket) {
    *listener = (struct listener){path, -1, socket};
    return watch(listener, loop);
}

// A socket unit that starts while this daemon runs replaces the file with its own.
static bool has_own_file(const struct listener *listener) {
    struct stat now;
    return listener->file.st_mode && !lstat(listener->path, &now) &&
           now.st_dev == listener->file.st_dev && now.st_ino == listener->file.st_ino;
}

void listener_close(struct listener *listener) {
    if (!listener->path) return;
    if (listener->poll.loop) uv_poll_stop(&listener->poll);
    if (has_own_file(listener)) unlink(listener->path);
    if (listener->socket >= 0) close(listener->socket);
    if (listener->lock < 0) return;
    unlink(endpoint_lock_path(listener->path).chars);
    close(listener->lock);
}
