// However blocks come and go, the pool takes whatever fits its budget and keeps little beyond it.
#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "shm/host.h"
#include "shm/pool.h"
#include "tests/c/harness.h"

#define MIB (INT64_C(1) << 20)
#define BUDGET (128 * MIB)
// The pool's slack, and a little for the parts of small pages that are free.
#define MOST_RESIDENT (BUDGET + BUDGET / 8 + 16 * MIB + 4 * MIB)

enum { MOST_BLOCKS = BUDGET / 256 };

static struct {
    struct pool *pool;
    struct storage *blocks[MOST_BLOCKS];
    int64_t count;
    int64_t peak_resident, peak_addresses, peak_resources;
} run;

// Asks the kernel, not the pool.
static void measure(void) {
    int64_t resident = 0;
    int64_t addresses = 0;
    DIR *folder = opendir("/proc/self/fd");
    assert_non_null(folder);
    for (const struct dirent *entry; (entry = readdir(folder));) {
        char target[64] = "";
        struct stat file;
        if (readlinkat(dirfd(folder), entry->d_name, target, sizeof target - 1) < 0 ||
            !strstr(target, "tensord-segment") || fstatat(dirfd(folder), entry->d_name, &file, 0))
            continue;
        resident += file.st_blocks * 512;
        addresses += file.st_size;
    }
    closedir(folder);
    assert_in_range(resident, pool_usage(run.pool).used, INT64_MAX);
    if (resident > run.peak_resident) run.peak_resident = resident;
    if (addresses > run.peak_addresses) run.peak_addresses = addresses;
    if (count_resources() > run.peak_resources) run.peak_resources = count_resources();
}

static int64_t rounded(int64_t size) {
    int64_t small = (size + 255) / 256 * 256;
    int64_t page = host_page_size();
    return small < page ? small : (size + page - 1) / page * page;
}

// A block's ends are where a neighbour's gap would be given back by mistake.
static uintptr_t *stamp_of(const struct storage *block, int end) {
    return (uintptr_t *)(block->data + end * (block->size - (int64_t)sizeof(uintptr_t)));
}

static bool add(int64_t size) {
    struct pool_usage usage = pool_usage(run.pool);
    struct storage **block = &run.blocks[run.count];
    if (rounded(size) > usage.limit - usage.used) return false;
    assert_ok(pool_allocate(run.pool, 1, &size, NULL, block));
    *stamp_of(*block, 0) = *stamp_of(*block, 1) = (uintptr_t)*block;
    run.count++;
    return true;
}

static void drop(int64_t at) {
    struct storage *block = run.blocks[at];
    assert_true(*stamp_of(block, 0) == (uintptr_t)block && *stamp_of(block, 1) == (uintptr_t)block);
    storage_unref(block);
    run.blocks[at] = run.blocks[--run.count];
}

static void begin(void) {
    run.peak_resident = run.peak_addresses = run.peak_resources = 0;
    assert_ok(pool_new(BUDGET, &run.pool));
}

static void end(void) {
    print_message("At most %.2f budgets were resident, and %.1f mapped.\n",
                  (double)run.peak_resident / BUDGET, (double)run.peak_addresses / BUDGET);
    while (run.count) drop(0);
    pool_age(run.pool);
    pool_age(run.pool);
    while (pool_trim(run.pool)) {}
    struct pool_usage usage = pool_usage(run.pool);
    assert_true(!usage.used && !usage.resident && !usage.segments);
    pool_free(run.pool);
}

// The store stays full, and the sizes that are in fashion change.
static void a_million_mixed_blocks_all_find_room(void **state) {
    (void)state;
    int resources = count_resources();
    begin();
    int64_t largest = 0; // as a logarithm
    for (int turn = 0; turn < 1000000; turn++) {
        if (turn % 50000 == 0) largest = 14 + random_below(7);
        int64_t bits = turn % 5000 ? 6 + random_below(largest - 5) : 25;
        int64_t size = 1 + random_below(INT64_C(1) << bits);
        while (!add(size)) drop(random_below(run.count));
        if (turn % 5000 == 0) measure();
    }
    end();
    assert_in_range(run.peak_resident, BUDGET, MOST_RESIDENT);
    assert_in_range(run.peak_addresses, BUDGET, 4 * BUDGET);
    assert_in_range(run.peak_resources - resources, 2, 2 * 8);
}

// Fills the store, and keeps so few of the new blocks that the next size just misses each gap.
static void scatter(int64_t size, int64_t one_in) {
    int64_t first = run.count;
    while (add(size)) {}
    measure();
    for (int64_t at = run.count - 1; at >= first; at--)
        if ((at - first) % one_in) drop(at);
}

static void scattered_blocks_keep_little_beyond_the_budget(void **state) {
    (void)state;
    begin();
    for (int64_t size = host_page_size(); size <= 16 * MIB; size *= 8) scatter(size, 8);
    while (add(host_page_size())) {} // into the gaps, which must get their memory back
    measure();
    end();
    assert_in_range(run.peak_resident, BUDGET, MOST_RESIDENT);
}

// Nothing less than a small page can be given back.
static void one_tiny_block_in_each_small_page_keeps_one_more_budget(void **state) {
    (void)state;
    begin();
    scatter(256, host_page_size() / 256);
    for (int64_t size = host_page_size(); size <= 16 * MIB; size *= 8) scatter(size, 8);
    end();
    assert_in_range(run.peak_resident, BUDGET, 2 * BUDGET + 4 * MIB);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_million_mixed_blocks_all_find_room),
        TEST(scattered_blocks_keep_little_beyond_the_budget),
        TEST(one_tiny_block_in_each_small_page_keeps_one_more_budget),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
