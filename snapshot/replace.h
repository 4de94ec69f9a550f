// Replaces a file so that, whatever happens, the path has all of the old one or all of the new.
#pragma once

#include <limits.h>

#include "tensor/error.h"

struct replacement {
    int fd; // the new file, to be written
    int folder;
    char name[NAME_MAX + 1];
    char temporary[64]; // the new file's name for now, if it has one
    // That name, unless it is in use. So the next writer finds what a killed one has left.
    char usual[64];
};

#define NO_REPLACEMENT ((struct replacement){-1, -1})
// Drops the new file unless it has been committed.
void replacement_close(struct replacement *replacement);
// A symbolic link is followed, and the old file's permissions are kept. Otherwise they are `mode`.
tensord_status replacement_open(struct replacement *replacement, const char *path, unsigned mode);
// Returns once the new file is on the disk, under the name.
tensord_status replacement_commit(struct replacement *replacement);
// Whether a new file might have this name for now.
bool is_temporary(const char *name);
