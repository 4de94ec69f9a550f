#include "daemon/activation.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { FIRST_PASSED_FD = 3 };
static const char our_name[] = "tensord"; // the socket units' FileDescriptorName

int64_t environment_number(const char *name) {
    const char *text = getenv(name);
    if (!text || !isdigit((unsigned char)*text)) return -1;
    char *end = NULL;
    int64_t number = strtoll(text, &end, 10);
    return *end ? -1 : number;
}

// A second socket of ours would never be served, and its clients would wait for good.
static tensord_status find_named(int64_t count, int *socket) {
    int found = 0;
    const char *name = getenv("LISTEN_FDNAMES");
    for (int at = 0; name && at < count; at++) {
        size_t length = strcspn(name, ":");
        if (length == strlen(our_name) && strncmp(name, our_name, length) == 0) {
            *socket = FIRST_PASSED_FD + at;
            found++;
        }
        name = name[length] ? name + length + 1 : NULL;
    }
    if (found == 1) return TENSORD_OK;
    return FAIL(TENSORD_E_VALUE,
                "%" PRId64 " sockets were passed, so exactly one must be named %s, and %d are",
                count, our_name, found);
}

static int read_option(int socket, int option, int *value) {
    return getsockopt(socket, SOL_SOCKET, option, value, &(socklen_t){sizeof *value});
}

tensord_status activation_take(int *socket, char path[SOCKET_PATH_BYTES]) {
    int64_t count = environment_number("LISTEN_FDS");
    if (environment_number("LISTEN_PID") != getpid() || count < 1) return TENSORD_OK;
    int fd = FIRST_PASSED_FD;
    if (count > 1) TRY(find_named(count, &fd));
    struct sockaddr_un address = {0};
    int type = 0;
    int listens = 0;
    if ((getsockname(fd, (struct sockaddr *)&address, &(socklen_t){sizeof address}) ||
         read_option(fd, SO_TYPE, &type) || read_option(fd, SO_ACCEPTCONN, &listens)) &&
        errno != ENOTSOCK && errno != EBADF)
        return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot examine descriptor %d", fd);
    if (address.sun_family != AF_UNIX || !*address.sun_path || type != SOCK_STREAM || !listens)
        return FAIL(TENSORD_E_VALUE,
                    "descriptor %d is not a listening Unix stream socket with a path; the socket "
                    "unit needs ListenStream=/PATH and Accept=no",
                    fd);
    fcntl(fd, F_SETFD, FD_CLOEXEC); // the CUDA driver may start helper programs
    snprintf(path, SOCKET_PATH_BYTES, "%.*s", SOCKET_PATH_BYTES - 1, address.sun_path);
    *socket = fd;
    return TENSORD_OK;
}
