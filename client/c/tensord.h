// libtensord: the C client of tensord, a daemon that owns TensorDicts in shared memory.
//
// A function that can fail returns a status and leaves a message for tensord_error. It then has
// changed nothing and has set none of its results. The library prints nothing and never exits.
// Stores and values may be used from any thread, and on both sides of a fork.
#ifndef TENSORD_H
#define TENSORD_H

#include "tensord_types.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

// A connection to a daemon.
typedef struct tensord_store tensord_store;
// A handle on a TensorDict, a lazy stack or a leaf. Free each with tensord_free.
typedef struct tensord_value tensord_value;

// A strided array.
typedef struct tensord_array {
    void *data;
    tensord_dtype dtype;
    int ndim;
    const int64_t *shape;
    const int64_t *strides; // in elements; in an array that you describe, NULL means contiguous
    unsigned flags;         // TENSORD_UNBATCHED, TENSORD_READONLY
    int device;             // on a GPU, `data` is a device pointer
    void *owner;            // keeps all of the above valid until tensord_array_release
} tensord_array;

#define TENSORD_KEY(...) ((const char *const[]){__VA_ARGS__, NULL})

// Errors and waiting

// The calling thread's last failure.
const char *tensord_error(void);

// Bounds each wait of the calling thread, and returns the bound before. At first there is none,
// which any negative number means. A request that times out may still be carried out.
double tensord_set_timeout(double seconds);

// For language runtimes. `pause` is called before a thread sleeps or copies much, and `resume`
// after it with what `pause` returned. `interrupted` is asked a few times a second during a wait,
// and once more before a queue hands over an item.
typedef struct tensord_hooks {
    void *(*pause)(void);
    void (*resume)(void *paused);
    bool (*interrupted)(void);
    void *(*stream)(int device); // the caller's CUDA stream, unless tensord_set_stream has set one
} tensord_hooks;
// Call it before anything else, if at all.
void tensord_set_hooks(const tensord_hooks *hooks);

// Connecting

// Any field, and the options themselves, may be NULL.
typedef struct tensord_options {
    const char *socket;     // default: $TENSORD_SOCKET, else the user's own daemon
    const char *memory;     // a budget such as "4GiB"
    const char *program;    // the daemon to start; default: $TENSORD_DAEMON, else tensord on $PATH
    const char *gpu_memory; // for tensord_launch: the budget on each GPU
} tensord_options;

// Starts the user's own daemon if that is the one meant and it is not running.
tensord_status tensord_connect(const tensord_options *options, tensord_store **store);
// Starts a private daemon, which ends with this process or with tensord_shutdown.
tensord_status tensord_launch(const tensord_options *options, tensord_store **store);
// Makes every request fail from now on, waiting ones included. Arrays stay valid.
void tensord_shutdown(tensord_store *store);
// Shuts the store down and frees it. Its values must still be freed.
void tensord_close(tensord_store *store);

const char *tensord_store_socket(const tensord_store *store);
int tensord_store_pid(const tensord_store *store);
// A random number that tells this daemon from all others, on any machine.
uint64_t tensord_store_instance(const tensord_store *store);
// Whether connecting started the daemon.
bool tensord_store_started(const tensord_store *store);

// Describing your own memory

// These make values that belong to no store and only point at your memory, which must outlive
// them. Fill a dict with tensord_set, then copy it in with tensord_put or tensord_copy_in.
tensord_status tensord_new(int ndim, const int64_t *batch_size, tensord_value **dict);
tensord_status tensord_wrap(const tensord_array *array, tensord_value **leaf);

void tensord_free(tensord_value *value);

// The store

// An unnamed copy, which lives while someone holds it.
tensord_status tensord_copy_in(tensord_store *store, tensord_value *data, tensord_value **copy);
// The same with every leaf on `device`. TENSORD_ANY_DEVICE leaves each on its own.
tensord_status tensord_copy_to(tensord_store *store, tensord_value *data, int device,
                               tensord_value **copy);
// Unnamed zeros: `like`, with `batch_size` put in front of every shape.
tensord_status tensord_zeros(tensord_store *store, tensord_value *like, int ndim,
                             const int64_t *batch_size, int device, tensord_value **zeros);
// Copies `data`, then replaces `name` atomically. `stored` may be NULL.
tensord_status tensord_put(tensord_store *store, const char *name, tensord_value *data,
                           tensord_value **stored);
