#include "proto/board.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static tensord_status map_words(int fd, int protection, char **words) {
    char *mapped = mmap(NULL, BOARD_BYTES, protection, MAP_SHARED, fd, 0);
    if (mapped == MAP_FAILED)
        return FAIL_ERRNO(TENSORD_E_FULL, "cannot map %s of shared memory", BYTES(BOARD_BYTES));
    *words = mapped;
    return TENSORD_OK;
}

// The seal spares the mapping that is there already. Linux has had it since 5.1.
tensord_status board_create(int *fd, char **words) {
    *fd = memfd_create("tensord-board", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (*fd < 0 || ftruncate(*fd, BOARD_BYTES))
        return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot create shared memory");
    TRY(map_words(*fd, PROT_READ | PROT_WRITE, words));
    if ((fcntl(*fd, F_ADD_SEALS, F_SEAL_FUTURE_WRITE) && errno != EINVAL) ||
        fcntl(*fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL))
        return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot seal shared memory");
    return TENSORD_OK;
}

tensord_status board_map(int fd, char **words) {
    struct stat file;
    if (fstat(fd, &file)) return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot examine shared memory");
    if (file.st_size < BOARD_BYTES)
        return FAIL(TENSORD_E_PROTOCOL, "the descriptor is not a board");
    return map_words(fd, PROT_READ, words);
}
