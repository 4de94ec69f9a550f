// Names and nested keys on the wire. A key is the list of its parts.
#pragma once

#include "proto/wire.h"
#include "tensor/arena.h"

// Checks a name or one part of a key, and gives it as a string in the arena.
tensord_status name_copy(struct slice name, struct arena *arena, const char **copy);

// NULL is written as a key without parts.
void write_key(struct writer *writer, tensord_key key);
tensord_status read_key(struct reader *reader, struct arena *arena, tensord_key *key);
