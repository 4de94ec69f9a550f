#include "shm/pool.h"

#include <malloc.h>

#include "shm/gaps.h"
#include "shm/host.h"
#include "shm/memfd.h"
#include "shm/spare.h"
#include "tensor/plan.h"

// A new segment is at least a quarter of all before it, so their number grows with the logarithm.
#define MIN_SEGMENT (INT64_C(64) << 20)
// On a GPU all of a segment takes memory at once.
#define MIN_GPU_SEGMENT (INT64_C(32) << 20)
// Gaps may keep this much past the budget, and an eighth of it. Giving them back is slow, and
// breaks up huge pages.
#define SLACK (INT64_C(16) << 20)

enum { SLACK_SHARE = 8, PAGES_PER_TRIM = 8 };

struct pool {
    pthread_mutex_t lock;
    struct pool_usage usage; // but for `resident`
    struct residency residency;
    int64_t mapped, charged; // bytes
    int device;
    int64_t granularity; // of a segment's size
    struct segment *segments;
    struct gaps gaps;
    reclaimer *reclaim;
    void *reclaim_context;
    int reclaiming; // threads
};

static void give_back(struct pool *pool, struct block *block) {
    pool->usage.used -= block->storage.size;
    pool->usage.blocks--;
    block_vacate_pages(block);
    gaps_add(&pool->gaps, block);
}

struct charge {
    struct block block;
    struct pool *pool;
};

static void set_charge(struct pool *pool, struct storage *charge, int64_t bytes) {
    pool->usage.used += bytes - charge->size;
    pool->charged += bytes - charge->size;
    charge->size = bytes;
}

static void block_destroy(struct storage *storage) {
    struct block *block = (struct block *)storage;
    struct pool *pool = block->segment ? block->segment->pool : ((struct charge *)block)->pool;
    pthread_mutex_lock(&pool->lock);
    if (block->segment) {
        give_back(pool, block);
    } else {
        set_charge(pool, storage, 0);
        free(block);
    }
    pthread_mutex_unlock(&pool->lock);
}

struct block *block_of(struct storage *storage) {
    return storage && storage->destroy == block_destroy ? (struct block *)storage : NULL;
}

// The size of a segment that many blocks will share.
static int64_t slab_size(const struct pool *pool) {
    int64_t size = pool->mapped / (pool->device ? 16 : 4);
    int64_t smallest =
        pool->device ? least(MIN_GPU_SEGMENT, pool->usage.limit / 16 + 1) : MIN_SEGMENT;
    return round_up_to(size > smallest ? size : smallest, pool->granularity);
}

static tensord_status add_segment(struct pool *pool, int64_t size, struct block **whole) {
    struct segment *segment = NULL;
    TRY(segment_new(&pool->residency, pool->device, size, &segment));
    segment->pool = pool;
    segment->next = pool->segments;
    pool->segments = segment;
    pool->mapped += size;
    pool->usage.segments++;
    *whole = segment->first;
    (*whole)->storage.destroy = block_destroy;
    gaps_add(&pool->gaps, *whole);
    return TENSORD_OK;
}

static bool is_empty(const struct segment *segment) {
    return segment->first->is_free && !segment->first->after;
}

// Discards up to `quota` pages that have been idle since before a period, and closes segments that
// are left with nothing. Returns what remains of the quota.
static int64_t trim(struct pool *pool, uint64_t before, int64_t quota) {
    for (struct segment **link = &pool->segments; *link && quota;) {
        struct segment *segment = *link;
        if (!segment_trim(segment, before, &quota)) {
            link = &segment->next;
            continue;
        }
        *link = segment->next;
        gaps_remove(&pool->gaps, segment->first);
        pool->mapped -= segment->size;
        pool->usage.segments--;
        segment_free(segment);
    }
    return quota;
}

static void shed(struct pool *pool) { trim(pool, UINT64_MAX, INT64_MAX); }

