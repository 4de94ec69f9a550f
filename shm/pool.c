#include "shm/pool.h"

#include <malloc.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "shm/gpu.h"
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

enum {
    SLACK_SHARE = 8,
    SMALL_PAGES = HUGE_PAGE / 4096, // in a huge one, at most
    CLASS_BITS = 3,                 // size classes to each power of two, as a logarithm
    CLASSES = 64 << CLASS_BITS,
    PAGES_PER_PART = 8,
    PAGES_PER_TRIM = 8,
};

enum page_state { ABSENT, PROMISED, RESIDENT };

struct page {
    int users; // the blocks that touch it
    enum page_state state;
    uint64_t idle_since;
    int hole_count; // its small pages that have no memory, though it is resident
    uint64_t holes[SMALL_PAGES / 64];
};

struct pool {
    pthread_mutex_t lock;
    struct pool_usage usage;
    int64_t mapped, promised, idle, charged; // bytes
    int device;
    int64_t granularity; // of a segment's size
    uint64_t period;
    struct segment *segments;
    uint64_t classes_in_use[CLASSES / 64];
    struct block *free[CLASSES], *last_free[CLASSES]; // hollow blocks come last
};

static int size_class(int64_t size) {
    int power = 63 - __builtin_clzll((uint64_t)size);
    return power << CLASS_BITS | (int)((size >> (power - CLASS_BITS)) & ((1 << CLASS_BITS) - 1));
}

static void list_free(struct pool *pool, struct block *block) {
    int class = size_class(block->storage.size);
    block->is_free = true;
    block->is_hollow = false;
    block->prev_free = NULL;
    block->next_free = pool->free[class];
    *(block->next_free ? &block->next_free->prev_free : &pool->last_free[class]) = block;
    pool->free[class] = block;
    pool->classes_in_use[class / 64] |= UINT64_C(1) << class % 64;
}

static void unlist_free(struct pool *pool, struct block *block) {
    int class = size_class(block->storage.size);
    block->is_free = false;
    *(block->prev_free ? &block->prev_free->next_free : &pool->free[class]) = block->next_free;
    *(block->next_free ? &block->next_free->prev_free : &pool->last_free[class]) = block->prev_free;
    if (!pool->free[class]) pool->classes_in_use[class / 64] &= ~(UINT64_C(1) << class % 64);
}

// A good fit in constant time, freed last and so likely still in the cache.
static struct block *find_free(const struct pool *pool, int64_t size) {
    int class = size_class(size);
    struct block *block = pool->free[class];
    for (int tries = 0; block && tries < 8; tries++, block = block->next_free)
        if (block->storage.size >= size) return block;
    class++;
    uint64_t larger = ~UINT64_C(0) << class % 64;
    for (int word = class / 64; word < CLASSES / 64; word++, larger = ~UINT64_C(0))
        if (pool->classes_in_use[word] & larger)
            return pool->free[word * 64 + __builtin_ctzll(pool->classes_in_use[word] & larger)];
    return NULL;
}

static int64_t first_page(const struct block *block) { return block_offset(block) / HUGE_PAGE; }
static int64_t end_page(const struct block *block) {
    return (block_offset(block) + block->storage.size + HUGE_PAGE - 1) / HUGE_PAGE;
}

static void set_state(struct pool *pool, struct page *page, enum page_state state) {
    pool->promised += HUGE_PAGE * ((state == PROMISED) - (page->state == PROMISED));
    pool->usage.resident += HUGE_PAGE * ((state == RESIDENT) - (page->state == RESIDENT));
    page->state = state;
    if (state != ABSENT) return;
    pool->usage.resident += page->hole_count * host_page_size();
    page->hole_count = 0;
    memset(page->holes, 0, sizeof page->holes);
}

