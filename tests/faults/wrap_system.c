// Every system call that can fail, each with an error that it really gives.
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/faults/inject.h"

#define SYSTEM(error, ...) WRAP(SYSTEM, error, -1, __VA_ARGS__)
#define SOCKET(error, ...) WRAP(SOCKET, error, -1, __VA_ARGS__)
#define NUMBERED(error, ...) WRAP(SYSTEM, error, error, int, __VA_ARGS__)

// clang-format off
SYSTEM(EMFILE, int, accept4, (int fd, struct sockaddr *from, socklen_t *size, int flags), (fd, from, size, flags))
SYSTEM(ENOMEM, int, access, (const char *path, int mode), (path, mode))
SYSTEM(ENOSPC, int, bind, (int fd, const struct sockaddr *to, socklen_t size), (fd, to, size))
SYSTEM(ENOMEM, int, chdir, (const char *path), (path))
SYSTEM(ENOMEM, int, connect, (int fd, const struct sockaddr *to, socklen_t size), (fd, to, size))
SYSTEM(EIO, int, faccessat, (int fd, const char *path, int mode, int flags), (fd, path, mode, flags))
SYSTEM(ENOMEM, int, fallocate, (int fd, int mode, off_t at, off_t size), (fd, mode, at, size))
SYSTEM(EIO, int, fchmod, (int fd, mode_t mode), (fd, mode))
SYSTEM(ENOLCK, int, flock, (int fd, int how), (fd, how))
SYSTEM(ENOMEM, int, fstat, (int fd, struct stat *file), (fd, file))
SYSTEM(ENOMEM, int, fstatat, (int fd, const char *path, struct stat *file, int flags), (fd, path, file, flags))
SYSTEM(EFBIG, int, ftruncate, (int fd, off_t size), (fd, size))
SYSTEM(ENOBUFS, int, getpeername, (int fd, struct sockaddr *peer, socklen_t *size), (fd, peer, size))
SYSTEM(ENOSYS, int, getentropy, (void *bytes, size_t size), (bytes, size))
SYSTEM(EAGAIN, ssize_t, getrandom, (void *bytes, size_t size, unsigned flags), (bytes, size, flags))
SYSTEM(EPERM, int, getrlimit, (__rlimit_resource_t what, struct rlimit *limit), (what, limit))
SYSTEM(ENOBUFS, int, getsockname, (int fd, struct sockaddr *own, socklen_t *size), (fd, own, size))
SYSTEM(ENOBUFS, int, getsockopt, (int fd, int level, int name, void *value, socklen_t *size), (fd, level, name, value, size))
SYSTEM(EIO, int, lchown, (const char *path, uid_t user, gid_t group), (path, user, group))
SYSTEM(ENOSPC, int, linkat, (int at, const char *from, int fd, const char *to, int flags), (at, from, fd, to, flags))
SYSTEM(EADDRINUSE, int, listen, (int fd, int backlog), (fd, backlog))
SYSTEM(EIO, int, lstat, (const char *path, struct stat *file), (path, file))
SYSTEM(ENOMEM, int, madvise, (void *start, size_t size, int advice), (start, size, advice))
SYSTEM(EMFILE, int, memfd_create, (const char *name, unsigned flags), (name, flags))
SYSTEM(ENOSPC, int, mkdir, (const char *path, mode_t mode), (path, mode))
SYSTEM(EIO, ssize_t, pread, (int fd, void *bytes, size_t size, off_t at), (fd, bytes, size, at))
SYSTEM(ENOSPC, ssize_t, pwrite, (int fd, const void *bytes, size_t size, off_t at), (fd, bytes, size, at))
SYSTEM(ENOMEM, ssize_t, read, (int fd, void *bytes, size_t size), (fd, bytes, size))
SYSTEM(EIO, ssize_t, readlink, (const char *path, char *target, size_t size), (path, target, size))
SYSTEM(ENOSPC, int, renameat, (int at, const char *from, int fd, const char *to), (at, from, fd, to))
SYSTEM(EINVAL, int, sched_getaffinity, (pid_t pid, size_t size, cpu_set_t *cpus), (pid, size, cpus))
SYSTEM(EPERM, int, sched_setaffinity, (pid_t pid, size_t size, const cpu_set_t *cpus), (pid, size, cpus))
SYSTEM(EPERM, int, setrlimit, (__rlimit_resource_t what, const struct rlimit *limit), (what, limit))
SYSTEM(EMFILE, int, socket, (int family, int type, int protocol), (family, type, protocol))
SYSTEM(EMFILE, int, socketpair, (int family, int type, int protocol, int pair[2]), (family, type, protocol, pair))
SYSTEM(EIO, int, stat, (const char *path, struct stat *file), (path, file))
SYSTEM(EIO, int, sync_file_range, (int fd, off_t at, off_t size, unsigned flags), (fd, at, size, flags))
WRAP(SYSTEM, EIO, NULL, struct group *, getgrnam, (const char *name), (name))
WRAP(SYSTEM, ENOSPC, NULL, char *, mkdtemp, (char *pattern), (pattern))

NUMBERED(ENOMEM, posix_spawn_file_actions_adddup2, (posix_spawn_file_actions_t *files, int from, int to), (files, from, to))
NUMBERED(ENOMEM, posix_spawn_file_actions_addopen, (posix_spawn_file_actions_t *files, int fd, const char *path, int flags, mode_t mode), (files, fd, path, flags, mode))
NUMBERED(EAGAIN, posix_spawnp, (pid_t *child, const char *program, const posix_spawn_file_actions_t *files, const posix_spawnattr_t *options, char *const *words, char *const *variables), (child, program, files, options, words, variables))
NUMBERED(ENOMEM, pthread_atfork, (void (*before)(void), void (*parent)(void), void (*child)(void)), (before, parent, child))
NUMBERED(EAGAIN, pthread_create, (pthread_t *thread, const pthread_attr_t *options, void *(*run)(void *), void *argument), (thread, options, run, argument))
SYSTEM(ENOMEM, int, atexit, (void (*run)(void)), (run))

