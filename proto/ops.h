// The operations of the protocol, which docs/protocol.md describes.
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum {
    PROTOCOL_VERSION = 2,
    MAX_FRAME = 16 << 20,
    MAX_STEPS = 64,
    // The memory that `board` shares has this many 64-bit revisions, then as many counts of writes.
    BOARD_WORDS = 1024,
    BOARD_BYTES = 2 * BOARD_WORDS * sizeof(uint64_t),
};

// A word that counts writes has those that are under way in its lower half, and those that have
// ended in its upper.
#define WRITE_ENDED (UINT64_C(1) << 32)

// The word of the board that counts the writes to a block, and to a few others by chance.
static inline int board_word_of(uint64_t segment, int64_t offset) {
    uint64_t place = (segment << 48) + (uint64_t)offset;
    return BOARD_WORDS + (int)(place * UINT64_C(0x9e3779b97f4a7c15) >> 54);
}

enum op_kind {
    OP_NOTICE,   // has no reply, and is served even after its sender has hung up
    OP_CALL,     // has one
    OP_CALL_FD,  // has one, which brings a descriptor unless it is an error
    OP_SENDS_FD, // has one, and follows a descriptor
    OP_WAITS,    // has one, which may wait for other clients until it is cancelled
};

// X(NAME, name, kind)
#define OPS(X)                                                                                     \
    X(RELEASE, release, NOTICE)                                                                    \
    X(DERIVE, derive, CALL)                                                                        \
    X(ASSIGN, assign, CALL)                                                                        \
    X(RESERVE, reserve, CALL)                                                                      \
    X(PUSH, push, WAITS)                                                                           \
    X(POP, pop, WAITS)                                                                             \
    X(SAMPLE, sample, WAITS)                                                                       \
    X(PRIORITIZE, prioritize, CALL)                                                                \
    X(NUDGE, nudge, NOTICE)                                                                        \
    X(ADMIT, admit, WAITS)                                                                         \
    X(KEEP, keep, CALL)                                                                            \
    X(MAP, map, CALL_FD)                                                                           \
    X(PUT, put, CALL)                                                                              \
    X(GET, get, WAITS)                                                                             \
    X(CLAIM, claim, WAITS)                                                                         \
    X(CANCEL, cancel, NOTICE)                                                                      \
    X(DELETE, delete, CALL)                                                                        \
    X(CONTAINS, contains, CALL)                                                                    \
    X(NAMES, names, CALL)                                                                          \
    X(REFRESH, refresh, CALL)                                                                      \
    X(COMMIT, commit, CALL)                                                                        \
    X(BOARD, board, CALL_FD)                                                                       \
    X(QUEUE, queue, CALL)                                                                          \
    X(JOIN, join, CALL)                                                                            \
    X(UNPOP, unpop, NOTICE)                                                                        \
    X(FINISH, finish, CALL)                                                                        \
    X(QUEUED, queued, CALL)                                                                        \
    X(REPLAY, replay, CALL)                                                                        \
    X(DESCRIBE, describe, WAITS)                                                                   \
    X(WRITER, writer, CALL)                                                                        \
    X(CELLS, cells, CALL)                                                                          \
    X(ROWS, rows, CALL)                                                                            \
    X(LIMIT, limit, CALL)                                                                          \
    X(SETTLE, settle, WAITS)                                                                       \
    X(EMPTY, empty, CALL)                                                                          \
    X(TALLY, tally, CALL)                                                                          \
    X(SAVE, save, SENDS_FD)                                                                        \
    X(FREEZE, freeze, CALL)                                                                        \
    X(SAVED, saved, CALL)                                                                          \
    X(RESTORE, restore, CALL)                                                                      \
    X(TICKET, ticket, CALL)                                                                        \
    X(REDEEM, redeem, CALL)                                                                        \
    X(SPEND, spend, CALL)                                                                          \
    X(STATS, stats, CALL)                                                                          \
    X(LIST, list, CALL)                                                                            \
    X(STOP, stop, WAITS)                                                                           \
    X(BUDGET, budget, CALL)                                                                        \
    X(PING, ping, CALL)                                                                            \
    X(HELLO, hello, CALL)                                                                          \
    X(LANE, lane, NOTICE)                                                                          \
    X(SHELVED, shelved, NOTICE)                                                                    \
    X(LEAVE, leave, NOTICE)                                                                        \
    X(FORK, fork, NOTICE)                                                                          \
    X(INTRODUCE, introduce, NOTICE)

#define OP_ENUM(NAME, ...) OP_##NAME,
enum op { OPS(OP_ENUM) OP_COUNT };

extern const struct op_info {
    const char *name;
    enum op_kind kind;
} op_infos[OP_COUNT];
