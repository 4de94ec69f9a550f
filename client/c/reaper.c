#include "client/c/reaper.h"

#include "shm/host.h"
#include "shm/parallel.h"

// How far a program may run ahead of the GPU, in bytes that it has dropped.
#define BACKLOG_BYTES (INT64_C(256) << 20)
#define IDLE_NANOSECONDS INT64_C(1000000000)
#define NAP_NANOSECONDS INT64_C(100000000)
#define LINGER_NANOSECONDS INT64_C(1000000)

static void wait_for(tensord_store *store, pthread_cond_t *event, int64_t nanoseconds) {
    int64_t end = host_now() + nanoseconds;
    struct timespec time = {end / 1000000000, end % 1000000000};
    pthread_cond_clockwait(event, &store->lock, CLOCK_MONOTONIC, &time);
}

static void nap(tensord_store *store, pthread_cond_t *until) {
    wait_for(store, until, NAP_NANOSECONDS);
}

static int64_t bytes_freed_by(const struct held_block *block) {
    return block->is_of_buffer ? 0 : block->storage.size;
}

static bool is_behind(const struct reaper *reaper, bool wholly) {
    return wholly ? reaper->dropped != NULL : reaper->bytes > BACKLOG_BYTES;
}

// Pinned memory is worth having back while it is still in the cache.
static bool is_pressed(const struct reaper *reaper) {
    return reaper->awaiters || reaper->bytes > BACKLOG_BYTES / 2 || reaper->has_pinned;
}

// Lets drops gather. A round for each would cost the program a wake-up, and the driver's locks.
static void linger(tensord_store *store) {
    struct reaper *reaper = &store->reaper;
    reaper->is_lingering = true;
    if (!is_pressed(reaper)) wait_for(store, &reaper->has_work, LINGER_NANOSECONDS);
    reaper->is_lingering = false;
}

// With the lock held. The blocks stay listed meanwhile, so that a fork finds them.
static void reap_dropped(tensord_store *store) {
    struct reaper *reaper = &store->reaper;
    struct held_block *batch = reaper->dropped;
    reaper->has_pinned = false;
    pthread_mutex_unlock(&store->lock);
    // After any other failure the context is dead, and its work with it.
    bool finished = gpu_finish() != TENSORD_E_CONFLICT;
    for (struct held_block *block = batch; block && finished; block = block->next_dropped)
        if (block->pinned_by) gpu_unpin(block->pinned_by, block->storage.data);
    pthread_mutex_lock(&store->lock);
    if (!finished) {
        nap(store, &reaper->progress);
        return;
    }
    struct held_block **link = &reaper->dropped;
    while (*link != batch) link = &(*link)->next_dropped;
    *link = NULL;
    for (struct held_block *next; batch; batch = next) {
        next = batch->next_dropped;
        reaper->bytes -= bytes_freed_by(batch);
        block_release(batch);
        store->uses--; // the block's; this thread has its own
        store->refs--;
    }
    reaper->rounds++;
    pthread_cond_broadcast(&reaper->progress);
}

// Returns whether any device segment is idle.
static bool unmap_idle(tensord_store *store, bool at_once) {
    bool is_idle = false;
    for (struct mapping **link = &store->mappings; *link; link = &(*link)->next) {
        struct mapping *mapping = *link;
        if (!mapping->device || mapping->users) continue;
        is_idle = true;
        if (!at_once && host_now() - mapping->idle_since < IDLE_NANOSECONDS) continue;
        *link = mapping->next;
        pthread_mutex_unlock(&store->lock);
        mapping_free(mapping);
        pthread_mutex_lock(&store->lock);
        unmap_idle(store, at_once); // from the start, since the list may have changed
        break;
    }
    return is_idle;
}