// Under a limit on addresses, idle segments make way and a slab may have to do with less.
static tensord_status grow_on_host(struct pool *pool, int64_t needed, int64_t wanted,
                                   struct block **whole) {
    if (spare_now(pool->residency.promised).addresses - HEADROOM < wanted) shed(pool);
    int64_t room = spare_now(pool->residency.promised).addresses - HEADROOM;
    if (room < needed)
        return FAIL(TENSORD_E_FULL,
                    "asked for %s, but the daemon's limit on address space leaves only %s",
                    BYTES(needed), BYTES(room > 0 ? room : 0));
    return add_segment(pool, wanted < room ? wanted : room / HUGE_PAGE * HUGE_PAGE, whole);
}

// On a GPU the budget bounds whole segments, so idle ones make way and a slab may have to do with
// less.
static tensord_status grow(struct pool *pool, int64_t size, struct block **whole) {
    int64_t needed = round_up_to(size, pool->granularity);
    int64_t wanted = needed > slab_size(pool) ? needed : slab_size(pool);
    if (!pool->device) return grow_on_host(pool, needed, wanted, whole);
    int64_t limit = round_up_to(pool->usage.limit, pool->granularity);
    if (pool->mapped + wanted <= limit && !add_segment(pool, wanted, whole)) return TENSORD_OK;
    shed(pool);
    if (pool->mapped + needed <= limit) return add_segment(pool, needed, whole);
    return FAIL(TENSORD_E_FULL,
                "the store's share of the GPU is full: asked for %s in one piece, with %s of %s "
                "taken by segments that are in use",
                BYTES(size), BYTES(pool->mapped), BYTES(pool->usage.limit));
}

// One small block that lasts would keep all of a GPU segment that was made for a large one.
static bool would_strand(const struct pool *pool, const struct block *block, int64_t size) {
    return pool->device && block->segment->size > 2 * slab_size(pool) && size < slab_size(pool) &&
           is_empty(block->segment);
}

static int64_t alignment_of(int64_t size) {
    return round_up_to(size, LEAF_ALIGNMENT) < host_page_size() ? LEAF_ALIGNMENT : host_page_size();
}

static int64_t lead_in(const struct block *block, int64_t size) {
    return -block_offset(block) & (alignment_of(size) - 1);
}

static tensord_status take(struct pool *pool, int64_t size, bool may_wait, struct storage **taken,
                           struct lack *lack) {
    struct block *block = gaps_find(&pool->gaps, size);
    if (block && lead_in(block, size) + size > block->storage.size)
        block = gaps_find(&pool->gaps, size + alignment_of(size));
    if (block && would_strand(pool, block, size)) block = NULL;
    if (!block && pool->device && !may_wait) return STATUS_DEFER;
    if (!block) TRY(grow(pool, size, &block));
    TRY(gaps_carve(&pool->gaps, &block, lead_in(block, size), size));
    block_occupy_pages(block, lack);
    pool->usage.used += size;
    pool->usage.blocks++;
    block->storage.refs = 1;
    *taken = &block->storage;
    return TENSORD_OK;
}

// Idle memory makes way for `needed` bytes within the budget, and then the gaps between blocks.
static void keep_to_budget(struct pool *pool, int64_t needed) {
    const struct residency *residency = &pool->residency;
    int64_t allowed = pool->usage.limit - pool->charged - needed;
    int64_t excess = residency->resident - allowed;
    if (excess > 0 && residency->idle) trim(pool, UINT64_MAX, (excess + HUGE_PAGE - 1) / HUGE_PAGE);
    int64_t most = allowed + SLACK + pool->usage.limit / SLACK_SHARE;
    if (residency->resident > most) gaps_close(&pool->gaps, residency, most);
}

// Touching memory that is not there kills a process, so ask first. Beside the pages that have been
// promised, `holes` are about to be filled, and the caller is about to take `heap`, which is why
// that is not fenced off.
static tensord_status check_available(struct pool *pool, int64_t asked, int64_t holes,
                                      int64_t heap) {
    int64_t promised = pool->residency.promised + holes;
    keep_to_budget(pool, promised + heap);
    struct spare spare = spare_now(promised);
    int64_t lacking = heap + HEADROOM - spare.memory;
    if (lacking > 0) {
        malloc_trim(0);
        int64_t enough = pool->residency.resident - lacking - HUGE_PAGE;
        shed(pool);
        if (enough >= pool->usage.used - pool->charged - asked)
            gaps_close(&pool->gaps, &pool->residency, enough);
        spare = spare_now(promised);
    }
    int64_t left = spare.memory + promised - HEADROOM;
    if (left < promised + heap)
        return FAIL(TENSORD_E_FULL,
                    "asked for %s, but the machine or its cgroup has only %s to spare",
                    BYTES(asked), BYTES(left > 0 ? left : 0));
    left = spare.heap - HEADROOM / 2; // the heap may have half of the addresses that segments leave
    if (!heap || heap <= left) return TENSORD_OK;
    return FAIL(TENSORD_E_FULL, "asked for %s, but the limit on the daemon's heap leaves only %s",
                BYTES(asked), BYTES(left > 0 ? left : 0));
}

