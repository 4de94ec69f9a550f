// Short programs that between them make every call of libtensord that reads a reply on the host.
// Each stops at its first failure, and touches the memory that it is given.
#pragma once

#include "client/c/tensord.h"

typedef tensord_status tour(tensord_store *store);
extern tour *const tours[];
extern const size_t tour_count;

// Where one of them saves to. It loads from tests/data, so it runs in the repository's root.
extern char saved_file[64];
