// Sealed memory files, and mappings of them that can use huge pages.
#pragma once

#include "tensor/error.h"

#define HUGE_PAGE (INT64_C(2) << 20)

// Its size is sealed, so that nobody can cause a bus error by shrinking it.
tensord_status memfd_new(const char *name, int64_t size, int *fd);
// Refuses a file that is shorter than `size` or could become so. Undo with munmap.
tensord_status memfd_map(int fd, int64_t size, char **base);

// A file that can be written to only at `*base`. Whatever this has set is the caller's to close and
// unmap, even after a failure.
tensord_status memfd_new_readonly(const char *name, int64_t size, int *fd, char **base);
tensord_status memfd_map_readonly(int fd, int64_t size, char **base);
// Backs whole huge pages of the mapping at `base` with memory, keeping what they hold.
tensord_status memfd_populate(int fd, char *base, int64_t offset, int64_t length);
// Likewise for any range, with small pages.
tensord_status memfd_fill(int fd, int64_t offset, int64_t length);
// Returns a range's memory to the system.
void memfd_discard(int fd, int64_t offset, int64_t length);
