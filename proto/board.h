// The words through which the daemon tells clients of changes. Only the daemon can write to them,
// since one wrong word would hide later changes from every client.
#pragma once

#include "proto/ops.h"
#include "shm/memfd.h"

static inline tensord_status board_create(int *fd, char **words) {
    return memfd_new_readonly("tensord-board", BOARD_BYTES, fd, words);
}

static inline tensord_status board_map(int fd, char **words) {
    return memfd_map_readonly(fd, BOARD_BYTES, words);
}
