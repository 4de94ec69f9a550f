#include "snapshot/replace.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "snapshot/format.h"

#define TEMPORARY_NAME ".tensord-%016" PRIx64 ".partial"

// If somebody has removed the open file, its usual name may by now be that of another writer's.
static bool has_lost_usual_name(const struct replacement *replacement, int fd) {
    struct stat held;
    struct stat named;
    return !fstat(fd, &held) &&
           !fstatat(replacement->folder, replacement->usual, &named, AT_SYMLINK_NOFOLLOW) &&
           held.st_ino != named.st_ino;
}

static bool has_lost_temporary(const struct replacement *replacement) {
    return strcmp(replacement->temporary, replacement->usual) == 0 &&
           has_lost_usual_name(replacement, replacement->fd);
}

void replacement_close(struct replacement *replacement) {
    if (*replacement->temporary && !has_lost_temporary(replacement))
        unlinkat(replacement->folder, replacement->temporary, 0);
    if (replacement->fd >= 0) close(replacement->fd);
    if (replacement->folder >= 0) close(replacement->folder);
    *replacement = NO_REPLACEMENT;
}

static tensord_status choose_temporary(struct replacement *replacement) {
    uint64_t number = 0;
    if (getentropy(&number, sizeof number))
        return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot get random bytes");
    snprintf(replacement->temporary, sizeof replacement->temporary, TEMPORARY_NAME, number);
    return TENSORD_OK;
}

bool is_temporary(const char *name) {
    return fnmatch(".tensord-????????????????.partial", name, 0) == 0;
}

// Only the holder of its lock removes or renames the file that has a usual name. Returns 0 for that
// holder, EWOULDBLOCK if somebody else came first, or another error.
static int seize(const struct replacement *replacement, int fd) {
    struct stat held;
    struct stat named;
    if (flock(fd, LOCK_EX | LOCK_NB) || fstat(fd, &held) ||
        fstatat(replacement->folder, replacement->usual, &named, AT_SYMLINK_NOFOLLOW))
        return errno == ENOENT ? EWOULDBLOCK : errno;
    return held.st_ino == named.st_ino ? 0 : EWOULDBLOCK;
}

// The host is part of the name, since on some shared file systems a lock does not reach others.
static void vacate_usual_name(struct replacement *replacement) {
    struct utsname host = {0};
    uname(&host);
    snprintf(replacement->usual, sizeof replacement->usual, TEMPORARY_NAME,
             hash_of(replacement->name, (int64_t)strlen(replacement->name)) ^
                 hash_of(host.nodename, (int64_t)strlen(host.nodename)));
    // NFS locks a file only if it is open for writing, but one that was to replace a read-only file
    // is read-only too.
    enum { FLAGS = O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC };
    int left = openat(replacement->folder, replacement->usual, O_WRONLY | FLAGS);
    if (left < 0 && errno == EACCES)
        left = openat(replacement->folder, replacement->usual, O_RDONLY | FLAGS);
    if (left < 0) return;
    if (!seize(replacement, left)) unlinkat(replacement->folder, replacement->usual, 0);
    close(left);
}

static tensord_status create_named(struct replacement *replacement, unsigned mode) {
    enum { FLAGS = O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC };
    int fd = openat(replacement->folder, replacement->usual, FLAGS, mode);
    int refusal = fd < 0 ? EWOULDBLOCK : seize(replacement, fd);
    if (!refusal) {
        replacement->fd = fd;
        stpcpy(replacement->temporary, replacement->usual);
        return TENSORD_OK;
    }
    bool stays = refusal == EWOULDBLOCK || has_lost_usual_name(replacement, fd);
    if (fd >= 0) close(fd);
    if (!stays) unlinkat(replacement->folder, replacement->usual, 0); // no locks here
    TRY(choose_temporary(replacement));
    replacement->fd = openat(replacement->folder, replacement->temporary, FLAGS, mode);
    return TENSORD_OK;
}

