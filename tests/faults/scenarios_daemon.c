// Connecting, and a daemon's own start and end. Most have a daemon of their own, the guest.
#include <fcntl.h>
#include <grp.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/faults/data.h"
#include "tests/faults/run.h"
#include "tests/faults/world.h"

#define CONNECT(function, ...)                                                                     \
    OPEN(tensord_store, tensord_close, function, &(tensord_options){__VA_ARGS__})

static void connecting(void) {
    CHECK(!symlink(tensord_store_socket(store), "socket"));
    tensord_store *other = CONNECT(tensord_connect, "socket", "1MiB");
    CHECK(tensord_store_pid(other) == tensord_store_pid(store) && !tensord_store_started(other));
}

// A first use makes a segment, a GPU's pool, and the workers that write files.
static void launching(void) {
    tensord_value *rows = small_rows(0, ROWS);
    tensord_store *guest = CONNECT(tensord_launch, .memory = "64MiB", .gpu_memory = "64MiB");
    watch(guest);
    tensord_value *copy = MAKE(tensord_copy_to, guest, rows, device);
    if (!device) STEP(tensord_save(copy, "file"));
}

static void starting_the_driver(void) {
    device = TENSORD_CUDA(0);
    launching();
}

static void starting_on_demand(void) {
    char *path = NULL;
    STEP(tensord_own_socket(&path));
    own(path, faulty_free);
    tensord_store *guest = CONNECT(tensord_connect, NULL);
    watch(guest);
}

// A daemon in the foreground, under a mock of a service manager.

static struct {
    int notices, socket; // the manager's; `socket` is -1 unless it listens for the daemon
    pid_t pid;
} manager;

