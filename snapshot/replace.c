#include "snapshot/replace.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

void replacement_close(struct replacement *replacement) {
    if (*replacement->temporary) unlinkat(replacement->folder, replacement->temporary, 0);
    if (replacement->fd >= 0) close(replacement->fd);
    if (replacement->folder >= 0) close(replacement->folder);
    *replacement = NO_REPLACEMENT;
}

static tensord_status choose_temporary(struct replacement *replacement) {
    uint64_t number = 0;
    if (getentropy(&number, sizeof number))
        return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot get random bytes");
    snprintf(replacement->temporary, sizeof replacement->temporary,
             ".tensord-%016" PRIx64 ".partial", number);
    return TENSORD_OK;
}

bool is_temporary(const char *name) {
    return fnmatch(".tensord-????????????????.partial", name, 0) == 0;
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
        if ((length = readlink(target, link, sizeof link)) <= 0) return TENSORD_OK;
        const char *slash = strrchr(target, '/');
        kept = *link == '/' || !slash ? 0 : (int)(slash + 1 - target);
    }
    return FAIL(TENSORD_E_VALUE, "its path is too long, or its links go round in a circle");
}

// A file without a name leaves nothing behind if its writer is killed. NFS has no such files.
tensord_status replacement_open(struct replacement *replacement, const char *path, unsigned mode) {
    struct stat old;
    bool exists = !stat(path, &old);
    if (exists && !S_ISREG(old.st_mode))
        return FAIL(TENSORD_E_VALUE, "it exists, and is not a regular file");
    char target[PATH_MAX];
    TRY(follow_links(path, target));
    TRY(open_folder(replacement, target));
    replacement->fd = openat(replacement->folder, ".", O_TMPFILE | O_WRONLY | O_CLOEXEC, mode);
    if (replacement->fd < 0 && errno == EOPNOTSUPP) {
        TRY(choose_temporary(replacement));
        replacement->fd = openat(replacement->folder, replacement->temporary,
                                 O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, mode);
    }
    if (replacement->fd < 0)
        return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot create a file in its folder");
    if (exists) fchmod(replacement->fd, old.st_mode & 0777);
    return TENSORD_OK;
}

tensord_status replacement_commit(struct replacement *replacement) {
    if (fsync(replacement->fd)) return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot write");
    if (!*replacement->temporary) {
        char open_file[40];
        snprintf(open_file, sizeof open_file, "/proc/self/fd/%d", replacement->fd);
        TRY(choose_temporary(replacement));
        if (linkat(AT_FDCWD, open_file, replacement->folder, replacement->temporary,
                   AT_SYMLINK_FOLLOW))
            return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot give the new file a name");
    }
    if (renameat(replacement->folder, replacement->temporary, replacement->folder,
                 replacement->name))
        return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot replace it");
    *replacement->temporary = '\0';
    // Some file systems cannot sync a folder, and then have no need to.
    if (fsync(replacement->folder) && errno != EINVAL)
        return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot write its folder");
    return TENSORD_OK;
}
