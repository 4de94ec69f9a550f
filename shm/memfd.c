#include "shm/memfd.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

#define SIZE_SEALS (F_SEAL_SHRINK | F_SEAL_GROW)

static tensord_status create(const char *name, int64_t size, int seals, int *fd) {
    int made = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (made < 0) return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot create shared memory");
    if (ftruncate(made, size) || fcntl(made, F_ADD_SEALS, seals)) {
        error_set_errno("cannot size %s of shared memory", BYTES(size));
        close(made);
        return TENSORD_E_FULL;
    }
    *fd = made;
    return TENSORD_OK;
}

tensord_status memfd_new(const char *name, int64_t size, int *fd) {
    return create(name, size, SIZE_SEALS | F_SEAL_SEAL, fd);
}

// A huge page can be mapped as one only at an address that is a multiple of its size.
static char *map_aligned(int fd, size_t size, int protection) {
    char *room =
        mmap(NULL, size + HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (room == MAP_FAILED) return room;
    size_t before = -(uintptr_t)room % HUGE_PAGE;
    char *base = mmap(room + before, size, protection, MAP_SHARED | MAP_FIXED, fd, 0);
    if (base == MAP_FAILED) {
        munmap(room, size + HUGE_PAGE);
        return base;
    }
    if (before) munmap(room, before);
    munmap(base + size, HUGE_PAGE - before);
    return base;
}

static tensord_status map(int fd, int64_t size, int protection, char **base) {
    struct stat file;
    int seals = fcntl(fd, F_GET_SEALS); // first, so that the size can no longer shrink
    if (fstat(fd, &file)) return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot examine shared memory");
    if (seals < 0 || !(seals & F_SEAL_SHRINK) || file.st_size < size)
        return FAIL(TENSORD_E_PROTOCOL, "the descriptor is not a sealed memfd of %s", BYTES(size));
    char *mapped = size % HUGE_PAGE ? mmap(NULL, (size_t)size, protection, MAP_SHARED, fd, 0)
                                    : map_aligned(fd, (size_t)size, protection);
    if (mapped == MAP_FAILED)
        return FAIL_ERRNO(TENSORD_E_FULL, "cannot map %s of shared memory", BYTES(size));
    madvise(mapped, (size_t)size, MADV_DONTDUMP); // a core dump would fill in every hole
    *base = mapped;
    return TENSORD_OK;
}

tensord_status memfd_map(int fd, int64_t size, char **base) {
    return map(fd, size, PROT_READ | PROT_WRITE, base);
}

// The seal spares the mapping that is there already. Linux has had it since 5.1.
tensord_status memfd_new_readonly(const char *name, int64_t size, int *fd, char **base) {
    TRY(create(name, size, SIZE_SEALS, fd));
    TRY(map(*fd, size, PROT_READ | PROT_WRITE, base));
    if ((fcntl(*fd, F_ADD_SEALS, F_SEAL_FUTURE_WRITE) && errno != EINVAL) ||
        fcntl(*fd, F_ADD_SEALS, F_SEAL_SEAL))
        return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot seal shared memory");
    return TENSORD_OK;
}

tensord_status memfd_map_readonly(int fd, int64_t size, char **base) {
    return map(fd, size, PROT_READ, base);
}

tensord_status memfd_fill(int fd, int64_t offset, int64_t length) {
    while (fallocate(fd, 0, offset, length))
        if (errno != EINTR) return FAIL_ERRNO(TENSORD_E_FULL, "the system has no memory to give");
    return TENSORD_OK;
}

// MADV_COLLAPSE gives huge pages even where they are off for shared memory, provided that each
// has one small page already. It is only advice.
tensord_status memfd_populate(int fd, char *base, int64_t offset, int64_t length) {
    for (int64_t at = offset; at < offset + length; at += HUGE_PAGE) TRY(memfd_fill(fd, at, 1));
    if (madvise(base + offset, (size_t)length, MADV_COLLAPSE) == 0) return TENSORD_OK;
    return memfd_fill(fd, offset, length);
}

void memfd_discard(int fd, int64_t offset, int64_t length) {
    fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, length);
}
