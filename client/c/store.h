// A connection, and the holds that keep it open.
//
// Locks are taken in this order: the values' lock, the list of stores, a store's. None is held
// while waiting for the daemon or while a hook runs.
#pragma once

#include <pthread.h>

#include "client/c/tensord.h"
#include "proto/channel.h"
#include "proto/endpoint.h"

struct reaper {
    struct held_block *dropped; // newest first
    int64_t bytes;
    uint64_t rounds;
    int pauses, awaiters;
    bool is_running, is_in_driver, is_lingering;
    bool has_pinned; // among the blocks dropped since the last round began
    pthread_cond_t has_work, progress;
};
#define REAPER_AT_REST                                                                             \
    ((struct reaper){.has_work = PTHREAD_COND_INITIALIZER, .progress = PTHREAD_COND_INITIALIZER})

// This end's record of the lane's shelf.
struct shelved {
    int count;
    int64_t bytes;
    uint64_t slots;                         // a bit for each that is in use
    struct held_block *blocks[SHELF_SLOTS]; // oldest first
};

struct tensord_store {
    atomic_int refs; // the user's, one for each value, and one for each use
    atomic_int uses; // one until it is closed, and one for each hold and call
    struct tensord_store *next;
    char socket[SOCKET_PATH_BYTES];
    pid_t pid;
    uint64_t instance;
    bool started;
    _Atomic(const _Atomic uint64_t *) board;
    atomic_bool closed;
    atomic_bool has_leases; // others may be waiting on this connection, so closing must tell them
    _Atomic uint64_t last_id;

    pthread_mutex_t lock; // guards the rest
    pthread_cond_t changed;
    struct channel channel;
    pid_t child; // a private daemon, which this process must reap
    bool greeted;
    _Atomic tensord_status failure; // once set, for good, and after its message
    char failure_message[ERROR_CAPACITY];

    struct call *calls; // sent and not answered
    bool has_reader;    // a waiting thread reads the channel for all of them
    bool has_courier;
    bool is_starved;       // of the memory for the next reply
    size_t hold_count;     // granted, and their release not queued yet
    struct buffer overdue; // ids whose release could not be queued; it has room for them all
    bool writing; // a thread is writing to private blocks, which requests must not see half done
    int kept_out; // requests that wait for it, and go before the next such write
    int readers;  // threads that are copying by themselves, and must not see one either
    _Atomic int64_t served_at; // when the daemon was last known to be there

    struct shelved shelved;
    struct reaper reaper;
    struct mapping *mappings;
    void *blocks; // a tsearch tree, by address

    uint64_t epoch;        // counts forks
    uint64_t frozen_epoch; // holds from before it are shared with a child, and never released
    int child_socket;      // during a fork
    atomic_int generation; // grows in the child of a fork, which inherits no lease or stream
};

struct hold {
    atomic_int refs;
    tensord_store *store;
    uint64_t id, epoch;
};

// Takes over `socket`, even if it fails.
tensord_status store_new(int socket, const char *path, tensord_store **store);
static inline tensord_store *store_ref(tensord_store *store) {
    if (store) atomic_fetch_add_explicit(&store->refs, 1, memory_order_relaxed);
    return store;
}
void store_unref(tensord_store *store);

// The socket stays open while there is a use, since end of file gives up every hold.
static inline tensord_store *store_use(tensord_store *store) {
    atomic_fetch_add_explicit(&store->uses, 1, memory_order_relaxed);
    return store_ref(store);
}
void store_unuse(tensord_store *store);

// With the lock held: ends the connection with the last error, and wakes those who wait.
void store_fail(tensord_store *store, tensord_status status);

// For calls that need no reply: fails if the store is closed, or its daemon is known to have gone.
tensord_status store_check_alive(tensord_store *store);
// Looks at the socket, unless it did a short while before `now`.
bool store_has_hung_up(tensord_store *store, int64_t now);
// Both of those. The next request says why not.
bool store_seems_served(tensord_store *store);

static inline struct hold *hold_ref(struct hold *hold) {
    if (hold) atomic_fetch_add_explicit(&hold->refs, 1, memory_order_relaxed);
    return hold;
}
void hold_unref(struct hold *hold);
// With the lock held.
void hold_release_locked(tensord_store *store, uint64_t id, uint64_t epoch);

void fork_watch(tensord_store *store);
void fork_unwatch(tensord_store *store);

// Brackets a sleep or a long copy, for the hooks.
void *runtime_pause(void);
// Only if a copy of that cost is long. runtime_resume follows either way.
void *runtime_pause_for(int64_t cost);
void runtime_resume(void *paused);
bool runtime_interrupted(void);
// Not while paused.
void *runtime_stream(int device);
// When a wait that starts now must end.
int64_t runtime_deadline(void);
