#include "daemon/state.h"

#include <inttypes.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "daemon/snapshots.h"
#include "snapshot/replace.h"

enum { HASH_DIGITS = 32 };
static const char suffix[] = ".tensord";

// A name may be any text, so a file goes by its hash. The name itself is in the file.
struct file_name {
    char chars[HASH_DIGITS + sizeof suffix];
};

static struct file_name file_name_of(const char *name) {
    XXH128_hash_t hash = XXH3_128bits(name, strlen(name));
    struct file_name file;
    snprintf(file.chars, sizeof file.chars, "%016" PRIx64 "%016" PRIx64 "%s", hash.high64,
             hash.low64, suffix);
    return file;
}

static int is_state_file(const struct dirent *entry) {
    return strspn(entry->d_name, "0123456789abcdef") == HASH_DIGITS &&
           strcmp(entry->d_name + HASH_DIGITS, suffix) == 0;
}

static void listing_free(struct listing *listing) {
    for (int at = 0; at < listing->count; at++) free(listing->entries[at]);
    free(listing->entries);
    *listing = (struct listing){0};
}

static tensord_status list_files(int folder, struct listing *listing) {
    listing->count = scandirat(folder, ".", &listing->entries, is_state_file, alphasort);
    return listing->count < 0 ? FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot list it") : TENSORD_OK;
}

// One record on its way to its file.
struct keeping {
    struct frozen frozen;
    struct record *record;
    uint64_t changes, digest;
    bool may_be_same; // nothing has changed it, unless a program has stored into its arrays
    struct replacement file;
};

static void keeping_free(struct keeping *keeping) {
    frozen_release(&keeping->frozen, NULL);
    record_unref(keeping->record);
    replacement_close(&keeping->file);
}

// Gives STATUS_DEFER if it is not to be kept, and then drops the name's earlier file.
static tensord_status keeping_begin(struct server *server, struct record *record,
                                    struct keeping *keeping) {
    *keeping = (struct keeping){.record = record_ref(record), .file = NO_REPLACEMENT};
    TRY(record_freeze(record, &keeping->frozen));
    keeping->changes = keeping->frozen.changes;
    keeping->digest = record->kept_digest;
    keeping->may_be_same = record->kept_digest && record->saved_changes == keeping->changes;
    if (!image_is_on_gpu(&keeping->frozen.image)) return TENSORD_OK;
    unlinkat(server->state.folder, file_name_of(record->name).chars, 0);
    record->kept_digest = 0;
    return STATUS_DEFER;
}

// On any thread. Hashing is many times quicker than writing, and spares the disk a dataset at rest.
static tensord_status keeping_write(const struct server *server, struct keeping *keeping,
                                    struct runner *runner) {
    const struct image *image = &keeping->frozen.image;
    struct file_name name = file_name_of(image->name);
    uint64_t digest = 0;
    if (keeping->may_be_same && !faccessat(server->state.folder, name.chars, F_OK, 0)) {
        TRY(image_write(image, -1, runner, &digest));
        if (digest == keeping->digest) return TENSORD_OK;
    }
    AUTO_FREE char *path = NULL;
    if (asprintf(&path, "%s/%s", server->state.path, name.chars) < 0) {
        path = NULL;
        return FAIL_NOMEM();
    }
    TRY(replacement_open(&keeping->file, path, 0600));
    return image_write(image, keeping->file.fd, runner, &keeping->digest);
}

static tensord_status keeping_commit(struct keeping *keeping) {
    return keeping->file.fd < 0 ? TENSORD_OK : replacement_commit(&keeping->file);
}

static void keeping_succeeded(const struct keeping *keeping) {
    keeping->record->saved_changes = keeping->changes;
    keeping->record->kept_digest = keeping->digest;
}

static void report(struct server *server, const struct record *record, const char *message) {
    server->state.failed_saves++;
    log_error("cannot save %s in %s: %s", QUOTED(record->name), QUOTED(server->state.path),
              message);
}

