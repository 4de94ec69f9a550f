// The store's memory: blocks carved from segments, under a budget. Safe to use from any thread.
//
// Memory stays for reuse when its blocks are gone, until pool_trim. Where scattered blocks keep too
// much of it, the gaps between them lose theirs too. All bookkeeping is private.
#pragma once

#include "shm/parallel.h"
#include "shm/segment.h"

struct pool;

struct pool_usage {
    int64_t limit, used, resident, blocks, segments;
};

tensord_status pool_new(int64_t limit, struct pool **pool);
tensord_status pool_new_on_gpu(int64_t limit, int device, int64_t granularity, struct pool **pool);
// Memory that other processes have mapped keeps its contents.
void pool_free(struct pool *pool);
void pool_raise_limit(struct pool *pool, int64_t limit);
struct pool_usage pool_usage(struct pool *pool);

// Frees the blocks that nobody needs. The pool calls it before any refusal, on the thread that
// asks.
typedef void reclaimer(void *context);
void pool_set_reclaimer(struct pool *pool, reclaimer *function, void *context);
// Whether a thread has called it, and has yet to try again.
bool pool_is_short(struct pool *pool);
// Within the budget.
bool pool_has_room(struct pool *pool, int64_t bytes);
// What a block takes that is asked for with this size.
int64_t pool_block_size(int64_t size);

// All of the blocks or none, each with one reference and stale contents. One of a page or more has
// whole pages, so that it can be pinned. Without a runner, a GPU's pool gives STATUS_DEFER rather
// than wait for the driver.
tensord_status pool_allocate(struct pool *pool, int count, const int64_t *sizes,
                             struct runner *runner, struct storage **blocks);

// Counts private memory against the host's budget, before the caller takes it. `*charge` is NULL
// at first, and then a block of `bytes` without data, which gives them back when it goes.
tensord_status pool_charge(struct pool *pool, int64_t bytes, struct storage **charge);

// NULL if the storage is not a pool's.
struct block *block_of(struct storage *storage);

bool pool_has_idle_memory(struct pool *pool);
// Starts a new period. Memory that was idle for all of the last one is due to be trimmed.
void pool_age(struct pool *pool);
// Gives some of what is due back to the system. Returns whether more is due.
bool pool_trim(struct pool *pool);
// Gives all idle memory back at once.
void pool_shed(struct pool *pool);