static void *reap(void *argument) {
    tensord_store *store = argument;
    struct reaper *reaper = &store->reaper;
    pthread_mutex_lock(&store->lock);
    reaper->is_in_driver = true;
    for (int64_t busy = host_now();;) {
        bool has_idle = !reaper->pauses && unmap_idle(store, store->closed);
        if (reaper->dropped && !reaper->pauses) {
            reap_dropped(store);
            linger(store);
            busy = host_now();
        } else if (has_idle || reaper->pauses ||
                   (!store->closed && host_now() - busy < IDLE_NANOSECONDS)) {
            reaper->is_in_driver = false;
            pthread_cond_broadcast(&reaper->progress);
            nap(store, &reaper->has_work);
            reaper->is_in_driver = true;
        } else {
            break;
        }
    }
    reaper->is_in_driver = false;
    reaper->is_running = false;
    pthread_mutex_unlock(&store->lock);
    store_unuse(store);
    return NULL;
}

static void rouse(tensord_store *store) {
    struct reaper *reaper = &store->reaper;
    pthread_t thread;
    pthread_cond_signal(&reaper->has_work);
    if (reaper->is_running || thread_start(&thread, reap, store)) return;
    pthread_detach(thread);
    store_use(store);
    reaper->is_running = true;
}

// The program may never call again, so the work cannot be left for later.
void reaper_unlock(tensord_store *store) {
    struct reaper *reaper = &store->reaper;
    if (reaper->is_running) {
        pthread_mutex_unlock(&store->lock);
        return;
    }
    store_use(store);
    reaper->is_running = reaper->is_in_driver = true;
    for (bool goes_on = true; goes_on && reaper->dropped && !reaper->pauses;) {
        uint64_t rounds = reaper->rounds;
        reap_dropped(store);
        unmap_idle(store, true);
        goes_on = reaper->rounds != rounds;
    }
    reaper->is_running = reaper->is_in_driver = false;
    pthread_cond_broadcast(&reaper->progress);
    pthread_mutex_unlock(&store->lock);
    store_unuse(store);
}

void reaper_add(tensord_store *store, struct held_block *block) {
    block->next_dropped = store->reaper.dropped;
    store->reaper.dropped = block;
    store->reaper.bytes += bytes_freed_by(block);
    store->reaper.has_pinned |= block->pinned_by != 0;
    if (!store->reaper.is_lingering || is_pressed(&store->reaper)) rouse(store);
}

void reaper_forget(tensord_store *store) {
    struct held_block *dropped = store->reaper.dropped;
    store->uses -= store->reaper.is_running;
    store->reaper = REAPER_AT_REST;
    for (struct held_block *next; dropped; dropped = next) {
        next = dropped->next_dropped;
        block_release(dropped);
        store->uses--;
    }
}

void reaper_catch_up(tensord_store *store, bool wholly) {
    struct reaper *reaper = &store->reaper;
    pthread_mutex_lock(&store->lock);
    if (reaper->pauses || !is_behind(reaper, wholly)) {
        pthread_mutex_unlock(&store->lock);
        return;
    }
    void *paused = runtime_pause();
    reaper->awaiters++;
    rouse(store);
    // The round under way may have begun before the last drop, but the next has not.
    uint64_t enough = reaper->rounds + 2;
    while (is_behind(reaper, wholly) && reaper->rounds < enough && reaper->is_running &&
           !reaper->pauses)
        nap(store, &reaper->progress);
    reaper->awaiters--;
    pthread_mutex_unlock(&store->lock);
    runtime_resume(paused);
}

void tensord_pause_reclaiming(tensord_store *store, bool pauses) {
    struct reaper *reaper = &store->reaper;
    void *paused = runtime_pause();
    pthread_mutex_lock(&store->lock);
    reaper->pauses += pauses ? 1 : -(reaper->pauses > 0);
    while (pauses && reaper->is_in_driver) nap(store, &reaper->progress);
    if (reaper->dropped) rouse(store);
    pthread_cond_signal(&reaper->has_work);
    pthread_mutex_unlock(&store->lock);
    runtime_resume(paused);
}
