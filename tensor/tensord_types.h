// The vocabulary that tensord's C API and its wire protocol share. Include <tensord.h> instead.
#ifndef TENSORD_TYPES_H
#define TENSORD_TYPES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define TENSORD_VERSION "0.1.0"

enum {
    TENSORD_MAX_DIMS = 32,
    TENSORD_MAX_DEPTH = 32,        // levels of nesting; a lazy stack is one
    TENSORD_MAX_LEAVES = 65536,    // in a TensorDict, and members in a stack
    TENSORD_MAX_ENTRIES = 1 << 20, // in a tree, counting every member of every lazy stack
    TENSORD_MAX_DEVICES = 64,      // the CPU included
    TENSORD_MAX_NAME = 1024,       // bytes in a name or in one part of a key
    TENSORD_QUEUE_SIZE = 8,        // items, unless another size is asked for
};

// The numbers are part of the protocol.
typedef enum tensord_status {
    TENSORD_OK = 0,
    TENSORD_E_KEY = 1,           // no such key or name, or one that is in the way
    TENSORD_E_INDEX = 2,         // an index or dimension is out of range
    TENSORD_E_VALUE = 3,         // an argument makes no sense
    TENSORD_E_TYPE = 4,          // an unsupported dtype, or the wrong kind of value
    TENSORD_E_MISMATCH = 5,      // shapes or structures disagree
    TENSORD_E_READONLY = 6,      // a write through a read-only handle
    TENSORD_E_LIMIT = 7,         // past a stated limit
    TENSORD_E_FULL = 8,          // past the store's budget or the machine's memory
    TENSORD_E_NOMEM = 9,         // the heap is exhausted
    TENSORD_E_DISCONNECTED = 10, // no daemon answers, or the store is closed
    TENSORD_E_TIMEOUT = 11,
    TENSORD_E_INTERRUPTED = 12, // the interrupt check asked to stop waiting
    TENSORD_E_DENIED = 13,      // the socket or its folder belongs to another user
    TENSORD_E_PROTOCOL = 14,    // a malformed message
    TENSORD_E_SYSTEM = 15,      // a system call failed
    TENSORD_E_CONFLICT = 16,    // another process got there first
    TENSORD_E_DEVICE = 17,      // no CUDA driver, a GPU that cannot be seen, or a driver error
    TENSORD_E_FINISHED = 18,    // the queue has ended
    TENSORD_E_DESERTED = 19,    // a producer has gone without finishing, or every subscriber has
    TENSORD_E_DAMAGED = 20,     // a file is not a whole snapshot that this release can read
} tensord_status;

// A device is the CPU, or a GPU as this process numbers them.
enum { TENSORD_CPU = 0, TENSORD_ANY_DEVICE = -1 };
#define TENSORD_CUDA(ordinal) ((ordinal) + 1)

// X(NAME, name, family, bytes)
#define TENSORD_DTYPES(X)                                                                          \
    X(BOOL, "bool", BOOL, 1)                                                                       \
    X(UINT8, "uint8", UINT, 1)                                                                     \
    X(UINT16, "uint16", UINT, 2)                                                                   \
    X(UINT32, "uint32", UINT, 4)                                                                   \
    X(UINT64, "uint64", UINT, 8)                                                                   \
    X(INT8, "int8", INT, 1)                                                                        \
    X(INT16, "int16", INT, 2)                                                                      \
    X(INT32, "int32", INT, 4)                                                                      \
    X(INT64, "int64", INT, 8)                                                                      \
    X(FLOAT8_E4M3FN, "float8_e4m3fn", FLOAT, 1)                                                    \
    X(FLOAT8_E5M2, "float8_e5m2", FLOAT, 1)                                                        \
    X(FLOAT16, "float16", FLOAT, 2)                                                                \
    X(BFLOAT16, "bfloat16", FLOAT, 2)                                                              \
    X(FLOAT32, "float32", FLOAT, 4)                                                                \
    X(FLOAT64, "float64", FLOAT, 8)                                                                \
    X(COMPLEX64, "complex64", COMPLEX, 8)                                                          \
    X(COMPLEX128, "complex128", COMPLEX, 16)

#define TENSORD_DTYPE_ENUM(NAME, ...) TENSORD_##NAME,
typedef enum tensord_dtype { TENSORD_DTYPES(TENSORD_DTYPE_ENUM) TENSORD_DTYPE_COUNT } tensord_dtype;
#undef TENSORD_DTYPE_ENUM

// The numbers are part of the protocol.
typedef enum tensord_kind {
    TENSORD_LEAF,
    TENSORD_DICT,
    TENSORD_LAZY_STACK,
    TENSORD_QUEUE,  // has no entries; see tensord_queue_open
    TENSORD_REPLAY, // likewise; see tensord_replay_open
} tensord_kind;

// Flags of a leaf.
enum {
    TENSORD_UNBATCHED = 1, // has any shape; indexing and shape operations leave it alone
    TENSORD_READONLY = 2,  // writes to it are refused; views inherit this, copies do not
};

// What is under a key.
typedef struct tensord_info {
    tensord_kind kind;
    int ndim;
    int64_t shape[TENSORD_MAX_DIMS]; // or batch size; -1 where a lazy stack's members differ
    tensord_dtype dtype;             // of a leaf
    unsigned flags;                  // of a leaf
    int stack_dim;                   // of a lazy stack
    int device;                      // that all leaves are on, else TENSORD_ANY_DEVICE
} tensord_info;