struct sweep {
    const struct listing *listing;
    bool *is_named;
};

static int by_file_name(const void *name, const void *entry) {
    return strcoll(name, (*(struct dirent *const *)entry)->d_name);
}

static void mark_named(struct record *record, void *context) {
    struct sweep *sweep = context;
    struct dirent **found =
        bsearch(file_name_of(record->name).chars, sweep->listing->entries,
                (size_t)sweep->listing->count, sizeof(struct dirent *), by_file_name);
    if (found) sweep->is_named[found - sweep->listing->entries] = true;
}

static tensord_status list_unnamed(struct server *server, struct listing *listing) {
    listing_free(listing);
    TRY(list_files(server->state.folder, listing));
    if (!listing->count) return TENSORD_OK;
    AUTO_FREE bool *is_named = calloc((size_t)listing->count, sizeof(bool));
    if (!is_named) return FAIL_NOMEM();
    catalog_each(&server->catalog, mark_named, &(struct sweep){listing, is_named});
    int kept = 0;
    for (int at = 0; at < listing->count; at++) {
        if (is_named[at]) free(listing->entries[at]);
        else listing->entries[kept++] = listing->entries[at];
    }
    listing->count = kept;
    return TENSORD_OK;
}

// A file that stays would bring a deleted name back at the next start.
static void report_folder(struct state *state) {
    state->failed_saves++;
    log_error("cannot bring %s up to date: %s", QUOTED(state->path), error_message());
}

static void end_round(struct state *state) {
    for (int at = 0; at < state->unnamed.count && state->failed_saves == state->failed_before; at++)
        if (unlinkat(state->folder, state->unnamed.entries[at]->d_name, 0) && errno != ENOENT) {
            error_set_errno("cannot remove %s", state->unnamed.entries[at]->d_name);
            report_folder(state);
        }
    state->last_round_failed = state->failed_saves != state->failed_before;
    state->rounds_ended = state->rounds_begun;
}

// A round saves one record at a time, each in two tasks, so that writers do not wait for the disk.

static void continue_round(struct server *server);

static tensord_status run_write(struct task *task, int64_t allowance, struct runner *runner) {
    (void)allowance;
    return keeping_write(task->server, task->work, runner);
}

static tensord_status run_commit(struct task *task, int64_t allowance, struct runner *runner) {
    (void)allowance, (void)runner;
    return keeping_commit(task->work);
}

static tensord_status finish_commit(struct task *task, struct request *request) {
    (void)request;
    keeping_succeeded(task->work);
    return TENSORD_OK;
}

static void release_keeping(struct task *task) {
    struct keeping *keeping = task->work;
    bool goes_on = keeping->record; // or else a second task has taken it over
    if (task->status) report(task->server, keeping->record, task_failure(task));
    keeping_free(keeping);
    if (goes_on) continue_round(task->server);
}

static tensord_status finish_write(struct task *task, struct request *request) {
    (void)request;
    static const struct task_kind kind = {run_commit, finish_commit, release_keeping,
                                          .uses_files = true};
    struct keeping *keeping = task->work;
    struct task *second = task_new(task->server, &kind, sizeof *keeping);
    if (!second) {
        report(task->server, keeping->record, "out of heap memory");
        return TENSORD_OK;
    }
    if (keeping->file.fd >= 0) keeping->record->kept_digest = 0; // unknown until it is committed
    frozen_release(&keeping->frozen, NULL);
    *(struct keeping *)second->work = *keeping;
    *keeping = (struct keeping){.file = NO_REPLACEMENT};
    task_submit(second, TENSORD_OK);
    return TENSORD_OK;
}

static void save_next(uv_timer_t *timer);

static void continue_round(struct server *server) {
    uv_timer_start(&server->state.timer, save_next, 0, 0);
}

static void add_to_round(struct record *record, void *context) {
    struct state *state = context;
    state->round[state->round_left++] = record_ref(record);
}

