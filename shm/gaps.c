#include "shm/gaps.h"

#include "shm/host.h"

static int size_class(int64_t size) {
    int power = 63 - __builtin_clzll((uint64_t)size);
    return power << GAP_CLASS_BITS |
           (int)((size >> (power - GAP_CLASS_BITS)) & ((1 << GAP_CLASS_BITS) - 1));
}

static void enlist(struct gaps *gaps, struct block *block) {
    int class = size_class(block->storage.size);
    block->is_free = true;
    block->is_hollow = false;
    block->prev_free = NULL;
    block->next_free = gaps->first[class];
    *(block->next_free ? &block->next_free->prev_free : &gaps->last[class]) = block;
    gaps->first[class] = block;
    gaps->classes_in_use[class / 64] |= UINT64_C(1) << class % 64;
}

void gaps_remove(struct gaps *gaps, struct block *block) {
    int class = size_class(block->storage.size);
    block->is_free = false;
    *(block->prev_free ? &block->prev_free->next_free : &gaps->first[class]) = block->next_free;
    *(block->next_free ? &block->next_free->prev_free : &gaps->last[class]) = block->prev_free;
    if (!gaps->first[class]) gaps->classes_in_use[class / 64] &= ~(UINT64_C(1) << class % 64);
}

static void absorb_next(struct block *block) {
    struct block *next = block->after;
    block->storage.size += next->storage.size;
    block->after = next->after;
    if (block->after) block->after->before = block;
    free(next);
}

void gaps_add(struct gaps *gaps, struct block *block) {
    if (block->after && block->after->is_free) {
        gaps_remove(gaps, block->after);
        absorb_next(block);
    }
    if (block->before && block->before->is_free) {
        block = block->before;
        gaps_remove(gaps, block);
        absorb_next(block);
    }
    enlist(gaps, block);
}

struct block *gaps_find(const struct gaps *gaps, int64_t size) {
    int class = size_class(size);
    struct block *block = gaps->first[class];
    for (int tries = 0; block && tries < 8; tries++, block = block->next_free)
        if (block->storage.size >= size) return block;
    class++;
    uint64_t larger = ~UINT64_C(0) << class % 64;
    for (int word = class / 64; word < GAP_CLASSES / 64; word++, larger = ~UINT64_C(0))
        if (gaps->classes_in_use[word] & larger)
            return gaps->first[word * 64 + __builtin_ctzll(gaps->classes_in_use[word] & larger)];
    return NULL;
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

tensord_status gaps_carve(struct gaps *gaps, struct block **block, int64_t lead, int64_t size) {
    bool has_tail = (*block)->storage.size > lead + size;
    struct block *middle = lead ? malloc(sizeof *middle) : NULL;
    struct block *tail = has_tail ? malloc(sizeof *tail) : NULL;
    if ((lead && !middle) || (has_tail && !tail)) {
        free(middle);
        free(tail);
        return FAIL_NOMEM();
    }
    gaps_remove(gaps, *block);
    if (middle) {
        cut(*block, lead, middle);
        enlist(gaps, *block);
        *block = middle;
    }
    if (tail) {
        cut(*block, size, tail);
        enlist(gaps, tail);
    }
    return TENSORD_OK;
}

// It moves to the end of its class.
static void hollow_out(struct gaps *gaps, struct block *block) {
    block_hollow_out(block);
    block->is_hollow = true;
    if (!block->next_free) return;
    struct block **last = &gaps->last[size_class(block->storage.size)];
    gaps_remove(gaps, block);
    block->is_free = true;
    block->prev_free = *last;
    block->next_free = NULL;
    *last = (*last)->next_free = block;
}

void gaps_close(struct gaps *gaps, const struct residency *residency, int64_t resident) {
    for (int class = GAP_CLASSES - 1; class >= size_class(host_page_size()); class--)
        while (residency->resident > resident && gaps->first[class] &&
               !gaps->first[class]->is_hollow)
            hollow_out(gaps, gaps->first[class]);
}
