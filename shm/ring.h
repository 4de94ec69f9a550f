// A byte queue in shared memory, with one producer and one consumer.
//
// Each end keeps its own position privately and checks the other's, so a peer that scribbles on
// the ring can garble the bytes but cannot make this end leave it.
#pragma once

#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { CACHE_LINE = 64 };

struct ring_positions {
    alignas(CACHE_LINE) _Atomic uint64_t written;
    alignas(CACHE_LINE) _Atomic uint64_t read;
};

// One end. `capacity` is a power of two.
struct ring {
    struct ring_positions *shared;
    char *bytes;
    size_t capacity;
    uint64_t own, peer; // this end's position, and the other's when last looked at
};

// These move what they can and return how much.
size_t ring_write(struct ring *ring, const void *bytes, size_t length);
size_t ring_read(struct ring *ring, void *bytes, size_t length);

// The next bytes are fetched along with the position, which saves a trip between the cores.
static inline bool ring_has_bytes(const struct ring *ring) {
    __builtin_prefetch(ring->bytes + (ring->own & (ring->capacity - 1)));
    __builtin_prefetch(ring->bytes + ((ring->own + CACHE_LINE) & (ring->capacity - 1)));
    return ring->shared->written != ring->own;
}

// To be called in a loop that polls shared memory.
static inline void cpu_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}
