#include "shm/segment.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "shm/gpu.h"
#include "shm/host.h"
#include "shm/memfd.h"

enum {
    SMALL_PAGES = HUGE_PAGE / 4096, // in a huge one, at most
    PAGES_PER_RUN = 8,
};

enum page_state { ABSENT, PROMISED, RESIDENT };

struct page {
    int users; // the blocks that touch it
    enum page_state state;
    uint64_t idle_since;
    int hole_count; // its small pages that have no memory, though it is resident
    uint64_t holes[SMALL_PAGES / 64];
};

static int64_t first_page(const struct block *block) { return block_offset(block) / HUGE_PAGE; }

static int64_t end_page(const struct block *block) {
    return (block_offset(block) + block->storage.size + HUGE_PAGE - 1) / HUGE_PAGE;
}

static void set_state(struct residency *residency, struct page *page, enum page_state state) {
    residency->promised += HUGE_PAGE * ((state == PROMISED) - (page->state == PROMISED));
    residency->resident += HUGE_PAGE * ((state == RESIDENT) - (page->state == RESIDENT));
    page->state = state;
    if (state != ABSENT) return;
    residency->resident += page->hole_count * host_page_size();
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
        segment->residency->resident += holes ? size : -size;
    }
    return bytes;
}

static void discard(struct segment *segment, int64_t at) {
    if (!segment->device) memfd_discard(segment->fd, at * HUGE_PAGE, HUGE_PAGE);
    set_state(segment->residency, &segment->pages[at], ABSENT);
    segment->residency->idle -= HUGE_PAGE;
}

void segment_free(struct segment *segment) {
    if (segment->base) munmap(segment->base, (size_t)segment->size);
    if (segment->fd >= 0) close(segment->fd);
    for (struct block *block = segment->first, *next; block; block = next) {
        next = block->after;
        free(block);
    }
    free(segment->pages);
    free(segment);
}

// The daemon never touches device memory. It only needs addresses for it that nothing else has.
static tensord_status back_with_gpu(struct segment *segment) {
    TRY(gpu_allocate(segment->device, segment->size, &segment->fd));
    char *base = mmap(NULL, (size_t)segment->size, PROT_NONE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (base == MAP_FAILED)
        return FAIL_ERRNO(TENSORD_E_FULL, "cannot reserve %s of addresses", BYTES(segment->size));
    segment->base = base;
    for (int64_t at = 0; at < segment->size / HUGE_PAGE; at++)
        set_state(segment->residency, &segment->pages[at], RESIDENT);
    segment->residency->idle += segment->size;
    return TENSORD_OK;
}

static tensord_status back_with_memfd(struct segment *segment) {
    TRY(memfd_new("tensord-segment", segment->size, &segment->fd));
    return memfd_map(segment->fd, segment->size, &segment->base);
}

tensord_status segment_new(struct residency *residency, int device, int64_t size,
                           struct segment **segment) {
    static _Atomic uint64_t last_id;
    struct segment *made = malloc(sizeof *made);
    if (!made) return FAIL_NOMEM();
    *made = (struct segment){
        .residency = residency, .id = ++last_id, .fd = -1, .device = device, .size = size};
    made->first = calloc(1, sizeof *made->first);
    made->pages = calloc((size_t)(size / HUGE_PAGE), sizeof *made->pages);
    tensord_status status = made->first && made->pages ? TENSORD_OK : FAIL_NOMEM();
    if (!status) status = device ? back_with_gpu(made) : back_with_memfd(made);
    if (status) {
        segment_free(made);
        return status;
    }
    *made->first = (struct block){{.data = made->base, .size = size, .device = device}, made};
    *segment = made;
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

bool segment_trim(struct segment *segment, uint64_t before, int64_t *quota) {
    bool unused = true;
    bool goes_whole = segment->device && is_all_due(segment, before);
    for (int64_t at = 0; at < segment->size / HUGE_PAGE; at++) {
        struct page *page = &segment->pages[at];
        if (segment->device ? goes_whole : *quota && is_due(page, before)) {
            discard(segment, at);
            *quota -= *quota > 0;
        }
        unused &= page->state == ABSENT;
    }
    return unused;
}

static int64_t holes_under(const struct block *block, bool fills) {
    int64_t start = block_offset(block);
    return count_small_pages(block->segment, start, start + block->storage.size, true, fills);
}

void block_occupy_pages(const struct block *block, struct lack *lack) {
    struct segment *segment = block->segment;
    bool meets_holes = false;
    for (int64_t at = first_page(block); at < end_page(block); at++) {
        struct page *page = &segment->pages[at];
        if (page->hole_count && !page->users) discard(segment, at); // to be huge again
        meets_holes |= page->hole_count > 0;
        if (!page->users++ && page->state == RESIDENT) segment->residency->idle -= HUGE_PAGE;
        if (page->state == ABSENT) set_state(segment->residency, page, PROMISED);
        lack->pages += page->state != RESIDENT;
    }
    if (meets_holes) lack->holes += holes_under(block, false);
}

void block_vacate_pages(const struct block *block) {
    struct residency *residency = block->segment->residency;
    for (int64_t at = first_page(block); at < end_page(block); at++) {
        struct page *page = &block->segment->pages[at];
        if (--page->users) continue;
        page->idle_since = residency->period;
        if (page->state == RESIDENT) residency->idle += HUGE_PAGE;
        else set_state(residency, page, ABSENT);
    }
}

void block_hollow_out(const struct block *block) {
    int64_t start = round_up_to(block_offset(block), host_page_size());
    int64_t end = (block_offset(block) + block->storage.size) / host_page_size() * host_page_size();
    if (count_small_pages(block->segment, start, end, false, true))
        memfd_discard(block->segment->fd, start, end - start);
}

// Only the pages at a block's two ends can have holes, as only they have other users.
tensord_status block_fill_holes(const struct block *block) {
    int64_t start = block_offset(block);
    int64_t end = start + block->storage.size;
    for (int64_t at = start, next; at < end; at = next) {
        next = round_up_to(at + 1, HUGE_PAGE) < end ? round_up_to(at + 1, HUGE_PAGE) : end;
        if (block->segment->pages[at / HUGE_PAGE].hole_count)
            TRY(memfd_fill(block->segment->fd, at, next - at));
    }
    holes_under(block, true);
    return TENSORD_OK;
}

int64_t page_runs_list(struct storage *const *blocks, int count, struct page_run *runs) {
    int64_t listed = 0;
    for (int index = 0; index < count; index++) {
        const struct block *block = (const struct block *)blocks[index];
        for (int64_t at = first_page(block); at < end_page(block); at++) {
            if (block->segment->pages[at].state == RESIDENT) continue;
            struct page_run *last = listed ? &runs[listed - 1] : NULL;
            int64_t gap =
                last && last->segment == block->segment ? at - last->first - last->count : 1;
            if (gap == -1) continue; // shared with the block before
            if (!gap && last->count < PAGES_PER_RUN) last->count++;
            else runs[listed++] = (struct page_run){block->segment, at, 1};
        }
    }
    return listed;
}

tensord_status page_run_populate(struct page_run run) {
    return memfd_populate(run.segment->fd, run.segment->base, run.first * HUGE_PAGE,
                          run.count * HUGE_PAGE);
}

void page_run_settle(struct page_run run) {
    for (int64_t at = run.first; at < run.first + run.count; at++)
        set_state(run.segment->residency, &run.segment->pages[at], RESIDENT);
}
