#include "tensor/arena.h"

#include <stdlib.h>

// The first is small enough for malloc's per-thread cache, and holds most plans of one job.
enum { FIRST_CHUNK_BYTES = 1000, CHUNK_BYTES = 16 * 1024 };

struct arena_chunk {
    struct arena_chunk *next;
    alignas(max_align_t) char bytes[];
};

bool arena_grow(struct arena *arena, size_t size) {
    size_t room = arena->chunks || size > FIRST_CHUNK_BYTES ? CHUNK_BYTES : FIRST_CHUNK_BYTES;
    if (size > room) room = size;
    struct arena_chunk *chunk = malloc(sizeof *chunk + room);
    if (!chunk) return false;
    chunk->next = arena->chunks;
    *arena = (struct arena){chunk, chunk->bytes, chunk->bytes + room};
    return true;
}

void arena_free(struct arena *arena) {
    for (struct arena_chunk *chunk = arena->chunks, *next; chunk; chunk = next) {
        next = chunk->next;
        free(chunk);
    }
    *arena = (struct arena){0};
}
