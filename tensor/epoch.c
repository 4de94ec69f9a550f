#include "tensor/epoch.h"

#include <inttypes.h>

#include "tensor/random.h"

// A Feistel network mixes poorly on a small grid, so short epochs walk a larger one.
enum { ROUNDS = 6, MIN_SIDE_BITS = 5, MIXED_AT_ONCE = 64 };

// A permutation of a grid that is barely larger than the epoch, by adding to each coordinate in
// turn a hash of the other.
struct grid {
    int low_bits;
    uint32_t sides[2];
    uint32_t keys[ROUNDS];
};

static inline uint32_t shifted(uint32_t own, uint32_t side, uint32_t other, uint32_t key) {
    uint32_t hash = (other ^ key) * 0x7feb352dU;
    hash = (hash ^ hash >> 15) * 0x846ca68bU;
    hash = (hash ^ hash >> 16) * 0x9e3779b1U;
    own += (uint32_t)((uint64_t)hash * side >> 32);
    return own >= side ? own - side : own;
}

// Round by round, in loops that the compiler makes vectors of.
__attribute__((always_inline)) static inline void permute(const struct grid *grid, int count,
                                                          int64_t *cells) {
    uint32_t low[MIXED_AT_ONCE];
    uint32_t high[MIXED_AT_ONCE];
    for (int at = 0; at < count; at++) {
        low[at] = (uint32_t)cells[at] & (grid->sides[0] - 1);
        high[at] = (uint32_t)(cells[at] >> grid->low_bits);
    }
    for (int round = 0; round < ROUNDS; round += 2)
        for (int at = 0; at < count; at++) {
            high[at] = shifted(high[at], grid->sides[1], low[at], grid->keys[round]);
            low[at] = shifted(low[at], grid->sides[0], high[at], grid->keys[round + 1]);
        }
    for (int at = 0; at < count; at++) cells[at] = (int64_t)high[at] << grid->low_bits | low[at];
}

#ifdef __x86_64__
__attribute__((target("avx2"))) static void permute_widely(const struct grid *grid,
                                                           int64_t *cells) {
    permute(grid, MIXED_AT_ONCE, cells);
}
#endif

static void permute_all(const struct grid *grid, int64_t count, int64_t *cells) {
    for (; count > 0; count -= MIXED_AT_ONCE, cells += MIXED_AT_ONCE) {
#ifdef __x86_64__ // whose baseline cannot multiply vectors of 32 bits
        if (count >= MIXED_AT_ONCE && __builtin_cpu_supports("avx2")) {
            permute_widely(grid, cells);
            continue;
        }
#endif
        permute(grid, count < MIXED_AT_ONCE ? (int)count : MIXED_AT_ONCE, cells);
    }
}

static struct grid grid_for(uint64_t key, int64_t length) {
    struct grid grid = {MIN_SIDE_BITS};
    while (length >> 2 * grid.low_bits > 1) grid.low_bits++;
    grid.sides[0] = 1U << grid.low_bits;
    grid.sides[1] = (uint32_t)(length >> grid.low_bits) + 1;
    if (grid.sides[1] < 1U << MIN_SIDE_BITS) grid.sides[1] = 1U << MIN_SIDE_BITS;
    for (int round = 0; round < ROUNDS; round++)
        grid.keys[round] = (uint32_t)random_at(key, (uint64_t)round);
    return grid;
}

void shuffle_positions(uint64_t key, int64_t length, int64_t count, int64_t *rows) {
    struct grid grid = grid_for(key, length);
    permute_all(&grid, count, rows);
    // Following a cell's cycle until it is back inside keeps this a permutation.
    for (int64_t at = 0; at < count; at++)
        while (rows[at] >= length) permute(&grid, 1, rows + at);
}

static uint32_t unshifted(uint32_t own, uint32_t side, uint32_t other, uint32_t key) {
    uint32_t shift = shifted(0, side, other, key);
    return own >= shift ? own - shift : own + side - shift;
}

static int64_t unpermuted(const struct grid *grid, int64_t cell) {
    uint32_t low = (uint32_t)cell & (grid->sides[0] - 1);
    uint32_t high = (uint32_t)(cell >> grid->low_bits);
    for (int round = ROUNDS - 2; round >= 0; round -= 2) {
        low = unshifted(low, grid->sides[0], high, grid->keys[round + 1]);
        high = unshifted(high, grid->sides[1], low, grid->keys[round]);
    }
    return (int64_t)high << grid->low_bits | low;
}

void unshuffle_rows(uint64_t key, int64_t length, int64_t count, int64_t *rows) {
    struct grid grid = grid_for(key, length);
    for (int64_t at = 0; at < count; at++) {
        do rows[at] = unpermuted(&grid, rows[at]);
        while (rows[at] >= length);
    }
}

void shuffled_rows(uint64_t key, int64_t length, int64_t first, int64_t count, int64_t *rows) {
    for (int64_t at = 0; at < count; at++) rows[at] = first + at;
    shuffle_positions(key, length, count, rows);
}

int64_t sharing_steps(const struct sharing *sharing, int64_t left) {
    int64_t whole = sharing->batch_size * sharing->world_size;
    return left / whole + (!sharing->drops_last && left % whole);
}

tensord_status sharing_check(const struct sharing *sharing, int64_t left) {
    if (sharing_steps(sharing, left) * sharing->world_size <= left) return TENSORD_OK;
    return FAIL(TENSORD_E_VALUE,
                "%" PRId64 " rows cannot give each of %" PRId64
                " ranks the same number of batches, none of them empty; pass %s",
                left, sharing->world_size,
                left < sharing->world_size ? "a smaller world_size"
                                           : "drop_last=True, or a batch_size of 2 or more");
}

tensord_status sharing_check_pace(const struct sharing *sharing, int64_t length) {
    int64_t own = sharing_steps(sharing, length);
    int64_t most = sharing->drops_last ? own : length / sharing->world_size;
    if (sharing->pace <= most && (sharing->drops_last || sharing->pace >= own)) return TENSORD_OK;
    return FAIL(TENSORD_E_VALUE,
                "%" PRId64 " rows cannot give each of %" PRId64 " ranks %" PRId64
                " batches of %s%" PRId64 " rows",
                length, sharing->world_size, sharing->pace, sharing->drops_last ? "" : "1 to ",
                sharing->batch_size);
}

// A shard that would take as many steps by itself has the batches that it would have then. A
// smaller one spreads its rows evenly, or its last steps would be of single rows.
int64_t sharing_paced(const struct sharing *sharing, int64_t length, int64_t steps) {
    if (!sharing->drops_last && sharing_steps(sharing, length) < sharing->pace)
        return (int64_t)((__int128)length * steps / sharing->pace);
    int64_t whole = steps * sharing->batch_size * sharing->world_size;
    int64_t spare = length - (sharing->pace - steps) * sharing->world_size;
    return spare < whole ? spare : whole;
}

// The last step but one leaves a row for each rank in the last. No earlier step has to shrink.
int64_t sharing_next(const struct sharing *sharing, int64_t length, int64_t rows, int64_t steps) {
    if (sharing->pace) return sharing_paced(sharing, length, steps + 1) - rows;
    int64_t left = length - rows;
    int64_t whole = sharing->batch_size * sharing->world_size;
    int64_t spare = left - (sharing_steps(sharing, left) - 1) * sharing->world_size;
    return spare < whole ? spare : whole;
}

int64_t sharing_start(const struct sharing *sharing, int64_t rows, int64_t rank) {
    int64_t longer = rows % sharing->world_size;
    return rows / sharing->world_size * rank + (rank < longer ? rank : longer);
}
