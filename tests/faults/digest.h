// Hashes that are the same in every run and process, if the contents are.
#pragma once

#include <tensord.h>

// These add to `*digest`.
void digest_bytes(uint64_t *digest, const void *bytes, size_t length);
tensord_status digest_value(uint64_t *digest, tensord_value *value);

// All that the observer can see: names and their contents, tickets, and the working folder's files.
uint64_t digest_world(void);
