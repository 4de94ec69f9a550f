// The files in the state folder: one for each name, and how it is written and read.
#pragma once

#include "daemon/snapshots.h"
#include "snapshot/replace.h"

// Makes and locks the folder, and names what each of its files holds.
tensord_status state_files_load(struct server *server, const char *path);
// Replaces `listing` by the files of names that the store no longer has.
tensord_status state_files_list_unnamed(struct server *server, struct listing *listing);
void listing_free(struct listing *listing);

// One record on its way to its file.
struct keeping {
    struct frozen frozen;
    struct record *record;
    uint64_t changes, digest;
    bool may_be_same; // nothing has changed it, unless a program has stored into its arrays
    struct replacement file;
};

// Gives STATUS_DEFER if it is not to be kept, and then drops the name's earlier file. keeping_free
// must follow anyway.
tensord_status keeping_begin(struct server *server, struct record *record, struct keeping *keeping);
// These two on any thread. Only the first reads the record's memory.
tensord_status keeping_write(const struct server *server, struct keeping *keeping,
                             struct runner *runner);
tensord_status keeping_commit(struct keeping *keeping);
void keeping_succeeded(const struct keeping *keeping);
void keeping_free(struct keeping *keeping);
