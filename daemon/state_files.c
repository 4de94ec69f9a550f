#include "daemon/state_files.h"

#include <inttypes.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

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

void listing_free(struct listing *listing) {
    for (int at = 0; at < listing->count; at++) free(listing->entries[at]);
    free(listing->entries);
    *listing = (struct listing){0};
}

static tensord_status list_files(int folder, struct listing *listing) {
    listing->count = scandirat(folder, ".", &listing->entries, is_state_file, alphasort);
    return listing->count < 0 ? FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot list it") : TENSORD_OK;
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

tensord_status state_files_list_unnamed(struct server *server, struct listing *listing) {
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

void keeping_free(struct keeping *keeping) {
    frozen_release(&keeping->frozen, NULL);
    record_unref(keeping->record);
    replacement_close(&keeping->file);
}

tensord_status keeping_begin(struct server *server, struct record *record,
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

// Hashing is many times quicker than writing, and spares the disk a dataset at rest.
tensord_status keeping_write(const struct server *server, struct keeping *keeping,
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

tensord_status keeping_commit(struct keeping *keeping) {
    return keeping->file.fd < 0 ? TENSORD_OK : replacement_commit(&keeping->file);
}

void keeping_succeeded(const struct keeping *keeping) {
    keeping->record->saved_changes = keeping->changes;
    keeping->record->kept_digest = keeping->digest;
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

tensord_status state_files_load(struct server *server, const char *path) {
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