static tensord_status check_budget(const struct pool *pool, int64_t asked) {
    int64_t left = pool->usage.limit - pool->usage.used;
    if (asked <= left) return TENSORD_OK;
    return FAIL(TENSORD_E_FULL,
                "the store%s is full: asked for %s with %s free of %s (a budget that %s sets)",
                pool->device ? "'s share of the GPU" : "", BYTES(asked), BYTES(left),
                BYTES(pool->usage.limit),
                pool->device ? "gpu_memory= or --gpu-memory" : "memory= or --memory");
}

int64_t pool_block_size(int64_t size) { return round_up_to(size, alignment_of(size)); }

static tensord_status take_all(struct pool *pool, int count, const int64_t *sizes, bool may_wait,
                               struct storage **blocks, int64_t *fresh) {
    int64_t asked = 0;
    for (int at = 0; at < count; at++)
        if (__builtin_add_overflow(asked, pool_block_size(sizes[at]), &asked)) asked = INT64_MAX;
    TRY(check_budget(pool, asked));
    tensord_status status = TENSORD_OK;
    struct lack lack = {0};
    int taken = 0;
    while (taken < count &&
           !(status = take(pool, pool_block_size(sizes[taken]), may_wait, &blocks[taken], &lack)))
        taken++;
    if (!status && (lack.pages || lack.holes)) status = check_available(pool, asked, lack.holes, 0);
    for (int at = 0; lack.holes && !status && at < count; at++)
        status = block_fill_holes((struct block *)blocks[at]);
    *fresh = lack.pages;
    if (!status) return TENSORD_OK;
    while (taken) give_back(pool, (struct block *)blocks[--taken]);
    trim(pool, 0, 1); // closes segments that were opened in vain
    return status;
}

// With the lock held, which it lets go of meanwhile. Says whether to try again.
static bool reclaim(struct pool *pool) {
    if (!pool->reclaim) return false;
    pool->reclaiming++;
    pthread_mutex_unlock(&pool->lock);
    pool->reclaim(pool->reclaim_context);
    pthread_mutex_lock(&pool->lock);
    pool->reclaiming--;
    return true;
}

struct population {
    struct page_run *runs;
    atomic_bool failed;
};

static void populate_run(void *context, int64_t part) {
    struct population *population = context;
    struct page_run run = population->runs[part];
    if (page_run_populate(run)) population->failed = true;
    pthread_mutex_lock(&run.segment->pool->lock);
    page_run_settle(run);
    pthread_mutex_unlock(&run.segment->pool->lock);
}

tensord_status pool_allocate(struct pool *pool, int count, const int64_t *sizes,
                             struct runner *runner, struct storage **blocks) {
    int64_t fresh = 0;
    int64_t run_count = 0;
    struct population population = {0};
    pthread_mutex_lock(&pool->lock);
    tensord_status status = take_all(pool, count, sizes, runner, blocks, &fresh);
    if (status == TENSORD_E_FULL && reclaim(pool))
        status = take_all(pool, count, sizes, runner, blocks, &fresh);
    if (!status && fresh) population.runs = malloc((size_t)fresh * sizeof *population.runs);
    if (population.runs) run_count = page_runs_list(blocks, count, population.runs);
    pthread_mutex_unlock(&pool->lock);
    if (status || !fresh) return status;

    parallel_for(runner, run_count, populate_run, &population);
    if (!population.runs) status = FAIL_NOMEM();
    else if (population.failed) status = FAIL(TENSORD_E_FULL, "the system has no memory to give");
    free(population.runs);
    for (int at = 0; at < count && status; at++) storage_unref(blocks[at]);
    return status;
}

