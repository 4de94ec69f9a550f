#include "proto/endpoint.h"

#include <ctype.h>
#include <errno.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_JOB_ID = 24, MAX_TEMPORARY = SOCKET_PATH_BYTES - MAX_JOB_ID - 32 };

tensord_status endpoint_address(const char *path, struct sockaddr_un *address) {
    size_t length = strlen(path);
    if (!length || length >= SOCKET_PATH_BYTES)
        return FAIL(TENSORD_E_VALUE, "the socket path %s must have 1 to %d bytes", QUOTED(path),
                    SOCKET_PATH_BYTES - 1);
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    memcpy(address->sun_path, path, length);
    return TENSORD_OK;
}

// Not XDG_RUNTIME_DIR: it goes at logout, and batch jobs inherit its name without the folder.
// A passing failure of the check must not send one process to another daemon than the rest.
static const char *temporary_folder(void) {
    const char *folder = getenv("TMPDIR");
    bool usable = folder && folder[0] == '/' && strlen(folder) <= MAX_TEMPORARY &&
                  (access(folder, W_OK | X_OK) == 0 || errno == ENOMEM || errno == EIO);
    return usable ? folder : "/tmp";
}

static const char *job_id(void) {
    static const char *const variables[] = {"SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", NULL};
    for (const char *const *variable = variables; *variable; variable++) {
        const char *id = getenv(*variable);
        if (id && *id) return id;
    }
    return NULL;
}

tensord_status endpoint_default(char path[SOCKET_PATH_BYTES]) {
    int length = snprintf(path, SOCKET_PATH_BYTES, "%s/tensord-%u", temporary_folder(), geteuid());
    struct stat folder;
    if ((mkdir(path, 0700) && errno != EEXIST) || lstat(path, &folder))
        return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot create the folder %s", QUOTED(path));
    if (!S_ISDIR(folder.st_mode) || folder.st_uid != geteuid() || folder.st_mode & 077)
        return FAIL(TENSORD_E_DENIED,
                    "%s is not a folder that only this user has; remove it, or name a socket",
                    QUOTED(path));
    const char *job = job_id();
    char *name = path + length + 1;
    snprintf(name - 1, (size_t)(SOCKET_PATH_BYTES - length), "/%s%.*s.sock", job ? "job-" : "",
             MAX_JOB_ID, job ? job : "default");
    for (; *name; name++)
        if (!isalnum((unsigned char)*name) && !strchr(".-", *name)) *name = '_';
    return TENSORD_OK;
}

tensord_status endpoint_private(char path[SOCKET_PATH_BYTES]) {
    int length = snprintf(path, SOCKET_PATH_BYTES, "%s/tensord-XXXXXX", temporary_folder());
    if (!mkdtemp(path))
        return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot create a folder like %s", QUOTED(path));
    snprintf(path + length, (size_t)(SOCKET_PATH_BYTES - length), "/socket");
    return TENSORD_OK;
}

struct lock_path endpoint_lock_path(const char *path) {
    struct lock_path lock;
    snprintf(lock.chars, sizeof lock.chars, "%s.lock", path);
    return lock;
}

void endpoint_remove_private(const char *path) {
    struct lock_path lock = endpoint_lock_path(path);
    unlink(path);
    unlink(lock.chars);
    rmdir(dirname(lock.chars));
}

tensord_status endpoint_peer(int socket, const char *path, struct ucred *peer) {
    if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, peer, &(socklen_t){sizeof *peer}))
        return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot identify the other end of %s", QUOTED(path));
    return TENSORD_OK;
}