// Counts the small pages from `start` to `end` of resident pages that are holes, or are not.
// With `flips`, they become the other.
static int64_t count_small_pages(struct segment *segment, int64_t start, int64_t end, bool holes,
                                 bool flips) {
    int64_t size = host_page_size();
    int64_t bytes = 0;
    for (int64_t at = start / size * size; at < end; at += size) {
        struct page *page = &segment->pages[at / HUGE_PAGE];
        if (page->state != RESIDENT || (holes && !page->hole_count)) {
            at += HUGE_PAGE - at % HUGE_PAGE - size;
            continue;
        }
        int64_t small = at % HUGE_PAGE / size;
        uint64_t bit = UINT64_C(1) << small % 64;
        if (!(page->holes[small / 64] & bit) == holes) continue;
        bytes += size;
        if (!flips) continue;
        page->holes[small / 64] ^= bit;
        page->hole_count += holes ? -1 : 1;
        segment->pool->usage.resident += holes ? size : -size;
    }
    return bytes;
}

static void discard(struct pool *pool, struct segment *segment, int64_t at) {
    if (!pool->device) memfd_discard(segment->fd, at * HUGE_PAGE, HUGE_PAGE);
    set_state(pool, &segment->pages[at], ABSENT);
    pool->idle -= HUGE_PAGE;
}

static void absorb_next(struct block *block) {
    struct block *next = block->after;
    block->storage.size += next->storage.size;
    block->after = next->after;
    if (block->after) block->after->before = block;
    free(next);
}