// Like tensord_put, but copies only what is not in the store yet. `tag` may be NULL.
tensord_status tensord_name(tensord_store *store, const char *name, const char *tag,
                            tensord_value *data, tensord_value **stored);

typedef struct tensord_get_options {
    bool readonly;
    bool wait;           // until there is something to get, or the thread's timeout
    uint64_t newer_than; // a tensord_version
} tensord_get_options;

// An attached handle, or TENSORD_E_KEY. `options` may be NULL.
tensord_status tensord_get(tensord_store *store, const char *name,
                           const tensord_get_options *options, tensord_value **value);

// One caller runs `load` while the others wait; if it fails or dies, another takes over. What
// `load` gives is named and freed. Data stored under another `tag`, which may be NULL, is reloaded.
typedef tensord_status tensord_load_function(void *context, tensord_value **data);
tensord_status tensord_get_or_create(tensord_store *store, const char *name, const char *tag,
                                     tensord_load_function *load, void *context,
                                     tensord_value **value);

// Whether the array lies in memory that this connection holds.
bool tensord_owns(tensord_store *store, const tensord_array *array);

tensord_status tensord_delete(tensord_store *store, const char *name);
tensord_status tensord_contains(tensord_store *store, const char *name, bool *found);
// The names in order, ended by NULL, in one allocation to pass to free.
tensord_status tensord_names(tensord_store *store, char ***names);

// Writes a TensorDict, a queue or a replay buffer, as it is at one moment, to a snapshot file. The
// old file is replaced only once the new one is on the disk.
tensord_status tensord_save(tensord_value *value, const char *path);

typedef struct tensord_load_options {
    bool moves; // everything to `device`, or else each leaf to where it was saved from
    int device;
    // For a TensorDict. NULL keeps what was saved.
    const tensord_key *keys;
    size_t key_count;
    const int64_t *batch_size;
    int ndim;
} tensord_load_options;

// Replaces `name` once all has been read and checked. `name`, `options` and `value` may be NULL.
tensord_status tensord_load(tensord_store *store, const char *name, const char *path,
                            const tensord_load_options *options, tensord_value **value);

typedef struct tensord_client_stats {
    int64_t pid, held_bytes, holds;
    int64_t unnamed_bytes; // the part of held_bytes that no name keeps
} tensord_client_stats;

typedef struct tensord_operation_stats {
    char name[16];
    int64_t calls, failures, total_ns;
    int64_t latency[TENSORD_LATENCY_BUCKETS]; // all 0 for a notice, which is not timed
} tensord_operation_stats;

typedef struct tensord_waiter_stats {
    int64_t pid, waited_ns;
    char operation[16], reason[16];
    char name[TENSORD_MAX_NAME + 1]; // empty for what has none
} tensord_waiter_stats;

typedef struct tensord_gpu_stats {
    char uuid[48];
    int64_t used_bytes, limit_bytes, resident_bytes;
} tensord_gpu_stats;

#define TENSORD_STATS_FIELD(name) int64_t name;
typedef struct tensord_stats {
    TENSORD_STATS(TENSORD_STATS_FIELD)
    size_t client_count;
    tensord_client_stats *clients;
    size_t gpu_count; // of those that have been used
    tensord_gpu_stats *gpus;
    size_t operation_count; // of those that have been used
    tensord_operation_stats *operations;
    size_t waiter_count; // at most 4,096 of the `waiting`
    tensord_waiter_stats *waiters;
    const char *state_dir; // or NULL
} tensord_stats;
#undef TENSORD_STATS_FIELD

// One allocation, to pass to free.
tensord_status tensord_get_stats(tensord_store *store, tensord_stats **stats);
// Describes the names that follow `after` in order, or with NULL the first: some thousands at most,
// and none at the end. One allocation, to pass to free.
tensord_status tensord_list(tensord_store *store, const char *after, tensord_name_stats **names,
                            size_t *count);

// Stops the daemon and waits until it has gone. Without `force`, TENSORD_E_VALUE names the unsaved
// data that would be lost. TENSORD_E_SYSTEM means that it has gone, but its last save has failed.
tensord_status tensord_stop(tensord_store *store, bool force);
// Where the user's own daemon listens, if it runs. Pass it to free.
tensord_status tensord_own_socket(char **path);

