// The pool, the ring, and what the host allows.
#include <ftw.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "shm/host.h"
#include "shm/memfd.h"
#include "shm/pool.h"
#include "shm/ring.h"
#include "shm/spare.h"
#include "tests/c/harness.h"

#define MIB (INT64_C(1) << 20)

static void the_budget_is_exact_and_a_refusal_takes_nothing(void **state) {
    (void)state;
    struct pool *pool = NULL;
    struct storage *blocks[3];
    assert_ok(pool_new(4096, &pool));
    assert_fails(pool_allocate(pool, 2, (int64_t[]){2048, 2049}, NULL, blocks), TENSORD_E_FULL,
                 "4.0 KiB free");
    assert_fails(pool_allocate(pool, 3, (int64_t[]){INT64_MAX / 2, INT64_MAX / 2, INT64_MAX / 2},
                               NULL, blocks),
                 TENSORD_E_FULL, "full");
    assert_int_equal(pool_usage(pool).used, 0);
    assert_ok(pool_allocate(pool, 2, (int64_t[]){2048, 2048}, NULL, blocks));
    assert_fails(pool_allocate(pool, 1, (int64_t[]){1}, NULL, blocks + 2), TENSORD_E_FULL,
                 "0 bytes free of 4.0 KiB (a budget that memory= or --memory sets)");
    storage_unref(blocks[0]);
    storage_unref(blocks[1]);
    pool_free(pool);
}

static void trim_all(struct pool *pool) {
    pool_age(pool);
    pool_age(pool);
    while (pool_trim(pool)) {}
}

static void blocks_keep_their_bytes_through_churn_and_trimming(void **state) {
    (void)state;
    enum { SLOTS = 200 };
    struct storage *blocks[SLOTS] = {NULL};
    struct pool *pool = NULL;
    assert_ok(pool_new(1024 * MIB, &pool));
    for (int round = 0; round < 20000 + SLOTS; round++) {
        int slot = round < 20000 ? (int)random_below(SLOTS) : round - 20000;
        struct storage *old = blocks[slot];
        for (int64_t at = 0; old && at < old->size; at += at % 4096 ? 4096 - 256 : 256)
            assert_int_equal(old->data[at], (char)(slot + 1));
        storage_unref(old);
        if (round % 2000 == 0) trim_all(pool);
        if (round >= 20000) continue;
        int64_t size = 1 + random_below(INT64_C(1) << (round % 50 ? 6 + random_below(12) : 24));
        assert_ok(pool_allocate(pool, 1, &size, &transient_threads, &blocks[slot]));
        assert_true(blocks[slot]->size >= size);
        assert_int_equal((uintptr_t)blocks[slot]->data % 256, 0);
        for (int64_t at = 0; at < blocks[slot]->size; at += 256)
            blocks[slot]->data[at] = (char)(slot + 1);
    }
    assert_int_equal(pool_usage(pool).used, 0);
    pool_age(pool);
    assert_true(pool_has_idle_memory(pool));
    trim_all(pool);
    assert_false(pool_has_idle_memory(pool));
    assert_int_equal(pool_usage(pool).resident + pool_usage(pool).segments, 0);
    pool_free(pool);
}

enum { RING_TOTAL = 300000 };

static void *produce(void *ring) {
    for (size_t sent = 0; sent < RING_TOTAL;) {
        uint8_t bytes[100];
        size_t length = 1 + (size_t)random_below(sizeof bytes);
        for (size_t at = 0; at < length; at++) bytes[at] = (uint8_t)((sent + at) % 251);
        size_t written =
            ring_write(ring, bytes, length < RING_TOTAL - sent ? length : RING_TOTAL - sent);
        if (!written) sched_yield();
        sent += written;
    }
    return NULL;
}

