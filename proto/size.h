// Budgets as people write them, for the daemon's command line and for a client's options.
#pragma once

#include "tensor/error.h"

// Parses "4GiB", "1.5G", "512MB" or a number of bytes.
tensord_status size_parse(const char *text, int64_t *bytes);