// A few bytes that let one other client of the same daemon open `value`, once and within ten
// minutes, even if this process has exited. Pass them to free.
tensord_status tensord_ticket(tensord_value *value, void **ticket, size_t *length);
// The same, and what it opens is read-only.
tensord_status tensord_ticket_readonly(tensord_value *value, void **ticket, size_t *length);
tensord_status tensord_redeem(tensord_store *store, const void *ticket, size_t length,
                              tensord_value **value);

// Looking at a value

const char *tensord_dtype_name(tensord_dtype dtype);
int tensord_dtype_size(tensord_dtype dtype);

tensord_kind tensord_kind_of(const tensord_value *value);

// In these three, a NULL key means the value itself.
tensord_status tensord_describe(tensord_value *value, tensord_key key, tensord_info *info);
// A nested handle. Edits through it and through `value` show in both.
tensord_status tensord_entry(tensord_value *value, tensord_key key, tensord_value **entry);
// A leaf, without a copy, except that one spread over a lazy stack is stacked. The array stays
// valid until released, whatever becomes of the value, the store or the daemon.
tensord_status tensord_leaf(tensord_value *value, tensord_key key, tensord_array *array);

tensord_status tensord_has(tensord_value *value, tensord_key key, bool *found);
// Of an attached handle: the version that it was fetched at, or has since written. Else 0.
uint64_t tensord_version(tensord_value *value);
// Brings a nested value up to date with its parent, without waiting. False once it has found its
// entry gone: from then on it keeps the keys that it last saw.
bool tensord_follow_parent(tensord_value *value);

// A second reference, to be released too.
tensord_array tensord_array_share(const tensord_array *array);
void tensord_array_release(tensord_array *array);
// Moves a read-only array to a copy-on-write mapping, where writes are safe and stay private. On a
// GPU it is copied.
tensord_status tensord_array_isolate(tensord_array *array);

// The top level of a TensorDict at one moment.
typedef struct tensord_entries {
    int count;
    uint64_t stamp; // goes up by one with each change to the value's keys
    void *node, *keys;
} tensord_entries;

tensord_status tensord_entries_open(tensord_value *value, tensord_entries *entries);
// A second reference, to be closed too. One to the keys alone keeps no leaf alive.
tensord_entries tensord_entries_share(const tensord_entries *entries);
tensord_entries tensord_entries_share_keys(const tensord_entries *entries);
void tensord_entries_close(tensord_entries *entries);
// Whether `value` is known to be as it was.
bool tensord_entries_are_current(const tensord_entries *entries, tensord_value *value);
const char *tensord_entries_key(const tensord_entries *entries, int position);
// The position of a key, or -1.
int tensord_entries_find(const tensord_entries *entries, const char *key, size_t length);
tensord_kind tensord_entries_kind(const tensord_entries *entries, int position);
// Like tensord_leaf, but returns false for a branch or for a leaf that must be stacked.
bool tensord_entries_leaf(const tensord_entries *entries, int position, tensord_array *array);
// Where `later` has the very entry that `entries` has at `position`, or -1.
int tensord_entries_follow(const tensord_entries *entries, int position,
                           const tensord_entries *later);

// Changing keys. Through an attached handle, each changes the stored TensorDict atomically.

typedef enum tensord_set_mode {
    TENSORD_SET_REPLACE,
    TENSORD_SET_DEFAULT, // only what is missing
} tensord_set_mode;

// What is in the store already, and writable, is shared. The rest is copied in.
tensord_status tensord_set(tensord_value *value, tensord_key key, tensord_value *entry,
                           tensord_set_mode mode);
tensord_status tensord_set_array(tensord_value *value, tensord_key key, const tensord_array *array);
// Sets each entry of `other`, level by level.
tensord_status tensord_update(tensord_value *value, tensord_value *other, tensord_set_mode mode);
tensord_status tensord_remove(tensord_value *value, tensord_key key);
// With `safe`, refuses to replace an entry.
tensord_status tensord_rename(tensord_value *value, tensord_key from, tensord_key to, bool safe);
tensord_status tensord_set_batch_size(tensord_value *value, int ndim, const int64_t *batch_size);
// The longest batch size, of at most `max_dims` dimensions, that the entries allow.
tensord_status tensord_auto_batch_size(tensord_value *value, int max_dims);

// New key trees on the same leaves

tensord_status tensord_select(tensord_value *value, const tensord_key *keys, size_t count,
                              bool strict, tensord_value **result);