static void begin_round(struct server *server) {
    struct state *state = &server->state;
    while (state->round_left) record_unref(state->round[--state->round_left]);
    state->rounds_begun++;
    state->failed_before = state->failed_saves;
    if (list_unnamed(server, &state->unnamed)) report_folder(state);
    free(state->round);
    if ((state->round = calloc((size_t)server->catalog.count + 1, sizeof(struct record *)))) {
        catalog_each(&server->catalog, add_to_round, state);
    } else {
        error_set("out of heap memory");
        report_folder(state);
    }
}

static void start_round(uv_timer_t *timer) {
    begin_round(timer->loop->data);
    save_next(timer);
}

static void await_round(struct server *server) {
    struct state *state = &server->state;
    uint64_t seconds =
        state->wanted_round > state->rounds_ended ? 0 : (uint64_t)server->options.save_seconds;
    uv_timer_start(&state->timer, start_round, 1000 * seconds, 0);
}

uint64_t state_hurry(struct server *server) {
    struct state *state = &server->state;
    state->wanted_round = state->rounds_begun + 1;
    if (state->rounds_ended == state->rounds_begun) await_round(server);
    return state->wanted_round;
}

// A name that has gone since the round began is saved all the same, since it may have been renamed.
static void save_next(uv_timer_t *timer) {
    static const struct task_kind kind = {run_write, finish_write, release_keeping,
                                          .uses_files = true};
    struct server *server = timer->loop->data;
    struct state *state = &server->state;
    struct task *task = state->round_left ? task_new(server, &kind, sizeof(struct keeping)) : NULL;
    if (!task) {
        if (state->round_left)
            report(server, state->round[state->round_left - 1], "out of heap memory");
        end_round(state);
        waitlist_stir(server, &state->waiting);
        await_round(server);
        return;
    }
    struct record *listed = state->round[--state->round_left];
    struct record *current = catalog_find(&server->catalog, listed->name);
    struct keeping *keeping = task->work;
    tensord_status status = keeping_begin(server, current ? current : listed, keeping);
    if (!status) status = task_read_image(task, &keeping->frozen.image);
    if (status && status != STATUS_DEFER) report(server, listed, error_message());
    record_unref(listed);
    task_submit(task, status);
}

static tensord_status keep_now(struct server *server, struct record *record) {
    CLEANUP(keeping_free) struct keeping keeping;
    tensord_status status = keeping_begin(server, record, &keeping);
    if (status == STATUS_DEFER)
        log_warning("%s is on a GPU, and so is not saved", QUOTED(record->name));
    if (status) return status == STATUS_DEFER ? TENSORD_OK : status;
    TRY(keeping_write(server, &keeping, &transient_threads));
    return keeping_commit(&keeping);
}

static tensord_status save_all(struct server *server) {
    struct state *state = &server->state;
    int64_t failures = 0;
    begin_round(server);
    while (state->round_left) {
        struct record *record = state->round[--state->round_left];
        tensord_status status = keep_now(server, record);
        if (status) report(server, record, error_message());
        failures += status != TENSORD_OK;
        record_unref(record);
    }
    end_round(state);
    if (!state->last_round_failed) return TENSORD_OK;
    if (!failures) return FAIL(TENSORD_E_SYSTEM, "its state folder is not up to date");
    return FAIL(TENSORD_E_SYSTEM, "%" PRId64 " of %" PRId64 " names could not be saved", failures,
                server->catalog.count);
}

tensord_status state_close(struct server *server) {
    struct state *state = &server->state;
    tensord_status status = state->path ? save_all(server) : TENSORD_OK;
    free(state->round);
    listing_free(&state->unnamed);
    if (state->folder >= 0) close(state->folder);
    return status;
}

static tensord_status reserve(void *server, int device, int count, const int64_t *sizes,
                              struct storage **blocks) {
    if (device)
        return FAIL(TENSORD_E_VALUE, "it holds data of a GPU, which only a client can load");
    tensord_status status = pool_allocate(((struct server *)server)->pools[TENSORD_CPU], count,
                                          sizes, &transient_threads, blocks);
    if (status) memset(blocks, 0, (size_t)count * sizeof(struct storage *));
    return status;
}

