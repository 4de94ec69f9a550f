// Finds or starts a daemon.
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "client/c/call.h"
#include "client/c/trust.h"
#include "proto/size.h"
#include "shm/host.h"

// A daemon that another process is starting, or that is just leaving, gets this long.
#define RACE_NANOSECONDS INT64_C(10000000000)
enum { RETRY_MICROSECONDS = 2000, FIRST_CLIENT_FD = 3 };

static tensord_status greet(tensord_store *store) {
    AUTO_CALL struct call *hello = NULL;
    TRY(call_new(store, OP_HELLO, 1, &hello));
    write_uint(&hello->writer, PROTOCOL_VERSION);
    TRY(call_run(&hello));
    struct reader fields = read_list(&hello->value);
    store->pid = (pid_t)read_int(&fields);
    store->instance = read_uint(&fields);
    TRY(read_check(&fields, "greeting"));
    pthread_mutex_lock(&store->lock);
    store->greeted = true;
    pthread_mutex_unlock(&store->lock);
    return TENSORD_OK;
}

// Also the first request on the lane, so that a lane that fails does so while connecting.
static tensord_status ask_budget(tensord_store *store, int64_t bytes) {
    AUTO_CALL struct call *call = NULL;
    TRY(call_new(store, OP_BUDGET, 1, &call));
    write_int(&call->writer, bytes);
    return call_run(&call);
}

// Closes the store unless it works.
static tensord_status open_store(tensord_store *opened, int64_t budget, tensord_store **store) {
    tensord_status status = greet(opened);
    if (!status) status = ask_budget(opened, budget);
    if (status) tensord_close(opened);
    else *store = opened;
    return status;
}

static tensord_status dial(const char *path, int64_t budget, tensord_store **store) {
    struct sockaddr_un address;
    TRY(endpoint_address(path, &address));
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0) return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot create a socket");
    tensord_status status = TENSORD_OK;
    if (!connect(fd, (const void *)&address, sizeof address)) status = trust_daemon(fd, path);
    else if (errno == EACCES)
        status = FAIL_ERRNO(TENSORD_E_DENIED, "cannot connect to %s", QUOTED(path));
    else status = FAIL_ERRNO(TENSORD_E_DISCONNECTED, "no daemon answers at %s", QUOTED(path));
    if (status) {
        close(fd);
        return status;
    }
    tensord_store *opened = NULL;
    TRY(store_new(fd, path, &opened));
    return open_store(opened, budget, store);
}

// In a session of its own, so that Ctrl-C reaches only the client.
static int spawn(char *const *arguments, int socket, bool keeps_stderr, pid_t *child) {
    posix_spawn_file_actions_t files;
    posix_spawnattr_t attributes;
    sigset_t none;
    sigemptyset(&none);
    posix_spawn_file_actions_init(&files);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK);
    int failure = posix_spawn_file_actions_adddup2(&files, socket, FIRST_CLIENT_FD);
    for (int fd = 0; fd <= (keeps_stderr ? STDOUT_FILENO : STDERR_FILENO) && !failure; fd++)
        failure = posix_spawn_file_actions_addopen(&files, fd, "/dev/null", O_RDWR, 0);
    if (!failure)
        failure = posix_spawnp(child, arguments[0], &files, &attributes, arguments, environ);
    posix_spawn_file_actions_destroy(&files);
    posix_spawnattr_destroy(&attributes);
    return failure;
}

// The daemon inherits this client's connection, so the greeting is all the waiting there is, and
// a failure to start comes back as its answer.
static tensord_status start_daemon(const tensord_options *options, const char *path,
                                   bool is_private, int64_t budget, tensord_store **store) {
    const char *program = options->program ? options->program : getenv("TENSORD_DAEMON");
    if (!program || !*program) program = "tensord";
    const char *arguments[9] = {program, is_private ? "--private" : "--on-demand", "--socket",
                                path};
    const char **next = arguments + 4;
    if (is_private && options->memory) *next++ = "--memory", *next++ = options->memory;
    if (is_private && options->gpu_memory) *next++ = "--gpu-memory", *next = options->gpu_memory;
    int pair[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair))
        return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot create a socket");
    tensord_store *opened = NULL;
    pid_t child = 0;
    tensord_status status = store_new(pair[0], path, &opened);
    if (!status && (errno = spawn((char *const *)arguments, pair[1], is_private, &child)))
        status = FAIL_ERRNO(TENSORD_E_SYSTEM,
                            "cannot start the daemon %s (see $PATH and $TENSORD_DAEMON)",
                            QUOTED(program));
    close(pair[1]);
    if (status) {
        tensord_close(opened);
        return status;
    }
    opened->started = true;
    if (is_private) opened->child = child;
    else
        while (waitpid(child, NULL, 0) < 0 && errno == EINTR) {} // it forks and exits at once
    return open_store(opened, budget, store);
}

// Racing processes may each start a daemon. One gets the lock, and the others' say so and exit.
static tensord_status reach_own_daemon(const tensord_options *options, int64_t budget,
                                       tensord_store **store) {
    char path[SOCKET_PATH_BYTES];
    TRY(endpoint_default(path));
    for (int64_t end = host_now() + RACE_NANOSECONDS;;) {
        tensord_status status = dial(path, budget, store);
        if (status == TENSORD_E_DISCONNECTED)
            status = start_daemon(options, path, false, budget, store);
        if (status != TENSORD_E_CONFLICT || host_now() > end) return status;
        usleep(RETRY_MICROSECONDS);
    }
}

// Absolute if that fits, so that it means the same in a process with another working folder.
static const char *absolute(const char *path, char whole[SOCKET_PATH_BYTES]) {
    char folder[SOCKET_PATH_BYTES];
    bool fits = *path && *path != '/' && getcwd(folder, sizeof folder) &&
                snprintf(whole, SOCKET_PATH_BYTES, "%s/%s", folder, path) < SOCKET_PATH_BYTES;
    return fits ? whole : path;
}

static const tensord_options defaults;

tensord_status tensord_connect(const tensord_options *options, tensord_store **store) {
    if (!options) options = &defaults;
    int64_t budget = 0;
    if (options->memory) TRY(size_parse(options->memory, &budget));
    const char *named = options->socket ? options->socket : getenv("TENSORD_SOCKET");
    if (!options->socket && (!named || !*named)) return reach_own_daemon(options, budget, store);
    char whole[SOCKET_PATH_BYTES];
    tensord_status status = dial(absolute(named, whole), budget, store);
    if (status != TENSORD_E_DISCONNECTED || options->socket) return status;
    return FAIL(status, "%s; start one there, or unset $TENSORD_SOCKET to use your own daemon",
                error_message());
}

tensord_status tensord_launch(const tensord_options *options, tensord_store **store) {
    if (!options) options = &defaults;
    if (options->socket) return FAIL(TENSORD_E_VALUE, "a private daemon chooses its own socket");
    int64_t budget = 0;
    if (options->memory) TRY(size_parse(options->memory, &budget));
    if (options->gpu_memory) TRY(size_parse(options->gpu_memory, &(int64_t){0}));
    char path[SOCKET_PATH_BYTES];
    TRY(endpoint_private(path));
    tensord_status status = start_daemon(options, path, true, budget, store);
    if (status) endpoint_remove_private(path);
    return status;
}

tensord_status tensord_own_socket(char **path) {
    char own[SOCKET_PATH_BYTES];
    TRY(endpoint_default(own));
    return (*path = strdup(own)) ? TENSORD_OK : FAIL_NOMEM();
}

uint64_t tensord_store_instance(const tensord_store *store) { return store->instance; }