static void give_back(struct pool *pool, struct block *block) {
    pool->usage.used -= block->storage.size;
    pool->usage.blocks--;
    for (int64_t at = first_page(block); at < end_page(block); at++) {
        struct page *page = &block->segment->pages[at];
        if (--page->users) continue;
        page->idle_since = pool->period;
        if (page->state == RESIDENT) pool->idle += HUGE_PAGE;
        else set_state(pool, page, ABSENT);
    }
    if (block->after && block->after->is_free) {
        unlist_free(pool, block->after);
        absorb_next(block);
    }
    if (block->before && block->before->is_free) {
        block = block->before;
        unlist_free(pool, block);
        absorb_next(block);
    }
    list_free(pool, block);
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

static void segment_free(struct segment *segment) {
    if (segment->base) munmap(segment->base, (size_t)segment->size);
    if (segment->fd >= 0) close(segment->fd);
    for (struct block *block = segment->first, *next; block; block = next) {
        next = block->after;
        free(block);
    }
    free(segment->pages);
    free(segment);
}

static int64_t round_up(int64_t size, int64_t unit) { return (size + unit - 1) / unit * unit; }

// The size of a segment that many blocks will share.
static int64_t slab_size(const struct pool *pool) {
    int64_t size = pool->mapped / (pool->device ? 16 : 4);
    int64_t least = pool->device ? MIN_GPU_SEGMENT : MIN_SEGMENT;
    if (pool->device && least > pool->usage.limit / 16) least = pool->usage.limit / 16 + 1;
    return round_up(size > least ? size : least, pool->granularity);
}

// The daemon never touches device memory. It only needs addresses for it that nothing else has.
static tensord_status back_with_gpu(struct pool *pool, struct segment *segment) {
    TRY(gpu_allocate(pool->device, segment->size, &segment->fd));
    char *base = mmap(NULL, (size_t)segment->size, PROT_NONE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (base == MAP_FAILED)
        return FAIL_ERRNO(TENSORD_E_FULL, "cannot reserve %s of addresses", BYTES(segment->size));
    segment->base = base;
    for (int64_t at = 0; at < segment->size / HUGE_PAGE; at++)
        set_state(pool, &segment->pages[at], RESIDENT);
    pool->idle += segment->size;
    return TENSORD_OK;
}

static tensord_status back_with_memfd(struct segment *segment) {
    TRY(memfd_new("tensord-segment", segment->size, &segment->fd));
    return memfd_map(segment->fd, segment->size, &segment->base);
}

static tensord_status segment_new(struct pool *pool, int64_t size, struct block **whole) {
    static _Atomic uint64_t last_id;
    struct segment *segment = malloc(sizeof *segment);
    if (!segment) return FAIL_NOMEM();
    *segment = (struct segment){pool, pool->segments, ++last_id, -1, .size = size};
    segment->first = calloc(1, sizeof *segment->first);
    segment->pages = calloc((size_t)(size / HUGE_PAGE), sizeof *segment->pages);
    tensord_status status = segment->first && segment->pages ? TENSORD_OK : FAIL_NOMEM();
    if (!status) status = pool->device ? back_with_gpu(pool, segment) : back_with_memfd(segment);
    if (status) {
        segment_free(segment);
        return status;
    }
    *whole = segment->first;
    **whole =
        (struct block){{0, segment->base, size, block_destroy, pool->device}, .segment = segment};
    list_free(pool, *whole);
    pool->segments = segment;
    pool->mapped += size;
    pool->usage.segments++;
    return TENSORD_OK;
}

static bool is_empty(const struct segment *segment) {
    return segment->first->is_free && !segment->first->after;
}

static int64_t trim(struct pool *pool, uint64_t before, int64_t quota);

// Under a limit on addresses, idle segments make way and a slab may have to do with less.
static tensord_status grow_on_host(struct pool *pool, int64_t needed, int64_t wanted,
                                   struct block **whole) {
    if (spare_now(pool->promised).addresses - HEADROOM < wanted) trim(pool, UINT64_MAX, INT64_MAX);
    int64_t room = spare_now(pool->promised).addresses - HEADROOM;
    if (room < needed)
        return FAIL(TENSORD_E_FULL,
                    "asked for %s, but the daemon's limit on address space leaves only %s",
                    BYTES(needed), BYTES(room > 0 ? room : 0));
    return segment_new(pool, wanted < room ? wanted : room / HUGE_PAGE * HUGE_PAGE, whole);
}

// On a GPU the budget bounds whole segments, so idle ones make way and a slab may have to do with
// less.
static tensord_status grow(struct pool *pool, int64_t size, struct block **whole) {
    int64_t needed = round_up(size, pool->granularity);
    int64_t wanted = needed > slab_size(pool) ? needed : slab_size(pool);
    if (!pool->device) return grow_on_host(pool, needed, wanted, whole);
    int64_t limit = round_up(pool->usage.limit, pool->granularity);
    if (pool->mapped + wanted <= limit && !segment_new(pool, wanted, whole)) return TENSORD_OK;
    trim(pool, UINT64_MAX, INT64_MAX);
    if (pool->mapped + needed <= limit) return segment_new(pool, needed, whole);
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

// Makes `rest` of all but the first `size` bytes of `block`.
static void cut(struct block *block, int64_t size, struct block *rest) {
    *rest = (struct block){block->storage, block->segment, .before = block, .after = block->after};
    rest->storage.data += size;
    rest->storage.size -= size;
    if (rest->after) rest->after->before = rest;
    block->after = rest;
    block->storage.size = size;
}

// Takes `size` bytes, `lead` bytes into the free `*block`, and leaves the rest free.
static tensord_status carve(struct pool *pool, struct block **block, int64_t lead, int64_t size) {
    bool has_tail = (*block)->storage.size > lead + size;
    struct block *middle = lead ? malloc(sizeof *middle) : NULL;
    struct block *tail = has_tail ? malloc(sizeof *tail) : NULL;
    if ((lead && !middle) || (has_tail && !tail)) {
        free(middle);
        free(tail);
        return FAIL_NOMEM();
    }
    unlist_free(pool, *block);
    if (middle) {
        cut(*block, lead, middle);
        list_free(pool, *block);
        *block = middle;
    }
    if (tail) {
        cut(*block, size, tail);
        list_free(pool, tail);
    }
    return TENSORD_OK;
}

static int64_t alignment_of(int64_t size) {
    return round_up(size, LEAF_ALIGNMENT) < host_page_size() ? LEAF_ALIGNMENT : host_page_size();
}

static int64_t lead_in(const struct block *block, int64_t size) {
    return -block_offset(block) & (alignment_of(size) - 1);
}

// What new blocks lack: whole pages, and bytes in the holes of others.
struct lack {
    int64_t pages, holes;
};

static int64_t holes_under(const struct block *block, bool fills) {
    int64_t start = block_offset(block);
    return count_small_pages(block->segment, start, start + block->storage.size, true, fills);
}

static tensord_status take(struct pool *pool, int64_t size, bool may_wait, struct storage **taken,
                           struct lack *lack) {
    struct block *block = find_free(pool, size);
    if (block && lead_in(block, size) + size > block->storage.size)
        block = find_free(pool, size + alignment_of(size));
    if (block && would_strand(pool, block, size)) block = NULL;
    if (!block && pool->device && !may_wait) return STATUS_DEFER;
    if (!block) TRY(grow(pool, size, &block));
    TRY(carve(pool, &block, lead_in(block, size), size));
    bool meets_holes = false;
    for (int64_t at = first_page(block); at < end_page(block); at++) {
        struct page *page = &block->segment->pages[at];
        if (page->hole_count && !page->users) discard(pool, block->segment, at); // to be huge again
        meets_holes |= page->hole_count > 0;
        if (!page->users++ && page->state == RESIDENT) pool->idle -= HUGE_PAGE;
        if (page->state == ABSENT) set_state(pool, page, PROMISED);
        lack->pages += page->state != RESIDENT;
    }
    if (meets_holes) lack->holes += holes_under(block, false);
    pool->usage.used += size;
    pool->usage.blocks++;
    block->storage.refs = 1;
    *taken = &block->storage;
    return TENSORD_OK;
}

static bool is_due(const struct page *page, uint64_t before) {
    return !page->users && page->state == RESIDENT && page->idle_since < before;
}

static bool is_all_due(const struct segment *segment, uint64_t before) {
    for (int64_t at = 0; at < segment->size / HUGE_PAGE; at++)
        if (!is_due(&segment->pages[at], before)) return false;
    return true;
}

// Discards up to `quota` pages that have been idle since before a period, and closes segments that
// are left with nothing. Returns what remains of the quota.
static int64_t trim(struct pool *pool, uint64_t before, int64_t quota) {
    for (struct segment **link = &pool->segments; *link && quota;) {
        struct segment *segment = *link;
        bool unused = true;
        bool goes_whole = pool->device && is_all_due(segment, before);
        for (int64_t at = 0; at < segment->size / HUGE_PAGE; at++) {
            struct page *page = &segment->pages[at];
            if (pool->device ? goes_whole : quota && is_due(page, before)) {
                discard(pool, segment, at);
                quota -= quota > 0;
            }
            unused &= page->state == ABSENT;
        }
        if (!unused) {
            link = &segment->next;
            continue;
        }
        *link = segment->next;
        unlist_free(pool, segment->first);
        pool->mapped -= segment->size;
        pool->usage.segments--;
        segment_free(segment);
    }
    return quota;
}

// Gives back the whole small pages of a free block, and moves it to the end of its class.
static void hollow_out(struct pool *pool, struct block *block) {
    int64_t start = round_up(block_offset(block), host_page_size());
    int64_t end = (block_offset(block) + block->storage.size) / host_page_size() * host_page_size();
    if (count_small_pages(block->segment, start, end, false, true))
        memfd_discard(block->segment->fd, start, end - start);
    block->is_hollow = true;
    if (!block->next_free) return;
    struct block **last = &pool->last_free[size_class(block->storage.size)];
    unlist_free(pool, block);
    block->is_free = true;
    block->prev_free = *last;
    block->next_free = NULL;
    *last = (*last)->next_free = block;
}

// Until at most `resident` bytes are, if that can be. The largest gaps go first.
static void close_gaps(struct pool *pool, int64_t resident) {
    for (int class = CLASSES - 1; class >= size_class(host_page_size()); class--)
        while (pool->usage.resident > resident && pool->free[class] &&
               !pool->free[class]->is_hollow)
            hollow_out(pool, pool->free[class]);
}

// Touching memory that is not there kills a process, so ask first. Idle memory makes way, and then
// the gaps between blocks. `more` is needed beside the pages that have been promised.
static tensord_status check_available(struct pool *pool, int64_t asked, int64_t more) {
    int64_t needed = pool->promised + more;
    int64_t allowed = pool->usage.limit - pool->charged - needed;
    int64_t excess = pool->usage.resident - allowed;
    if (excess > 0 && pool->idle) trim(pool, UINT64_MAX, (excess + HUGE_PAGE - 1) / HUGE_PAGE);
    int64_t slack = SLACK + pool->usage.limit / SLACK_SHARE;
    if (pool->usage.resident - allowed > slack) close_gaps(pool, allowed + slack);
    int64_t left = spare_now(needed).memory - HEADROOM;
    if (left < 0) {
        malloc_trim(0);
        int64_t enough = pool->usage.resident + left - HUGE_PAGE;
        trim(pool, UINT64_MAX, INT64_MAX);
        if (enough >= pool->usage.used - pool->charged - asked) close_gaps(pool, enough);
        left = spare_now(needed).memory - HEADROOM;
    }
    if (left >= 0) return TENSORD_OK;
    return FAIL(TENSORD_E_FULL, "asked for %s, but the machine or its cgroup has only %s to spare",
                BYTES(asked), BYTES(left + needed > 0 ? left + needed : 0));
}

static tensord_status check_budget(const struct pool *pool, int64_t asked) {
    int64_t left = pool->usage.limit - pool->usage.used;
    if (asked <= left) return TENSORD_OK;
    return FAIL(TENSORD_E_FULL, "the store%s is full: asked for %s with %s free of %s",
                pool->device ? "'s share of the GPU" : "", BYTES(asked), BYTES(left),
                BYTES(pool->usage.limit));
}

// Only the pages at a block's two ends can have holes, as only they have other users.
static tensord_status fill_holes(const struct block *block) {
    int64_t start = block_offset(block);
    int64_t end = start + block->storage.size;
    for (int64_t at = start, next; at < end; at = next) {
        next = round_up(at + 1, HUGE_PAGE) < end ? round_up(at + 1, HUGE_PAGE) : end;
        if (block->segment->pages[at / HUGE_PAGE].hole_count)
            TRY(memfd_fill(block->segment->fd, at, next - at));
    }
    holes_under(block, true);
    return TENSORD_OK;
}

static int64_t rounded(int64_t size) { return round_up(size, alignment_of(size)); }

static tensord_status take_all(struct pool *pool, int count, const int64_t *sizes, bool may_wait,
                               struct storage **blocks, int64_t *fresh) {
    int64_t asked = 0;
    for (int at = 0; at < count; at++)
        if (__builtin_add_overflow(asked, rounded(sizes[at]), &asked)) asked = INT64_MAX;
    TRY(check_budget(pool, asked));
    tensord_status status = TENSORD_OK;
    struct lack lack = {0};
    int taken = 0;
    while (taken < count &&
           !(status = take(pool, rounded(sizes[taken]), may_wait, &blocks[taken], &lack)))
        taken++;
    if (!status && (lack.pages || lack.holes)) status = check_available(pool, asked, lack.holes);
    for (int at = 0; lack.holes && !status && at < count; at++)
        status = fill_holes((struct block *)blocks[at]);
    *fresh = lack.pages;
    if (!status) return TENSORD_OK;
    while (taken) give_back(pool, (struct block *)blocks[--taken]);
    trim(pool, 0, 1); // closes segments that were opened in vain
    return status;
}

struct population {
    struct page_run {
        struct segment *segment;
        int64_t first, count;
    } *runs;
    atomic_bool failed;
};

static void populate_run(void *context, int64_t part) {
    struct population *population = context;
    struct page_run run = population->runs[part];
    struct segment *segment = run.segment;
    if (memfd_populate(segment->fd, segment->base, run.first * HUGE_PAGE, run.count * HUGE_PAGE))
        population->failed = true;
    // Counted as resident even after a failure, so that what did arrive gets trimmed.
    pthread_mutex_lock(&segment->pool->lock);
    for (int64_t at = run.first; at < run.first + run.count; at++)
        set_state(segment->pool, &segment->pages[at], RESIDENT);
    pthread_mutex_unlock(&segment->pool->lock);
}

// Lists the pages of the blocks that lack memory, in runs.
static int64_t list_runs(struct storage *const *blocks, int count, struct page_run *runs) {
    int64_t listed = 0;
    for (int index = 0; index < count; index++) {
        const struct block *block = (const struct block *)blocks[index];
        for (int64_t at = first_page(block); at < end_page(block); at++) {
            if (block->segment->pages[at].state == RESIDENT) continue;
            struct page_run *last = listed ? &runs[listed - 1] : NULL;
            int64_t gap =
                last && last->segment == block->segment ? at - last->first - last->count : 1;
            if (gap == -1) continue; // shared with the block before
            if (!gap && last->count < PAGES_PER_PART) last->count++;
            else runs[listed++] = (struct page_run){block->segment, at, 1};
        }
    }
    return listed;
}

tensord_status pool_allocate(struct pool *pool, int count, const int64_t *sizes,
                             struct runner *runner, struct storage **blocks) {
    int64_t fresh = 0;
    int64_t run_count = 0;
    struct population population = {0};
    pthread_mutex_lock(&pool->lock);
    tensord_status status = take_all(pool, count, sizes, runner, blocks, &fresh);
    if (!status && fresh) population.runs = malloc((size_t)fresh * sizeof *population.runs);
    if (population.runs) run_count = list_runs(blocks, count, population.runs);
    pthread_mutex_unlock(&pool->lock);
    if (status || !fresh) return status;

    parallel_for(runner, run_count, populate_run, &population);
    if (!population.runs) status = FAIL_NOMEM();
    else if (population.failed) status = FAIL(TENSORD_E_FULL, "the system has no memory to give");
    free(population.runs);
    for (int at = 0; at < count && status; at++) storage_unref(blocks[at]);
    return status;
}

// The caller takes a charge from the heap, so this also lifts the fence again. The heap may have
// half of the addresses that segments leave.
static tensord_status check_heap(int64_t asked) {
    int64_t left = spare_now(0).heap - HEADROOM / 2;
    if (asked <= left) return TENSORD_OK;
    return FAIL(TENSORD_E_FULL, "asked for %s, but the limit on the daemon's heap leaves only %s",
                BYTES(asked), BYTES(left > 0 ? left : 0));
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
    tensord_status status = check_budget(pool, more);
    if (!status && more > 0) status = check_available(pool, more, more);
    if (!status && more > 0) status = check_heap(more);
    if (!status) set_charge(pool, *charge, bytes);
    pthread_mutex_unlock(&pool->lock);
    return status;
}

tensord_status pool_new(int64_t limit, struct pool **pool) {
    *pool = calloc(1, sizeof **pool);
    if (!*pool) return FAIL_NOMEM();
    pthread_mutex_init(&(*pool)->lock, NULL);
    (*pool)->usage.limit = limit;
    (*pool)->period = 1;
    (*pool)->granularity = HUGE_PAGE;
    return TENSORD_OK;
}

tensord_status pool_new_on_gpu(int64_t limit, int device, int64_t granularity, struct pool **pool) {
    TRY(pool_new(limit, pool));
    (*pool)->device = device;
    (*pool)->granularity = round_up(HUGE_PAGE, granularity);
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

struct pool_usage pool_usage(struct pool *pool) {
    pthread_mutex_lock(&pool->lock);
    struct pool_usage usage = pool->usage;
    pthread_mutex_unlock(&pool->lock);
    return usage;
}

bool pool_has_idle_memory(struct pool *pool) {
    pthread_mutex_lock(&pool->lock);
    bool idle = pool->idle > 0 && !pool->device;
    for (const struct segment *segment = pool->segments; segment && pool->device;
         segment = segment->next)
        idle |= is_empty(segment);
    pthread_mutex_unlock(&pool->lock);
    return idle;
}

void pool_age(struct pool *pool) {
    pthread_mutex_lock(&pool->lock);
    pool->period++;
    pthread_mutex_unlock(&pool->lock);
}

bool pool_trim(struct pool *pool) {
    pthread_mutex_lock(&pool->lock);
    bool more = trim(pool, pool->period - 1, PAGES_PER_TRIM) == 0;
    pthread_mutex_unlock(&pool->lock);
    return more;
}

void pool_shed(struct pool *pool) {
    pthread_mutex_lock(&pool->lock);
    trim(pool, UINT64_MAX, INT64_MAX);
    pthread_mutex_unlock(&pool->lock);
}