static tensord_status load_file(struct server *server, const char *file) {
    int fd = openat(server->state.folder, file, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0) return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot open it");
    AUTO_IMAGE struct image image = {0};
    CLEANUP(thawed_free) struct thawed thawed = {0};
    uint64_t digest = 0;
    tensord_status status =
        image_read(fd,
                   &(struct image_reading){reserve, .context = server, &transient_threads,
                                           .is_in_daemon = true},
                   &image, &digest);
    close(fd);
    if (status)
        return image.name
                   ? FAIL(status, "%s, which it holds: %s", QUOTED(image.name), error_message())
                   : status;
    if (strcmp(file, file_name_of(image.name).chars) != 0)
        return FAIL(TENSORD_E_VALUE, "it holds %s, whose file has another name",
                    QUOTED(image.name));
    struct record *record = NULL;
    TRY(image_thaw(server, &image, &thawed));
    TRY(record_from(server, image.name, image.tag, &thawed, &record));
    record->kept_digest = digest;
    status = catalog_put(&server->catalog, record);
    record_unref(record);
    return status;
}

static int is_partial_file(const struct dirent *entry) { return is_temporary(entry->d_name); }

// A daemon that is killed leaves one where files cannot be without a name, as on NFS.
static void remove_partial_files(int folder) {
    CLEANUP(listing_free) struct listing listing = {0};
    listing.count = scandirat(folder, ".", &listing.entries, is_partial_file, NULL);
    for (int at = 0; at < listing.count; at++) unlinkat(folder, listing.entries[at]->d_name, 0);
}

static tensord_status make_folders(const char *path) {
    AUTO_FREE char *start = strdup(path);
    if (!start) return FAIL_NOMEM();
    for (char *slash = start; (slash = strchr(slash, '/')); *slash++ = '/') {
        *slash = '\0';
        mkdir(start, 0700); // a failure that matters shows below
    }
    return mkdir(path, 0700) && errno != EEXIST ? FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot create it")
                                                : TENSORD_OK;
}

static tensord_status load_all(struct server *server, const char *path) {
    struct state *state = &server->state;
    TRY(make_folders(path));
    state->folder = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (state->folder < 0 || faccessat(state->folder, ".", W_OK, AT_EACCESS))
        return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot write there");
    struct stat folder;
    if (fstat(state->folder, &folder)) return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot examine it");
    if (folder.st_mode & S_IWOTH)
        return FAIL(TENSORD_E_DENIED,
                    "anyone may write to it, and so put data in the store; run chmod o-w on it");
    if (flock(state->folder, LOCK_EX | LOCK_NB) && errno == EWOULDBLOCK)
        return FAIL(TENSORD_E_CONFLICT, "another daemon is using it");
    remove_partial_files(state->folder);
    CLEANUP(listing_free) struct listing listing = {0};
    TRY(list_files(state->folder, &listing));
    for (int at = 0; at < listing.count; at++) {
        const char *file = listing.entries[at]->d_name;
        tensord_status status = load_file(server, file);
        if (status)
            return FAIL(status, "cannot load %s: %s; %smove the file elsewhere to start without it",
                        file, error_message(),
                        status == TENSORD_E_FULL ? "raise --memory, or " : "");
    }
    if (listing.count)
        log_line("loaded %d name%s from %s", listing.count, listing.count == 1 ? "" : "s",
                 QUOTED(path));
    return TENSORD_OK;
}

tensord_status state_open(struct server *server) {
    const char *path = server->options.state_dir;
    if (!path) return TENSORD_OK;
    tensord_status status = load_all(server, path);
    if (status) return FAIL(status, "the state folder %s: %s", QUOTED(path), error_message());
    server->state.path = path;
    uv_timer_init(&server->loop, &server->state.timer);
    await_round(server);
    return TENSORD_OK;
}
