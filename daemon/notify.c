// The protocol is one datagram of NAME=value lines, which is too little to link libsystemd for.
#include "daemon/notify.h"

#include <inttypes.h>
#include <unistd.h>

#include "daemon/activation.h"
#include "daemon/server.h"

enum { REFRESH_MS = 1000, EXTEND_EVERY_SECONDS = 1, PROGRESS_NANOSECONDS = 1000000 };
// Ten minutes, since syncing a large file shows no progress until it is done.
#define EXTENSION "EXTEND_TIMEOUT_USEC=600000000"

// What will be repeated goes with MSG_DONTWAIT, so that a busy manager does not hold up clients.
static bool tell(const struct notifier *notifier, const char *message, int flags) {
    return TEMP_FAILURE_RETRY(sendto(notifier->socket, message, strlen(message), flags,
                                     (const struct sockaddr *)&notifier->address,
                                     notifier->address_size)) >= 0;
}

static int64_t cpu_time(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

// Loading and the last save occupy the loop's thread, so another asks for more time. It asks only
// while the others use the CPU, so that a daemon that hangs on a dead disk still times out.
static void *extend_timeout(void *argument) {
    struct notifier *notifier = argument;
    for (int64_t credited = 0;;) {
        struct timespec until;
        clock_gettime(CLOCK_REALTIME, &until);
        until.tv_sec += EXTEND_EVERY_SECONDS;
        if (!sem_timedwait(&notifier->work_ended, &until)) return NULL;
        int64_t worked = cpu_time(CLOCK_PROCESS_CPUTIME_ID) - cpu_time(CLOCK_THREAD_CPUTIME_ID);
        if (worked - credited > PROGRESS_NANOSECONDS && tell(notifier, EXTENSION, MSG_DONTWAIT))
            credited = worked;
    }
}

static void begin_long_work(struct notifier *notifier, const char *message) {
    tell(notifier, message, 0);
    notifier->is_extending = !thread_start(&notifier->extender, extend_timeout, notifier);
}

static void end_long_work(struct notifier *notifier) {
    if (!notifier->is_extending) return;
    sem_post(&notifier->work_ended);
    pthread_join(notifier->extender, NULL);
    notifier->is_extending = false;
}

tensord_status notify_starting(struct server *server) {
    struct notifier *notifier = &server->notifier;
    const char *path = getenv("NOTIFY_SOCKET");
    // A daemon that a client starts would be speaking for that client's service.
    if (!path || !*path || server->options.first_client >= 0) return TENSORD_OK;
    if ((*path != '/' && *path != '@') || endpoint_address(path, &notifier->address))
        return FAIL(TENSORD_E_VALUE, "$NOTIFY_SOCKET is %s, which is not a Unix socket's address",
                    QUOTED(path));
    if (*path == '@') notifier->address.sun_path[0] = '\0'; // an abstract one
    notifier->address_size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + strlen(path));
    notifier->socket = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (notifier->socket < 0) return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot create a socket");
    notifier->is_open = true;
    sem_init(&notifier->work_ended, 0, 0);
    uv_timer_init(&server->loop, &notifier->watchdog);
    uv_timer_init(&server->loop, &notifier->refresh);
    if (server->options.state_dir)
        begin_long_work(notifier, "STATUS=Loading the state folder\n" EXTENSION);
    return TENSORD_OK;
}

static struct figures figures_of(struct server *server) {
    return (struct figures){server->catalog.count, server->connection_count,
                            pool_usage(server->pools[TENSORD_CPU]).used};
}

static bool show_status(struct server *server, const char *before, int flags) {
    struct figures now = server->notifier.shown = figures_of(server);
    char message[3 * sizeof(struct text)];
    snprintf(message, sizeof message,
             "%sSTATUS=%" PRId64 " name%s, %" PRId64 " client%s, %s of %s used", before, now.names,
             now.names == 1 ? "" : "s", now.clients, now.clients == 1 ? "" : "s",
             BYTES(now.used_bytes), BYTES(pool_usage(server->pools[TENSORD_CPU]).limit));
    return tell(&server->notifier, message, flags);
}

static void refresh_status(uv_timer_t *timer) {
    if (!show_status(timer->loop->data, "", MSG_DONTWAIT) && errno == EAGAIN)
        uv_timer_start(timer, refresh_status, REFRESH_MS, 0);
}

void notify_keep_up(struct server *server) {
    struct notifier *notifier = &server->notifier;
    if (!notifier->is_open || uv_is_active((uv_handle_t *)&notifier->refresh)) return;
    struct figures now = figures_of(server);
    if (memcmp(&now, &notifier->shown, sizeof now) != 0)
        uv_timer_start(&notifier->refresh, refresh_status, REFRESH_MS, 0);
}

// From the loop, since that is what must be alive for clients to be served.
static void feed_watchdog(uv_timer_t *timer) {
    tell(CONTAINER_OF(timer, struct notifier, watchdog), "WATCHDOG=1", MSG_DONTWAIT);
}

void notify_ready(struct server *server) {
    struct notifier *notifier = &server->notifier;
    if (!notifier->is_open) return;
    end_long_work(notifier);
    if (!show_status(server, "READY=1\n", 0))
        log_warning("cannot tell the service manager that the daemon is ready: %m");
    int64_t microseconds = environment_number("WATCHDOG_USEC");
    bool is_ours = !getenv("WATCHDOG_PID") || environment_number("WATCHDOG_PID") == getpid();
    if (microseconds <= 0 || !is_ours) return;
    // Four times a period, so that one that is dropped or late does no harm.
    uv_timer_start(&notifier->watchdog, feed_watchdog, 0, (uint64_t)microseconds / 4000 + 1);
}

void notify_stopping(struct server *server) {
    struct notifier *notifier = &server->notifier;
    if (!notifier->is_open) return;
    end_long_work(notifier);
    if (server->state.path)
        begin_long_work(notifier, "STOPPING=1\nSTATUS=Saving to the state folder\n" EXTENSION);
    else tell(notifier, "STOPPING=1\nSTATUS=Stopping", 0);
}

void notify_close(struct server *server) {
    struct notifier *notifier = &server->notifier;
    if (!notifier->is_open) return;
    end_long_work(notifier);
    tell(notifier, "STATUS=", MSG_DONTWAIT); // or the last one would show while it is stopped
    sem_destroy(&notifier->work_ended);
    close(notifier->socket);
}
