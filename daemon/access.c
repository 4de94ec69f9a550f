#include "daemon/access.h"

#include <ctype.h>
#include <errno.h>
#include <grp.h>
#include <unistd.h>

#include "proto/endpoint.h"

tensord_status access_parse_group(const char *text, gid_t *group) {
    errno = 0;
    const struct group *named = getgrnam(text);
    bool is_unknown = errno == EIO || errno == ENOMEM || errno == EMFILE || errno == ENFILE;
    if (!named && is_unknown && !isdigit((unsigned char)*text))
        return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot look up the group %s", QUOTED(text));
    char *end = NULL;
    unsigned long long number = named ? named->gr_gid : strtoull(text, &end, 10);
    if (number >= NO_GROUP || (!named && (*end || !isdigit((unsigned char)*text))))
        return FAIL(TENSORD_E_VALUE, "there is no group %s", QUOTED(text));
    *group = (gid_t)number;
    return TENSORD_OK;
}

// Asks the kernel rather than the group database, which may be across a network.
static bool has_supplementary_group(int socket, gid_t group) {
    socklen_t size = 0;
    if (!getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, NULL, &size) || errno != ERANGE)
        return false;
    AUTO_FREE gid_t *groups = malloc(size);
    if (!groups || getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, groups, &size)) return false;
    for (size_t at = 0; at < size / sizeof *groups; at++)
        if (groups[at] == group) return true;
    return false;
}

tensord_status access_check(int socket, const char *path, gid_t group, pid_t *pid) {
    struct ucred peer;
    TRY(endpoint_peer(socket, path, &peer));
    *pid = peer.pid;
    if (peer.uid == geteuid()) return TENSORD_OK;
    if (group == NO_GROUP)
        return FAIL(TENSORD_E_DENIED,
                    "the two ends of %s run as different users, %u and %u, and the daemon was "
                    "started without --allow-group",
                    QUOTED(path), geteuid(), peer.uid);
    if (peer.gid == group || has_supplementary_group(socket, group)) return TENSORD_OK;
    return FAIL(TENSORD_E_DENIED,
                "%s is for user %u and group %u, and pid %d of user %u is neither", QUOTED(path),
                geteuid(), group, peer.pid, peer.uid);
}