static void a_ring_delivers_in_order_and_survives_scribbles(void **state) {
    (void)state;
    static struct ring_positions positions;
    static char memory[1024];
    struct ring producer = {&positions, memory, sizeof memory};
    struct ring consumer = producer;
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, produce, &producer), 0);
    uint8_t bytes[2 * sizeof memory];
    for (size_t received = 0; received < RING_TOTAL;) {
        size_t length = ring_read(&consumer, bytes, 77);
        if (!length) sched_yield();
        for (size_t at = 0; at < length; at++) assert_int_equal(bytes[at], received++ % 251);
    }
    pthread_join(thread, NULL);
    for (int round = 0; round < 1000; round++) {
        positions.read = positions.written =
            (uint64_t)random_below(round % 2 ? INT64_MAX : 2 * (int64_t)RING_TOTAL);
        assert_true(ring_read(&consumer, bytes, sizeof bytes) <= sizeof memory);
        assert_true(ring_write(&producer, bytes, sizeof bytes) <= sizeof memory);
    }
}

static void write_file(const char *root, const char *name, const char *text) {
    char path[256];
    snprintf(path, sizeof path, "%s/%s", root, name);
    for (char *slash = path + strlen(root); (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0700);
    }
    FILE *file = fopen(path, "we");
    assert_true(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

static int remove_path(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    return remove(path);
}

static void cgroup_limits_of_either_version_count(void **state) {
    (void)state;
    char root[] = "/tmp/tensord-host-XXXXXX";
    assert_non_null(mkdtemp(root));
    write_file(root, "proc/meminfo", "MemTotal: 999999 kB\nMemAvailable:  9000 kB\n");
    assert_int_equal(host_memory(root).available, 9000 * 1024);

    write_file(root, "proc/self/cgroup", "0::/job/step\n");
    write_file(root, "sys/fs/cgroup/job/step/memory.max", "max\n");
    write_file(root, "sys/fs/cgroup/job/memory.max", "8000\n");
    write_file(root, "sys/fs/cgroup/job/memory.current", "7000\n");
    write_file(root, "sys/fs/cgroup/job/memory.stat",
               "anon 1\ninactive_file 300\nactive_file 20\n");
    write_file(root, "sys/fs/cgroup/job/cpu.max", "50000 100000\n");
    assert_int_equal(host_memory(root).total, 8000);
    assert_int_equal(host_memory(root).available, 1320);
    assert_int_equal(host_cpus(root), 1);

    // In a container, the path is the host's and the mount is the container's own group.
    write_file(root, "proc/self/cgroup", "3:cpu,cpuacct:/\n4:memory:/docker/abc\n");
    write_file(root, "sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
    write_file(root, "sys/fs/cgroup/memory/memory.usage_in_bytes", "6000\n");
    assert_int_equal(host_memory(root).total, 5000);
    assert_int_equal(host_memory(root).available, 0);
    assert_int_equal(nftw(root, remove_path, 8, FTW_DEPTH | FTW_PHYS), 0);
}

static bool heap_can_grow(int64_t bytes) {
    return mmap(NULL, (size_t)bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) !=
           MAP_FAILED;
}

// Other threads serve other clients while one works out its refusal. In a child, since a fence
// stays.
static void a_promise_that_cannot_be_kept_leaves_the_heap_its_room(void **state) {
    (void)state;
    pid_t child = fork();
    if (!child) {
        spare_raise_fence();
        _exit(spare_now(2 * host_ram()).memory < 0 && heap_can_grow(HEADROOM / 2) ? 0 : 1);
    }
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
}

static void the_leak_check_sees_a_descriptor(void **state) {
    (void)state;
    int fd = -1;
    int before = count_resources();
    assert_ok(memfd_new("tensord-leak", 1, &fd));
    assert_int_equal(count_resources(), before + 1);
    close(fd);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(the_budget_is_exact_and_a_refusal_takes_nothing),
        TEST(blocks_keep_their_bytes_through_churn_and_trimming),
        TEST(a_ring_delivers_in_order_and_survives_scribbles),
        TEST(cgroup_limits_of_either_version_count),
        TEST(a_promise_that_cannot_be_kept_leaves_the_heap_its_room),
        TEST(the_leak_check_sees_a_descriptor),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
