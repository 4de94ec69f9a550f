#include "client/c/trust.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "proto/endpoint.h"

enum { MAX_LINKS = 8 };

// Follows a path as the kernel does, since a link on the way can be planted as well as a socket.
struct walk {
    uid_t daemon;
    int links;
    char folder[PATH_MAX]; // reached so far, without links; empty for the root
};

static bool is_ours_or_roots(const struct stat *file) {
    return file->st_uid == geteuid() || file->st_uid == 0;
}

// The daemon's user may own a folder on the way, but only one that it was given: in a folder that
// is open to others, such as /tmp, it could have taken the name like any stranger.
static tensord_status check_step(const struct walk *walk, const char *path, struct stat *entry) {
    const char *name = *walk->folder ? walk->folder : "/";
    struct stat folder;
    if (lstat(name, &folder) || lstat(path, entry))
        return FAIL_ERRNO(TENSORD_E_DENIED, "cannot examine %s", QUOTED(path));
    if (!is_ours_or_roots(&folder) && folder.st_uid != walk->daemon)
        return FAIL(TENSORD_E_DENIED, "%s belongs to user %u", QUOTED(name), folder.st_uid);
    bool is_open = folder.st_mode & (S_IWGRP | S_IWOTH);
    bool may_be_hard_link = !S_ISDIR(entry->st_mode) && entry->st_nlink > 1;
    if (is_open && (!(folder.st_mode & S_ISVTX) || !is_ours_or_roots(entry) || may_be_hard_link))
        return FAIL(TENSORD_E_DENIED, "others can write to %s", QUOTED(name));
    return TENSORD_OK;
}

static tensord_status follow(struct walk *walk, const char *path) {
    if (*path == '/') *walk->folder = '\0';
    for (int length; *(path += strspn(path, "/")); path += length) {
        length = (int)strcspn(path, "/");
        char next[PATH_MAX];
        if (snprintf(next, sizeof next, "%s/%.*s", walk->folder, length, path) >= PATH_MAX)
            return FAIL(TENSORD_E_DENIED, "the path is too long to examine");
        struct stat entry;
        TRY(check_step(walk, next, &entry));
        if (!S_ISLNK(entry.st_mode)) {
            stpcpy(walk->folder, next);
            continue;
        }
        char target[PATH_MAX] = "";
        if (++walk->links > MAX_LINKS || readlink(next, target, sizeof target - 1) < 0)
            return FAIL(TENSORD_E_DENIED, "cannot follow the link %s", QUOTED(next));
        TRY(follow(walk, target));
    }
    return TENSORD_OK;
}

static tensord_status check_path(uid_t daemon, const char *path) {
    struct walk walk = {.daemon = daemon};
    if (*path != '/') {
        AUTO_FREE char *start = getcwd(NULL, 0);
        if (!start) return FAIL_ERRNO(TENSORD_E_DENIED, "cannot examine the working folder");
        TRY(follow(&walk, start));
    }
    return follow(&walk, path);
}

// The peer is whoever called listen(), which for a system unit is root and not the daemon's user.
tensord_status trust_daemon(int socket, const char *path) {
    struct ucred peer;
    TRY(endpoint_peer(socket, path, &peer));
    if (peer.uid == geteuid() || !check_path(peer.uid, path)) return TENSORD_OK;
    return FAIL(TENSORD_E_DENIED,
                "the two ends of %s run as different users, %u and %u, and a stranger could have "
                "put it there: %s",
                QUOTED(path), geteuid(), peer.uid, error_message());
}
