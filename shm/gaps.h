// The free blocks of a pool, by size class. No two of them are neighbours.
#pragma once

#include "shm/segment.h"

// The classes to each power of two, as a logarithm; and in all.
enum { GAP_CLASS_BITS = 3, GAP_CLASSES = 64 << GAP_CLASS_BITS };

// A zeroed one is empty.
struct gaps {
    uint64_t classes_in_use[GAP_CLASSES / 64];
    struct block *first[GAP_CLASSES], *last[GAP_CLASSES]; // hollow blocks come last
};

// Joins the block to its free neighbours, which may free its record.
void gaps_add(struct gaps *gaps, struct block *block);
void gaps_remove(struct gaps *gaps, struct block *block);
// A good fit in constant time, freed last and so likely still in the cache; or NULL.
struct block *gaps_find(const struct gaps *gaps, int64_t size);
// Takes `size` bytes, `lead` bytes into the free `*block`, and leaves the rest free.
tensord_status gaps_carve(struct gaps *gaps, struct block **block, int64_t lead, int64_t size);
// Hollows gaps out, the largest first, until at most `resident` bytes are, if that can be.
void gaps_close(struct gaps *gaps, const struct residency *residency, int64_t resident);
