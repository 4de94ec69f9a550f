#include "tests/faults/world.h"

#include <dirent.h>
#include <ftw.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "client/c/shelf.h"
#include "shm/gpu.h"
#include "tests/faults/data.h"
#include "tests/faults/run.h"

enum { YIELDS = 20, SHORT_NAPS = 100, PATIENCE_SECONDS = 30 };

#define FIGURES(X)                                                                                 \
    X(client_allocations)                                                                          \
    X(client_mapped_bytes)                                                                         \
    X(client_descriptors)                                                                          \
    X(daemon_allocations)                                                                          \
    X(daemon_mapped_bytes)                                                                         \
    X(daemon_descriptors) X(used_bytes) X(gpu_bytes) X(blocks) X(clients) X(waiting)

#define FIELD(name) long name;
static struct figures {
    FIGURES(FIELD)
} start;

tensord_store *observer;
static tensord_value *anchors[2]; // keep the first segments, so that their number stays the same
static int log_file, violations;
static bool is_spoiled;

bool world_nap(long naps) {

    if (naps < YIELDS) sched_yield();
    else usleep(naps < SHORT_NAPS ? 50 : 1000);
    return naps < 1000L * PATIENCE_SECONDS;
}

const char *world_log(void) {
    static char text[16384];
    ssize_t length = pread(log_file, text, sizeof text - 1, 0);
    text[length > 0 ? length : 0] = '\0';
    return text;
}

void world_clear_log(void) {
    const char *log = world_log();
    if (strstr(log, "Sanitizer") || strstr(log, "runtime error"))
        problem("a sanitizer has a finding in the daemon");
    char rules[1024] = "";
    if (pread(violations, rules, sizeof rules - 1, 0)) problem("the driver is misused: %s", rules);
    CHECK(!ftruncate(log_file, 0));
}

// The stand-in driver has a descriptor for each context, which lasts as long as the process.
static bool is_context(DIR *folder, const char *name) {
    char target[64] = "";
    return gpu_is_usable() && readlinkat(dirfd(folder), name, target, sizeof target - 1) > 0 &&
           strstr(target, "standin-context");
}

static long count_descriptors(pid_t pid) {
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/fd", pid);
    DIR *folder = opendir(path);
    CHECK(folder);
    long count = 0;
    for (const struct dirent *entry; (entry = readdir(folder));)
        count += pid != getpid() || !is_context(folder, entry->d_name);
    closedir(folder);
    return count;
}

static tensord_stats *stats_of(tensord_store *client) {
    tensord_stats *stats = NULL;
    if (!tensord_get_stats(client, &stats) || (client != observer && client->failure)) return stats;
    problem("the daemon gives no statistics: %s", tensord_error());
}

static struct figures take_figures(void) {
    pthread_mutex_lock(&observer->lock);
    shelf_clear(observer);
    pthread_mutex_unlock(&observer->lock);
    tensord_stats *stats = stats_of(observer);
    struct figures now = {.used_bytes = stats->used_bytes,
                          .gpu_bytes = stats->gpu_count ? stats->gpus->used_bytes : 0,
                          .blocks = stats->blocks,
                          .clients = (long)stats->client_count,
                          .waiting = stats->waiting};
    faulty_free(stats);
    now.client_allocations = books->allocations;
    now.client_mapped_bytes = books->mapped_bytes;
    now.client_descriptors = count_descriptors(getpid());
    now.daemon_allocations = control->daemon.allocations;
    now.daemon_mapped_bytes = control->daemon.mapped_bytes;
    now.daemon_descriptors = count_descriptors(tensord_store_pid(observer));
    return now;
}