static int bound(const char *path, int type) {
    struct sockaddr_un address = {AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
    int fd = socket(AF_UNIX, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    CHECK(!bind(fd, (struct sockaddr *)&address, sizeof address));
    return fd;
}

static void close_manager(void *unused) {
    (void)unused;
    close(manager.notices);
    if (manager.socket >= 0) close(manager.socket);
}

// Without `listens`, the socket's file is one that a dead daemon has left.
static void open_manager(bool listens) {
    manager.notices = bound("notices", SOCK_DGRAM);
    manager.socket = bound("socket", SOCK_STREAM);
    CHECK(!(listens ? listen(manager.socket, 8) : close(manager.socket)));
    if (!listens) manager.socket = -1;
    own(&manager, close_manager);
}

__attribute__((noreturn)) static void become_daemon(const char *const *options) {
    char text[256];
    snprintf(text, sizeof text, "%s/notices", getenv("TMPDIR"));
    setenv("NOTIFY_SOCKET", text, true);
    setenv("WATCHDOG_USEC", "60000000", true);
    setenv("JOURNAL_STREAM", "0:0", true);
    snprintf(text, sizeof text, "%d", getpid());
    setenv("LISTEN_PID", text, true);
    if (manager.socket >= 0 && dup2(dup(manager.socket), 3) == 3) setenv("LISTEN_FDS", "1", true);
    execv(getenv("TENSORD_DAEMON"), (char *const *)options);
    abort();
}

static tensord_status ending(int status) {
    control->guest = 0;
    CHECK(WIFEXITED(status));
    return status ? FAIL(TENSORD_E_SYSTEM, "%s", world_log()) : TENSORD_OK;
}

// A daemon that cannot tell its manager that it is ready still serves.
static tensord_status start_daemon(const char *const *options) {
    world_clear_log();
    manager.pid = _Fork(); // without the library's handlers
    if (!manager.pid) become_daemon(options);
    int status = 0;
    bool has_ended = false;
    AWAIT(strstr(world_log(), "listening on") ||
              (has_ended = waitpid(manager.pid, &status, WNOHANG) == manager.pid),
          "the daemon does not start");
    CHECK(!has_ended || status);
    for (char notice; read(manager.notices, &notice, 1) > 0;) {}
    return has_ended ? ending(status) : TENSORD_OK;
}

static tensord_status terminate_daemon(void) {
    int status = 0;
    kill(manager.pid, SIGTERM);
    CHECK(waitpid(manager.pid, &status, 0) == manager.pid);
    return ending(status);
}

static tensord_store *connect_to_guest(void) {
    tensord_store *guest = NULL;
    MUST(tensord_connect(&(tensord_options){"socket"}, &guest));
    return own(guest, (void (*)(void *))tensord_close);
}

static void serving_a_group(void) {
    const struct group *group = getgrgid(getegid());
    char number[16];
    snprintf(number, sizeof number, "%u", getegid());
    open_manager(false);
    STEP(start_daemon(
        KEY("tensord", "--socket=socket", "--allow-group", group ? group->gr_name : number)));
    connect_to_guest();
    STEP(terminate_daemon());
}

static void socket_activation(void) {
    open_manager(true);
    STEP(start_daemon(KEY("tensord", "--threads=1")));
    tensord_store *guest = connect_to_guest();
    watch(guest);
    STEP(tensord_stop(guest, true));
}

#define KEEPING KEY("tensord", "--socket=socket", "--threads=1", "--state-dir=state/inner")

// One name of each kind, whose rows start at `first`.
static tensord_store *fill_guest(int first) {
    tensord_store *guest = connect_to_guest();
    tensord_value *rows =
        GIVEN(tensord_select, small_rows(first, 2), (tensord_key[]){KEY("id")}, 1, true);
    tensord_replay_options options = TENSORD_REPLAY_OPTIONS;
    options.settings.capacity = 2;
    tensord_value *values[2] = {NULL};
    tensord_queue *queue = NULL;
    tensord_replay *replay = NULL;
    tensord_writer *writer = NULL;
    for (const char *const *name = KEY("queue", "replay"); *name; name++)
        tensord_delete(guest, *name);
    CHECK(!tensord_put(guest, "data", rows, NULL) &&
          !tensord_queue_new(guest, "queue", NULL, &values[0]) &&
          !tensord_queue_open(values[0], &queue) && !tensord_queue_put(queue, rows) &&
          !tensord_replay_new(guest, "replay", &options, &values[1]) &&
          !tensord_replay_open(values[1], &replay) && !tensord_writer_open(replay, 0, &writer) &&
          !tensord_writer_extend(writer, rows, NULL, NULL));
    tensord_writer_close(writer);
    tensord_replay_close(replay);
    tensord_queue_close(queue);
    for (int at = 0; at < 2; at++) tensord_free(values[at]);
    return guest;
}

static int64_t first_id(tensord_value *rows) {
    tensord_array ids;
    CHECK(!tensord_leaf(rows, KEY("id"), &ids));
    int64_t id = *(int64_t *)ids.data;
    tensord_array_release(&ids);
    tensord_free(rows);
    return id;
}

// Each name has one of these two versions, whole.
static void check_guest(int64_t one, int64_t other) {
    tensord_store *guest = connect_to_guest();
    tensord_value *values[2] = {NULL};
    tensord_value *rows[3] = {NULL};
    tensord_queue *queue = NULL;
    tensord_replay *replay = NULL;
    CHECK(!tensord_get(guest, "data", NULL, &rows[0]) &&
          !tensord_get(guest, "queue", NULL, &values[0]) &&
          !tensord_queue_open(values[0], &queue) && !tensord_queue_get(queue, &rows[1]) &&
          !tensord_get(guest, "replay", NULL, &values[1]) &&
          !tensord_replay_open(values[1], &replay) && !tensord_replay_rows(replay, 0, 2, &rows[2]));
    for (int at = 0; at < 3; at++) {
        int64_t id = first_id(rows[at]);
        CHECK(id == one || id == other);
    }
    tensord_replay_close(replay);
    tensord_queue_close(queue);
    for (int at = 0; at < 2; at++) tensord_free(values[at]);
}

static void keep_first_version(void) {
    open_manager(false);
    MUST(start_daemon(KEEPING));
    fill_guest(10);
    MUST(terminate_daemon());
}

static void loading_the_state(void) {
    keep_first_version();
    int partial = open("state/inner/.tensord-0123456789abcdef.partial", O_CREAT | O_WRONLY, 0600);
    CHECK(!close(partial));
    STEP(start_daemon(KEEPING));
    check_guest(10, 10);
}

static struct {
    tensord_store *guest;
    bool by_request, has_ended, has_saved;
} stopping;

// A daemon that refuses goes on with all its data. One that has ended cannot be asked again.
static tensord_status stop_once(void) {
    if (stopping.has_ended) return TENSORD_OK;
    tensord_status status =
        stopping.by_request ? tensord_stop(stopping.guest, false) : terminate_daemon();
    stopping.has_ended = !status || status == TENSORD_E_SYSTEM;
    stopping.has_saved = !status;
    int exit_status = 0;
    if (stopping.has_ended && stopping.by_request)
        CHECK(waitpid(manager.pid, &exit_status, 0) > 0 && WIFEXITED(exit_status));
    return status;
}

static void save_second_version(bool by_request) {
    keep_first_version();
    MUST(start_daemon(KEEPING));
    stopping = (typeof(stopping)){fill_guest(20), by_request};
    watch(by_request ? stopping.guest : store);
    STEP(stop_once());
    watch(store);
    MUST(start_daemon(KEEPING));
    check_guest(20, stopping.has_saved ? 20 : 10);
}

static void saving_on_a_signal(void) { save_second_version(false); }

static void saving_on_request(void) { save_second_version(true); }

const struct scenario daemon_scenarios[] = {
    SCENARIO(connecting, FAILS_SOCKETS),
    SCENARIO(launching),
    SCENARIO(starting_on_demand),
    SCENARIO(serving_a_group, FAILS_SOCKETS),
    SCENARIO(socket_activation),
    SCENARIO(loading_the_state),
    SCENARIO(saving_on_a_signal),
    SCENARIO(saving_on_request),
    {"starting_on_gpu", starting_the_driver, STARTS_AFRESH},
    {0},
};