typedef enum tensord_index_kind {
    TENSORD_INDEX_INTEGER,
    TENSORD_INDEX_SLICE,
    TENSORD_INDEX_ELLIPSIS,
    TENSORD_INDEX_NEW_AXIS,
    TENSORD_INDEX_ARRAY, // integers, or a mask of bool (or uint8, as in torch)
} tensord_index_kind;

// The figures that a daemon reports about itself, each an int64_t.
#define TENSORD_STATS(X)                                                                           \
    X(pid)                                                                                         \
    X(used_bytes)     /* named or held */                                                          \
    X(limit_bytes)    /* the budget for used_bytes */                                              \
    X(resident_bytes) /* taken from the system, idle memory included */                            \
    X(named_bytes)                                                                                 \
    X(ticket_bytes) /* held for handles on their way to another process */                         \
    X(names)                                                                                       \
    X(tickets)                                                                                     \
    X(blocks)                                                                                      \
    X(segments)                                                                                    \
    X(threads)                                                                                     \
    X(failed_saves) /* to the state folder */                                                      \
    X(uptime_ns)                                                                                   \
    X(waiting) /* calls that wait for other clients */                                             \
    TENSORD_TRAFFIC(X)

// Those that count what it has moved since it started.
#define TENSORD_TRAFFIC(X)                                                                         \
    X(rows_gathered) X(rows_added) X(rows_sampled) X(items_put) X(items_taken)

// Bucket `at` counts the calls that took less than TENSORD_LATENCY_BOUND(at) nanoseconds and are in
// no earlier one. The last has no bound.
enum { TENSORD_LATENCY_BUCKETS = 28 };
#define TENSORD_LATENCY_BOUND(at) (INT64_C(256) << (at))

// The figures about one name. docs/statistics.md says what each means for each kind.
#define TENSORD_NAME_STATS(X)                                                                      \
    X(bytes) X(length) X(capacity) X(added) X(taken) X(producers) X(finished) X(subscribers)

#define TENSORD_NAME_FIELD(name) int64_t name;
typedef struct tensord_name_stats {
    char name[TENSORD_MAX_NAME + 1];
    tensord_kind kind;
    int device;   // as the daemon numbers them; TENSORD_ANY_DEVICE for several
    bool unsaved; // it has changed since it was last saved or loaded
    int ndim;
    int64_t batch_size[TENSORD_MAX_DIMS];
    TENSORD_NAME_STATS(TENSORD_NAME_FIELD)
} tensord_name_stats;
#undef TENSORD_NAME_FIELD

// The parts of a nested key, ended by NULL.
typedef const char *const *tensord_key;

// Replay buffers. docs/replay.md says what each of these means. The numbers are part of the
// protocol.

typedef enum tensord_sampler {
    TENSORD_SAMPLE_UNIFORM,
    TENSORD_SAMPLE_PRIORITIZED,
    TENSORD_SAMPLE_WITHOUT_REPLACEMENT,
    TENSORD_SAMPLE_OLDEST,
} tensord_sampler;

typedef enum tensord_remover { TENSORD_REMOVE_OLDEST, TENSORD_REMOVE_LOWEST } tensord_remover;

typedef struct tensord_replay_settings {
    int64_t capacity;
    tensord_sampler sampler;
    tensord_remover remover;
    int64_t max_samples; // after which a row goes; 0 for no such limit
    int64_t n_step;
    double alpha, eps, gamma;
} tensord_replay_settings;

// The defaults.
#define TENSORD_REPLAY_SETTINGS                                                                    \
    {1000000, TENSORD_SAMPLE_UNIFORM, TENSORD_REMOVE_OLDEST, 0, 1, 0.6, 1e-8, 0.99}

// 0 is no limit, or for `lead` the default.
typedef struct tensord_replay_limits {
    int64_t min_size;
    double samples_per_insert;
    int64_t lead; // rows beyond min_size that may be added before they have been sampled
} tensord_replay_limits;
enum { TENSORD_KEEP = -1 }; // leaves a limit as it is

typedef enum tensord_rule_kind {
    TENSORD_RULE_DONE,      // `key` ends an episode. With a NULL key: only those named do
    TENSORD_RULE_REWARD,    // n-step samples sum `key`
    TENSORD_RULE_STACK,     // `key` is a stack of `frames`
    TENSORD_RULE_NEXT,      // `key` tends to be what `base` is in the next row
    TENSORD_RULE_TRUNCATED, // `key` ends an episode that would have gone on
} tensord_rule_kind;

typedef struct tensord_key_rule {
    tensord_rule_kind kind;
    tensord_key key, base;
    int64_t frames;
} tensord_key_rule;

#define TENSORD_REPLAY_STATS(X)                                                                    \
    X(length)                                                                                      \
    X(added)                                                                                       \
    X(sampled)                                                                                     \
    X(stale_updates) /* priorities for rows that had gone */                                       \
    X(evicted_early) /* rows that went below capacity, because the store was full */               \
    X(bytes)                                                                                       \
    X(writers)                                                                                     \
    X(waiting_writers)                                                                             \
    X(waiting_samplers)

#define TENSORD_REPLAY_FIELD(name) int64_t name;
typedef struct tensord_replay_stats {
    TENSORD_REPLAY_STATS(TENSORD_REPLAY_FIELD)
    tensord_replay_limits limits;
} tensord_replay_stats;
#undef TENSORD_REPLAY_FIELD

#endif