SOCKET(ENOMEM, int, poll, (struct pollfd *fds, nfds_t count, int timeout), (fds, count, timeout))
SOCKET(ENOMEM, int, ppoll, (struct pollfd *fds, nfds_t count, const struct timespec *timeout, const sigset_t *mask), (fds, count, timeout, mask))
SOCKET(ENOBUFS, ssize_t, sendmsg, (int fd, const struct msghdr *message, int flags), (fd, message, flags))
SOCKET(ENOBUFS, ssize_t, sendto, (int fd, const void *bytes, size_t size, int flags, const struct sockaddr *to, socklen_t length), (fd, bytes, size, flags, to, length))
// clang-format on

FORTIFIED(poll);
FORTIFIED(ppoll);
FORTIFIED(pread);
FORTIFIED(read);
FORTIFIED(readlink);

// No test cuts the power, so none waits for the disk.
WRAPPER(int, fsync, (int fd)) {
    (void)fd;
    return FAILS(SYSTEM, fsync, EIO) ? -1 : 0;
}

static int fail_to_remove(void) {
    control->kept_file = true;
    return -1;
}
WRAP(SYSTEM, EIO, fail_to_remove(), int, rmdir, (const char *path), (path))
WRAP(SYSTEM, EIO, fail_to_remove(), int, unlink, (const char *path), (path))
WRAP(SYSTEM, EIO, fail_to_remove(), int, unlinkat, (int fd, const char *path, int flags),
     (fd, path, flags))

#define ARGUMENT_AFTER(last, type, name, is_there)                                                 \
    va_list more;                                                                                  \
    va_start(more, last);                                                                          \
    type name = (is_there) ? va_arg(more, type) : 0;                                               \
    va_end(more)

static bool has_mode(int flags) { return flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE; }

WRAPPER(int, open, (const char *path, int flags, ...)) {
    ARGUMENT_AFTER(flags, mode_t, mode, has_mode(flags));
    return FAILS(SYSTEM, open, EMFILE) ? -1 : open(path, flags, mode);
}

// A file system that has no unnamed files, such as NFS, is one more way for this to fail.
WRAPPER(int, openat, (int folder, const char *path, int flags, ...)) {
    ARGUMENT_AFTER(flags, mode_t, mode, has_mode(flags));
    if ((flags & O_TMPFILE) == O_TMPFILE && FAILS(SYSTEM, openat, EOPNOTSUPP)) return -1;
    return FAILS(SYSTEM, openat, EMFILE) ? -1 : openat(folder, path, flags, mode);
}

// Getting and setting flags cannot fail.
WRAPPER(int, fcntl, (int fd, int command, ...)) {
    ARGUMENT_AFTER(command, int, argument, command != F_GET_SEALS);
    if (command == F_DUPFD_CLOEXEC && FAILS(SYSTEM, fcntl, EMFILE)) return -1;
    if (command == F_ADD_SEALS && FAILS(SYSTEM, fcntl, EPERM)) return -1;
    return fcntl(fd, command, argument);
}

WRAPPER(int, ioctl, (int fd, unsigned long command, ...)) {
    ARGUMENT_AFTER(command, void *, argument, true);
    return FAILS(SYSTEM, ioctl, ENOTTY) ? -1 : ioctl(fd, command, argument);
}

// For pidfd_open.
WRAPPER(long, syscall, (long number, long first, long second)) {
    return FAILS(SYSTEM, syscall, EMFILE) ? -1 : syscall(number, first, second);
}

static long in_pages(size_t size) {
    long page = getpagesize();
    return ((long)size + page - 1) / page * page;
}

WRAPPER(void *, mmap, (void *at, size_t size, int access, int flags, int fd, off_t offset)) {
    if (FAILS(SYSTEM, mmap, ENOMEM)) return MAP_FAILED;
    void *start = mmap(at, size, access, flags, fd, offset);
    if (start != MAP_FAILED && !(flags & MAP_FIXED)) books->mapped_bytes += in_pages(size);
    return start;
}

// It fails only where it would split a mapping in two, which the product never does.
WRAPPER(int, munmap, (void *start, size_t size)) {
    books->mapped_bytes -= in_pages(size);
    return munmap(start, size);
}

// Without a free descriptor, the kernel drops the one that comes.
WRAPPER(ssize_t, recvmsg, (int fd, struct msghdr *message, int flags)) {
    if (FAILS(SOCKET, recvmsg, ENOMEM)) return -1;
    ssize_t length = recvmsg(fd, message, flags);
    struct cmsghdr *header = length > 0 ? CMSG_FIRSTHDR(message) : NULL;
    if (header && FAILS(SYSTEM, recvmsg, EMFILE)) {
        memcpy(&fd, CMSG_DATA(header), sizeof fd);
        close(fd);
        message->msg_controllen = 0;
        message->msg_flags |= MSG_CTRUNC;
    }
    return length;
}

// Only the library learns how a daemon that it has started ends.
WRAPPER(pid_t, waitpid, (pid_t child, int *status, int flags)) {
    if (!(flags & WNOHANG) && !control->fault.persists && FAILS(SYSTEM, waitpid, EINTR)) return -1;
    int own = 0;
    pid_t ended = waitpid(child, &own, flags);
    if (ended > 0 && WIFSIGNALED(own)) control->unclean_exits++;
    if (status) *status = own;
    return ended;
}