// Describes the figures that are not as they were.
static const char *leaks(void) {
    static char text[1024];
    struct figures now = take_figures();
    char *end = text;
#define COMPARE(name)                                                                              \
    if (now.name != start.name) end += sprintf(end, " %s %+ld", #name, now.name - start.name);
    FIGURES(COMPARE)
    return end == text ? NULL : text;
}

static int remove_entry(const char *path, const struct stat *file, int type, struct FTW *place) {
    (void)file, (void)type;
    return place->level ? remove(path) : 0;
}

static void empty_store_and_folder(void) {
    char **names = NULL;
    CHECK(!tensord_names(observer, &names));
    for (char **name = names; *name; name++) CHECK(!tensord_delete(observer, *name));
    faulty_free(names);
    CHECK(!nftw(".", remove_entry, 8, FTW_DEPTH | FTW_PHYS));
}

// Does whatever the daemon and the observer do only once, so that it does not count as a leak.
static void warm_up(bool has_gpu) {
    tensord_value *zero = NULL;
    tensord_value *stored = NULL;
    CHECK(!tensord_new(0, NULL, &zero) && !tensord_set_array(zero, KEY("x"), &NUMBER(0)));
    for (int at = 0; at <= has_gpu; at++) CHECK(!tensord_copy_to(observer, zero, at, &anchors[at]));
    CHECK(!tensord_put(observer, "zero", zero, &stored) && !tensord_save(stored, "zero"));
    tensord_free(stored);
    tensord_free(zero);
    empty_store_and_folder();
}

static void share_file(const char *variable, int fd) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", getpid(), fd);
    setenv(variable, path, true);
}

void world_open(bool has_gpu) {
    log_file = memfd_create("log", MFD_CLOEXEC);
    share_file(LOG_VARIABLE, log_file);
    violations = memfd_create("violations", MFD_CLOEXEC);
    share_file("STANDIN_LOG", violations);
    CHECK(!nftw(".", remove_entry, 8, FTW_DEPTH | FTW_PHYS));
    control->daemon = (struct books){0};
    setenv("TMPDIR", getenv(HOME_VARIABLE), true);
    setenv(LASTING_VARIABLE, "", true);
    if (tensord_launch(&(tensord_options){.memory = "1GiB", .gpu_memory = "512MiB"}, &observer))
        problem("cannot launch a daemon: %s", tensord_error());
    unsetenv(LASTING_VARIABLE);
    AUTO_FREE char *here = getcwd(NULL, 0);
    setenv("TMPDIR", here, true);
    warm_up(has_gpu);
    start = take_figures();
}

void world_close(void) {
    for (int at = 0; at < 2; at++) tensord_free(anchors[at]);
    tensord_close(observer);
    CHECK(!control->unclean_exits);
    world_clear_log();
}

bool world_is_spoiled(void) { return is_spoiled; }

tensord_store *world_begin_run(void) {
    tensord_store *client = NULL;
    if (tensord_connect(&(tensord_options){tensord_store_socket(observer)}, &client))
        problem("cannot connect: %s", tensord_error());
    return client;
}

// The newest connection comes last. A fork that could not be announced keeps holds until the end.
static bool has_holds(tensord_store *client) {
    tensord_stats *stats = client->frozen_epoch ? NULL : stats_of(client);
    bool has = stats && stats->client_count > 1 && stats->clients[1].holds;
    faulty_free(stats);
    return has;
}

void world_await_releases(tensord_store *client) {
    AWAIT(!has_holds(client), "the connection still has holds");
}

void world_await_hang_up(void) {
    for (long naps = 0; naps < SHORT_NAPS; world_nap(naps++))
        if (count_descriptors(tensord_store_pid(observer)) <= start.daemon_descriptors) return;
}

// A daemon that was started for a connection that then failed would wait a while for another.
static void end_guest(void) {
    pid_t guest = atomic_exchange(&control->guest, 0);
    int status = 0;
    if (!guest || waitpid(guest, &status, WNOHANG)) {
        CHECK(!WIFSIGNALED(status));
        return;
    }
    kill(guest, SIGTERM);
    CHECK(waitpid(guest, &status, 0) == guest);
    CHECK(!WIFSIGNALED(status) || WTERMSIG(status) == SIGTERM);
}

void world_end_run(void) {
    end_guest();
    empty_store_and_folder();
    const char *log = world_log();
    is_spoiled = strstr(log, "so its holds stay") || (device && strstr(log, "no longer serving"));
    const char *leaked = NULL;
    AWAIT(is_spoiled || !(leaked = leaks()), "a leak:%s", leaked);
    if (control->unclean_exits) problem("a daemon has crashed, or has leaked");
    world_clear_log();
}