static tensord_status open_folder(struct replacement *replacement, char *path) {
    char *slash = strrchr(path, '/');
    const char *name = slash ? slash + 1 : path;
    if (!*name || strlen(name) > NAME_MAX)
        return FAIL(TENSORD_E_VALUE, "that cannot be a file's name");
    stpcpy(replacement->name, name);
    if (slash) slash[1] = '\0';
    replacement->folder = open(slash ? path : ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    return replacement->folder < 0 ? FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot open its folder")
                                   : TENSORD_OK;
}

// Unlike realpath, also to a file that is yet to be made.
static tensord_status follow_links(const char *path, char target[PATH_MAX]) {
    enum { MOST_LINKS = 40 };
    char link[PATH_MAX];
    ssize_t length = (ssize_t)strlen(path);
    for (int links = 0, kept = 0; links < MOST_LINKS && kept + length < PATH_MAX; links++) {
        *(char *)mempcpy(target + kept, links ? link : path, (size_t)length) = '\0';
        length = readlink(target, link, sizeof link);
        if (length < 0 && (errno == EIO || errno == ENOMEM))
            return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot tell whether it is a link");
        if (length <= 0) return TENSORD_OK;
        const char *slash = strrchr(target, '/');
        kept = *link == '/' || !slash ? 0 : (int)(slash + 1 - target);
    }
    return FAIL(TENSORD_E_VALUE, "its path is too long, or its links go round in a circle");
}

// A file without a name leaves nothing behind if its writer is killed. NFS has no such files.
tensord_status replacement_open(struct replacement *replacement, const char *path, unsigned mode) {
    struct stat old;
    bool exists = !stat(path, &old);
    if (!exists && (errno == EIO || errno == ENOMEM))
        return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot tell whether it exists");
    if (exists && !S_ISREG(old.st_mode))
        return FAIL(TENSORD_E_VALUE, "it exists, and is not a regular file");
    char target[PATH_MAX];
    TRY(follow_links(path, target));
    TRY(open_folder(replacement, target));
    vacate_usual_name(replacement);
    replacement->fd = openat(replacement->folder, ".", O_TMPFILE | O_WRONLY | O_CLOEXEC, mode);
    if (replacement->fd < 0 && errno == EOPNOTSUPP) TRY(create_named(replacement, mode));
    if (replacement->fd < 0)
        return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot create a file in its folder");
    // Some file systems have no modes. Elsewhere a private file must not become a public one.
    if (exists && fchmod(replacement->fd, old.st_mode & 0777) && (errno == EIO || errno == ENOMEM))
        return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot give the new file the old one's mode");
    return TENSORD_OK;
}

static bool link_as(const struct replacement *replacement, const char *name) {
    char open_file[40];
    snprintf(open_file, sizeof open_file, "/proc/self/fd/%d", replacement->fd);
    return !linkat(AT_FDCWD, open_file, replacement->folder, name, AT_SYMLINK_FOLLOW);
}

// A link cannot replace a file, so only a first one gets its name at once.
static tensord_status give_name(struct replacement *replacement) {
    if (link_as(replacement, replacement->name)) return TENSORD_OK;
    if (!flock(replacement->fd, LOCK_EX | LOCK_NB) && link_as(replacement, replacement->usual)) {
        stpcpy(replacement->temporary, replacement->usual);
        return TENSORD_OK;
    }
    TRY(choose_temporary(replacement));
    if (link_as(replacement, replacement->temporary)) return TENSORD_OK;
    return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot give the new file a name");
}

tensord_status replacement_commit(struct replacement *replacement) {
    if (fsync(replacement->fd)) return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot write");
    if (has_lost_temporary(replacement))
        return FAIL(TENSORD_E_SYSTEM, "%s was removed while it was being written",
                    replacement->temporary);
    if (!*replacement->temporary) TRY(give_name(replacement));
    if (*replacement->temporary && renameat(replacement->folder, replacement->temporary,
                                            replacement->folder, replacement->name))
        return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot replace it");
    *replacement->temporary = '\0';
    // Some file systems cannot sync a folder, and then have no need to.
    if (fsync(replacement->folder) && errno != EINVAL)
        return FAIL_ERRNO(TENSORD_E_SYSTEM,
                          "it has been replaced, but its folder cannot be synced");
    return TENSORD_OK;
}
