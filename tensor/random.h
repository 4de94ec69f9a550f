// Random numbers by position, so that any one can be had without those before it.
#pragma once

#include <stdint.h>

// Number `position` of the SplitMix64 sequence that starts from `key`.
static inline uint64_t random_at(uint64_t key, uint64_t position) {
    uint64_t bits = key + (position + 1) * UINT64_C(0x9e3779b97f4a7c15);
    bits = (bits ^ bits >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    bits = (bits ^ bits >> 27) * UINT64_C(0x94d049bb133111eb);
    return bits ^ bits >> 31;
}

// From 0 up to `bound`, which is left out.
static inline uint64_t random_below(uint64_t bits, uint64_t bound) {
    return (uint64_t)((unsigned __int128)bits * bound >> 64);
}

// From 0 up to 1, which is left out.
static inline double random_fraction(uint64_t bits) { return (double)(bits >> 11) * 0x1p-53; }