tensord_status tensord_exclude(tensord_value *value, const tensord_key *keys, size_t count,
                               tensord_value **result);
tensord_status tensord_flatten_keys(tensord_value *value, const char *separator,
                                    tensord_value **result);
tensord_status tensord_unflatten_keys(tensord_value *value, const char *separator,
                                      tensord_value **result);
// Makes `value` hold what `other` holds, as tensordict's `inplace=True` does.
tensord_status tensord_replace(tensord_value *value, tensord_value *other);

// Indexing, by torch's rules, on the batch dimensions

typedef struct tensord_index {
    tensord_index_kind kind;
    int64_t start, stop, step; // an integer is in `start`
    tensord_array array;
} tensord_index;

#define TENSORD_END INT64_MAX
#define TENSORD_AT(i) ((tensord_index){.kind = TENSORD_INDEX_INTEGER, .start = (i)})
#define TENSORD_SLICE(from, to, by)                                                                \
    ((tensord_index){.kind = TENSORD_INDEX_SLICE, .start = (from), .stop = (to), .step = (by)})
#define TENSORD_ELLIPSIS ((tensord_index){.kind = TENSORD_INDEX_ELLIPSIS})
#define TENSORD_NEW_AXIS ((tensord_index){.kind = TENSORD_INDEX_NEW_AXIS})
#define TENSORD_VECTOR_(type, values, count)                                                       \
    ((tensord_index){                                                                              \
        .kind = TENSORD_INDEX_ARRAY,                                                               \
        .array = {                                                                                 \
            .data = (void *)(values), .dtype = (type), .ndim = 1, .shape = (int64_t[]){(count)}}})
#define TENSORD_ROWS(int64s, count) TENSORD_VECTOR_(TENSORD_INT64, int64s, count)
#define TENSORD_MASK(bools, count) TENSORD_VECTOR_(TENSORD_BOOL, bools, count)

// A view, unless the index has arrays: then a private copy.
tensord_status tensord_take(tensord_value *value, const tensord_index *index, size_t count,
                            tensord_value **result);
// Like torch.gather.
tensord_status tensord_gather(tensord_value *value, int64_t dim, const tensord_array *positions,
                              tensord_value **result);

// Writes in place, and no gather sees half of it. `source` is a TensorDict that broadcasts to the
// indexed batch size, or one leaf for every entry. Keys that `value` lacks are created as zeros.
tensord_status tensord_assign(tensord_value *value, const tensord_index *index, size_t count,
                              tensord_value *source);
// Writes into one entry, or with a NULL key into the whole value. It creates no keys.
tensord_status tensord_assign_entry(tensord_value *value, tensord_key key, tensord_value *source);
// Writes `row` straight into position `at` of the first dimension, to fill new data from several
// processes: ordering is yours. Its keys and shapes must be exactly a row's, and integer and
// boolean leaves take only values that they can hold.
tensord_status tensord_write_row(tensord_value *value, int64_t at, tensord_value *row);
// Writes a single number into all of one entry.
tensord_status tensord_fill_entry(tensord_value *value, tensord_key key,
                                  const tensord_array *number);

// Shapes and copies. Each gives a view wherever torch does.

tensord_status tensord_reshape(tensord_value *value, const int64_t *sizes, size_t count,
                               tensord_value **result);
tensord_status tensord_view(tensord_value *value, const int64_t *sizes, size_t count,
                            tensord_value **result);
tensord_status tensord_expand(tensord_value *value, const int64_t *sizes, size_t count,
                              tensord_value **result);
tensord_status tensord_permute(tensord_value *value, const int64_t *dims, size_t count,
                               tensord_value **result);
// With no dimensions, squeezes all of size 1.
tensord_status tensord_squeeze(tensord_value *value, const int64_t *dims, size_t count,
                               tensord_value **result);
tensord_status tensord_unsqueeze(tensord_value *value, int64_t dim, tensord_value **result);
tensord_status tensord_transpose(tensord_value *value, int64_t a, int64_t b,
                                 tensord_value **result);
tensord_status tensord_flatten(tensord_value *value, int64_t first, int64_t last,
                               tensord_value **result);
tensord_status tensord_unflatten(tensord_value *value, int64_t dim, const int64_t *sizes,
                                 size_t count, tensord_value **result);