static tensord_status check_charge(struct pool *pool, int64_t more) {
    TRY(check_budget(pool, more));
    return more > 0 ? check_available(pool, more, 0, more) : TENSORD_OK;
}

tensord_status pool_charge(struct pool *pool, int64_t bytes, struct storage **charge) {
    if (!*charge) {
        struct charge *made = malloc(sizeof *made);
        if (!made) return FAIL_NOMEM();
        *made = (struct charge){{{1, .destroy = block_destroy}}, pool};
        *charge = &made->block.storage;
    }
    int64_t more = bytes - (*charge)->size;
    pthread_mutex_lock(&pool->lock);
    tensord_status status = check_charge(pool, more);
    if (status && reclaim(pool)) status = check_charge(pool, more);
    if (!status) set_charge(pool, *charge, bytes);
    pthread_mutex_unlock(&pool->lock);
    return status;
}

tensord_status pool_new(int64_t limit, struct pool **pool) {
    *pool = calloc(1, sizeof **pool);
    if (!*pool) return FAIL_NOMEM();
    pthread_mutex_init(&(*pool)->lock, NULL);
    (*pool)->usage.limit = limit;
    (*pool)->residency.period = 1;
    (*pool)->granularity = HUGE_PAGE;
    return TENSORD_OK;
}

tensord_status pool_new_on_gpu(int64_t limit, int device, int64_t granularity, struct pool **pool) {
    TRY(pool_new(limit, pool));
    (*pool)->device = device;
    (*pool)->granularity = round_up_to(HUGE_PAGE, granularity);
    return TENSORD_OK;
}

void pool_free(struct pool *pool) {
    for (struct segment *segment = pool->segments, *next; segment; segment = next) {
        next = segment->next;
        segment_free(segment);
    }
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

void pool_raise_limit(struct pool *pool, int64_t limit) {
    pthread_mutex_lock(&pool->lock);
    if (limit > pool->usage.limit) pool->usage.limit = limit;
    pthread_mutex_unlock(&pool->lock);
}

void pool_set_reclaimer(struct pool *pool, reclaimer *function, void *context) {
    pool->reclaim = function;
    pool->reclaim_context = context;
}

bool pool_is_short(struct pool *pool) {
    pthread_mutex_lock(&pool->lock);
    bool is_short = pool->reclaiming;
    pthread_mutex_unlock(&pool->lock);
    return is_short;
}

bool pool_has_room(struct pool *pool, int64_t bytes) {
    pthread_mutex_lock(&pool->lock);
    if (bytes > pool->usage.limit - pool->usage.used) reclaim(pool);
    bool has_room = bytes <= pool->usage.limit - pool->usage.used;
    pthread_mutex_unlock(&pool->lock);
    return has_room;
}

struct pool_usage pool_usage(struct pool *pool) {
    pthread_mutex_lock(&pool->lock);
    struct pool_usage usage = pool->usage;
    usage.resident = pool->residency.resident;
    pthread_mutex_unlock(&pool->lock);
    return usage;
}

bool pool_has_idle_memory(struct pool *pool) {
    pthread_mutex_lock(&pool->lock);
    bool idle = pool->residency.idle > 0 && !pool->device;
    for (const struct segment *segment = pool->segments; segment && pool->device;
         segment = segment->next)
        idle |= is_empty(segment);
    pthread_mutex_unlock(&pool->lock);
    return idle;
}

void pool_age(struct pool *pool) {
    pthread_mutex_lock(&pool->lock);
    pool->residency.period++;
    pthread_mutex_unlock(&pool->lock);
}

bool pool_trim(struct pool *pool) {
    pthread_mutex_lock(&pool->lock);
    bool more = trim(pool, pool->residency.period - 1, PAGES_PER_TRIM) == 0;
    pthread_mutex_unlock(&pool->lock);
    return more;
}

void pool_shed(struct pool *pool) {
    pthread_mutex_lock(&pool->lock);
    shed(pool);
    pthread_mutex_unlock(&pool->lock);
}
