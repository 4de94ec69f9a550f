// The words through which the daemon tells clients of changes. Only the daemon can write to them,
// since one wrong word would hide later changes from every client.
#pragma once

#include "proto/ops.h"
#include "tensor/error.h"

// Whatever these have set is the caller's to close and unmap, even after a failure.
tensord_status board_create(int *fd, char **words);
tensord_status board_map(int fd, char **words);