tensord_status tensord_clone(tensord_value *value, tensord_value **result);
// Copies only the leaves that are not contiguous, and makes lazy stacks dense.
tensord_status tensord_contiguous(tensord_value *value, tensord_value **result);

// CUDA. docs/cuda.md has the rules.

// The stream on which the calling thread's copies run, and returns the one before. NULL, as at
// first, leaves that to the hooks, and without them means the legacy default stream.
void *tensord_set_stream(void *stream);
// Makes `stream` wait until the array's contents are there. Not needed on the stream that made it.
tensord_status tensord_array_ready(const tensord_array *array, void *stream);
// A background thread waits for the whole GPU before it gives memory back, which would end the
// capture of a CUDA graph. Between calls with true and with false, it leaves the driver alone.
void tensord_pause_reclaiming(tensord_store *store, bool pauses);
// Copies the leaves that are not on `device`, and shares the others.
tensord_status tensord_to(tensord_value *value, int device, tensord_value **result);
// Pins the leaves that are on the host, through the context of `device`: in place, except that
// read-only ones and those in blocks smaller than a page are copied first.
tensord_status tensord_pin_memory(tensord_value *value, int device, tensord_value **result);

// Splitting into views

typedef struct tensord_parts {
    size_t count;
    tensord_value **values;
} tensord_parts;

// Frees the list and its values. Set one to NULL to keep it.
void tensord_parts_free(tensord_parts *parts);

tensord_status tensord_split(tensord_value *value, int64_t size, int64_t dim, tensord_parts *parts);
tensord_status tensord_split_with_sizes(tensord_value *value, const int64_t *sizes, size_t count,
                                        int64_t dim, tensord_parts *parts);
// As in torch, this may give fewer than `chunks` parts. tensord_tensor_split never does.
tensord_status tensord_chunk(tensord_value *value, int64_t chunks, int64_t dim,
                             tensord_parts *parts);
tensord_status tensord_tensor_split(tensord_value *value, int64_t sections, int64_t dim,
                                    tensord_parts *parts);
tensord_status tensord_tensor_split_at(tensord_value *value, const int64_t *positions, size_t count,
                                       int64_t dim, tensord_parts *parts);
tensord_status tensord_unbind(tensord_value *value, int64_t dim, tensord_parts *parts);

// Joining. The result is in the first store that a part is in.

// Lazy stacks among or inside the parts stay lazy, and their members are joined.
tensord_status tensord_stack(tensord_value *const *parts, size_t count, int64_t dim,
                             tensord_value **result);
tensord_status tensord_cat(tensord_value *const *parts, size_t count, int64_t dim,
                           tensord_value **result);
// Copies nothing. Members may differ in keys and in shapes beyond the batch size.
tensord_status tensord_lazy_stack(tensord_value *const *parts, size_t count, int64_t dim,
                                  tensord_value **result);
// Stacks densely each level that allows it, and the others lazily.
tensord_status tensord_maybe_dense_stack(tensord_value *const *parts, size_t count, int64_t dim,
                                         tensord_value **result);

// Streams of batches, which are made ahead of time. One thread at a time may use a stream.

typedef struct tensord_stream tensord_stream;

// The next batch, which is private, or NULL after the last. After a failure it may be asked again.
tensord_status tensord_next(tensord_stream *stream, tensord_value **batch);
// At any point. Batches stay valid.
void tensord_stream_free(tensord_stream *stream);
// What a batch has beside its keys. "ids" has an int64 on the host for each row. A replay sample
// may also have float32 "weights" and a bool "mask", which are on the batch's device.
tensord_status tensord_extra(tensord_value *batch, const char *name, tensord_array *array);
// Whether it came from a replay buffer.
bool tensord_is_sample(const tensord_value *batch);
// Says so of a batch that was put together from samples, and that no other thread is using.
void tensord_mark_sample(tensord_value *batch);
// Gives a batch that no other thread is using a copy of `array` as one of those.
tensord_status tensord_set_extra(tensord_value *batch, const char *name,
                                 const tensord_array *array);

// Loaders. docs/loading.md has the rules.

typedef struct tensord_loader tensord_loader;

typedef struct tensord_loader_options {
    int64_t batch_size;
    bool shuffle, drop_last;
    uint64_t seed;
    int64_t rank, world_size; // a world size of 0 means 1
    const tensord_key *keys;  // NULL for all
    size_t key_count;
    const tensord_array *weights; // one for each row, to draw with replacement; or NULL
    bool moves;                   // whether batches go to `device`, or stay where the source is
    bool pins;                    // through the context of `device`; a move is then to the host
    int device;
    // For one shard among several: an epoch takes exactly this many steps, in smaller batches if
    // need be, and a seek goes by the step alone. With 0 the rows decide.
    int64_t steps;
} tensord_loader_options;

// The source is `name`, or if that is NULL `value`.
tensord_status tensord_loader_new(tensord_store *store, const char *name, tensord_value *value,
                                  const tensord_loader_options *options, tensord_loader **loader);
// Its streams stay valid.
void tensord_loader_free(tensord_loader *loader);
// The steps of a whole epoch.
tensord_status tensord_loader_length(tensord_loader *loader, int64_t *steps);

// How far the batches that were taken reach. It is the same on every rank.
typedef struct tensord_position {
    uint64_t seed;
    int64_t epoch, step;
    int64_t rows;   // taken by all ranks; below 0 if the epoch starts with rows left from the last
    int64_t length; // of the source; 0 if it does not matter
} tensord_position;

tensord_position tensord_loader_tell(tensord_loader *loader);
// Where the next pass starts.
tensord_status tensord_loader_seek(tensord_loader *loader, const tensord_position *position);
// Has the next pass start that epoch, unless it is about to go on within it.
tensord_status tensord_loader_set_epoch(tensord_loader *loader, int64_t epoch);

// Replaces each number by its image under the permutation of 0 to `length - 1` that `seed` picks,
// or under its inverse. It takes no memory, so each shard can work out where its own rows go in a
// shuffle of all.
tensord_status tensord_shuffle(uint64_t seed, bool undoes, int64_t length, int64_t count,
                               int64_t *numbers);

// Makes batches in the daemon's place, to transform them. Serial numbers grow, and one that is
// passed over by `collect` is not wanted any more. Without `waits`, that may give NULL. With it,
// NULL has the batch ordered once more, alone.
typedef struct tensord_maker {
    void *context;
    int ahead; // how many batches to order before they are needed
    tensord_status (*order)(void *context, int64_t serial, tensord_value *source,
                            const tensord_array *rows, const tensord_position *position);
    tensord_status (*collect)(void *context, int64_t serial, bool waits, tensord_value **batch);
    bool hands_over; // or else batches are made private, as tensord_queue_put would
} tensord_maker;

// Begins a pass: at the position that was set, and otherwise of the next epoch. `maker` may be
// NULL.
tensord_status tensord_loader_pass(tensord_loader *loader, const tensord_maker *maker,
                                   tensord_stream **stream);

// Queues. docs/queues.md has the rules.

typedef struct tensord_queue tensord_queue;

// A number that is 0 takes its default, or with `exist_ok` whatever the queue has.
typedef struct tensord_queue_options {
    int64_t maxsize;     // TENSORD_QUEUE_SIZE
    int64_t producers;   // 1
    int64_t subscribers; // none, so that each item goes to one consumer
    bool exist_ok;
} tensord_queue_options;

// Gives what tensord_get would: a value to open or to send. `name` and `options` may be NULL.
tensord_status tensord_queue_new(tensord_store *store, const char *name,
                                 const tensord_queue_options *options, tensord_value **value);
// An end of the queue. From its first get until it is closed, it is one of the subscribers.
tensord_status tensord_queue_open(tensord_value *value, tensord_queue **queue);
void tensord_queue_close(tensord_queue *queue);
// Waits for room. Whole leaves of a private result are passed on, and all others are copied.
tensord_status tensord_queue_put(tensord_queue *queue, tensord_value *item);
// Waits for an item. Gives NULL once every producer has finished and the queue is drained.
tensord_status tensord_queue_get(tensord_queue *queue, tensord_value **item);
// Each producer calls this once.
tensord_status tensord_queue_finish(tensord_queue *queue);
tensord_status tensord_queue_length(tensord_queue *queue, int64_t *items);

// Replay buffers. docs/replay.md has the rules.

typedef struct tensord_replay tensord_replay;
// One ordered stream of steps, or one for each of several environments.
typedef struct tensord_writer tensord_writer;

// Start from TENSORD_REPLAY_OPTIONS.
typedef struct tensord_replay_options {
    tensord_replay_settings settings;
    tensord_replay_limits limits;
    tensord_value *like; // one row, or NULL to go by the first that is added
    const tensord_key_rule *rules;
    size_t rule_count;
    const uint64_t *seed; // NULL for a random one
    int device;
    bool exist_ok; // then what is not at its default must agree with the buffer that exists
} tensord_replay_options;
#define TENSORD_REPLAY_OPTIONS ((tensord_replay_options){.settings = TENSORD_REPLAY_SETTINGS})

// Gives what tensord_get would: a value to open or to send. `name` may be NULL.
tensord_status tensord_replay_new(tensord_store *store, const char *name,
                                  const tensord_replay_options *options, tensord_value **value);
tensord_status tensord_replay_open(tensord_value *value, tensord_replay **replay);
// Its writers and streams stay valid.
void tensord_replay_close(tensord_replay *replay);
tensord_status tensord_replay_describe(tensord_replay *replay, tensord_replay_settings *settings,
                                       int *device);
// The rows' keys, shapes and dtypes, as a TensorDict with no rows; NULL if they are not known yet.
tensord_status tensord_replay_model(tensord_replay *replay, tensord_value **model);
tensord_status tensord_replay_get_stats(tensord_replay *replay, tensord_replay_stats *stats);
tensord_status tensord_replay_set_limits(tensord_replay *replay,
                                         const tensord_replay_limits *limits);
// Removes every row.
tensord_status tensord_replay_empty(tensord_replay *replay);

// With 0 environments, a step is one row. Otherwise it has one for each, along its first dimension.
tensord_status tensord_writer_open(tensord_replay *replay, int64_t environments,
                                   tensord_writer **writer);
void tensord_writer_close(tensord_writer *writer);
// Once this has returned, every process sees the rows, whatever becomes of this one. `mask` and
// `priorities` may be NULL, and otherwise have one value for each row or, for priorities, one in
// all.
tensord_status tensord_writer_add(tensord_writer *writer, tensord_value *step,
                                  const tensord_array *mask, const tensord_array *priorities);
// The same, and quicker, from the leaves of a step in the model's order, depth first.
tensord_status tensord_writer_add_leaves(tensord_writer *writer, const tensord_array *leaves,
                                         size_t count, const tensord_array *mask,
                                         const tensord_array *priorities);
// Many steps, along a first dimension. Each row is atomic, and all are checked before any is added.
tensord_status tensord_writer_extend(tensord_writer *writer, tensord_value *steps,
                                     const tensord_array *mask, const tensord_array *priorities);
// For the environments in `mask`, or with NULL for all.
tensord_status tensord_writer_end_episode(tensord_writer *writer, const tensord_array *mask);

typedef struct tensord_sample_options {
    int64_t batch_size;
    int64_t length; // of windows; 0 for single rows
    bool pad;
    double beta;
    const uint64_t *seed; // NULL to draw from the buffer's generator
    bool moves, pins;     // as for a loader
    int device;
    // For combining the samples of several buffers, adds float64 extras from the moment of the
    // draw. "odds" is the summed weight of all that could be drawn, and the least weight. With
    // priorities, "rarities" is that least over each row's own, which gives its importance weight
    // raised to beta.
    bool tells_odds;
} tensord_sample_options;

tensord_status tensord_replay_sample(tensord_replay *replay, const tensord_sample_options *options,
                                     tensord_value **batch);
// Samples without end, drawn a few ahead where that uses nothing up.
tensord_status tensord_replay_batches(tensord_replay *replay, const tensord_sample_options *options,
                                      tensord_stream **stream);
// For such a stream, from its next batch on.
tensord_status tensord_stream_set_beta(tensord_stream *stream, double beta);
// `priorities` has the shape of `ids`, or only its leading sizes. Rows that have gone are counted.
tensord_status tensord_replay_prioritize(tensord_replay *replay, const tensord_array *ids,
                                         const tensord_array *priorities);

// Rows as they were added: those with these ids, or the oldest `most` whose id is `first_id` or
// more. Their extras are "ids", float64 "priorities", and "previous": the id of the step before, or
// -1.
tensord_status tensord_replay_take(tensord_replay *replay, const tensord_array *ids,
                                   tensord_value **rows);
tensord_status tensord_replay_rows(tensord_replay *replay, int64_t first_id, int64_t most,
                                   tensord_value **rows);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
