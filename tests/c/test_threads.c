// The rings and the workers, from many threads at once, for TSan to watch.
//
// TSan knows memory by its address, and only within a process. So the daemon runs on a thread here,
// and both ends of a lane or a segment are given the same mapping.
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "daemon/server.h"
#include "shm/memfd.h"
#include "tests/c/harness.h"

enum { THREADS = 4, MOST_MAPPINGS = 64 };

// Recursive, since memfd_map unmaps too.
static pthread_mutex_t mappings_lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static struct mapping {
    ino_t file;
    char *base;
    int users;
} mappings[MOST_MAPPINGS];
static int shared_mappings;

__typeof__(memfd_map) __wrap_memfd_map, __real_memfd_map;
tensord_status __wrap_memfd_map(int fd, int64_t size, char **base) {
    struct stat file;
    tensord_status status = TENSORD_OK;
    if (fstat(fd, &file)) abort();
    pthread_mutex_lock(&mappings_lock);
    struct mapping *mapping = NULL;
    for (struct mapping *at = mappings; at < mappings + MOST_MAPPINGS; at++)
        if (at->users ? at->file == file.st_ino : !mapping) mapping = at;
    if (mapping->users) shared_mappings++;
    else status = __real_memfd_map(fd, size, &mapping->base);
    if (!status) *mapping = (struct mapping){file.st_ino, mapping->base, mapping->users + 1};
    *base = mapping->base;
    pthread_mutex_unlock(&mappings_lock);
    return status;
}

__typeof__(munmap) __wrap_munmap, __real_munmap;
int __wrap_munmap(void *base, size_t size) {
    bool is_in_use = false;
    pthread_mutex_lock(&mappings_lock);
    for (struct mapping *at = mappings; at < mappings + MOST_MAPPINGS; at++)
        if (at->users && at->base == base) is_in_use = --at->users;
    pthread_mutex_unlock(&mappings_lock);
    return is_in_use ? 0 : __real_munmap(base, size);
}

static char folder[] = "/tmp/tensord-threads-XXXXXX";
static char path[SOCKET_PATH_BYTES];
static pthread_t daemon_thread;
static int owner; // the daemon ends when this is closed

static void *run_daemon(void *options) {
    if (server_run(options)) abort();
    return NULL;
}

static tensord_store *connected(void) {
    tensord_store *store = NULL;
    tensord_status status = TENSORD_E_DISCONNECTED;
    for (int tries = 0; status == TENSORD_E_DISCONNECTED && tries < 30000; tries++, usleep(1000))
        status = tensord_connect(&(tensord_options){path}, &store);
    assert_ok(status);
    return store;
}

static int start_daemon(void **state) {
    (void)state;
    static struct server_options options = {
        path, -1, NO_GROUP, 256 << 20, .threads = THREADS, .lifetime = RUN_WHILE_OWNER_LIVES};
    int pair[2];
    if (!mkdtemp(folder) || socketpair(AF_UNIX, SOCK_STREAM, 0, pair)) return -1;
    snprintf(path, sizeof path, "%s/socket", folder);
    owner = pair[0];
    options.first_client = pair[1];
    return pthread_create(&daemon_thread, NULL, run_daemon, &options);
}

static int stop_daemon(void **state) {
    (void)state;
    close(owner);
    pthread_join(daemon_thread, NULL);
    rmdir(folder);
    return !shared_mappings; // or TSan has seen only one end of each
}

// Half of the threads share a connection, and the others have their own.
struct worker {
    int64_t number;
    tensord_store *store;
};

static void on_threads(tensord_store *shared, void *(*work)(void *worker)) {
    pthread_t threads[THREADS];
    struct worker workers[THREADS];
    for (int at = 0; at < THREADS; at++) {
        workers[at] = (struct worker){at, at < THREADS / 2 ? shared : connected()};
        assert_int_equal(pthread_create(&threads[at], NULL, work, &workers[at]), 0);
    }
    for (int at = 0; at < THREADS; at++) pthread_join(threads[at], NULL);
    for (int at = THREADS / 2; at < THREADS; at++) tensord_close(workers[at].store);
}

#define X TENSORD_KEY("x")

static tensord_value *tree_of(int ndim, const int64_t *shape, int64_t *values) {
    tensord_value *tree = NULL;
    assert_ok(tensord_new(ndim - 1, shape, &tree));
    assert_ok(tensord_set_array(tree, X, &(tensord_array){values, TENSORD_INT64, ndim, shape}));
    return tree;
}

// Frees the batch. Each run of `width` elements must be one number.
static void assert_untorn(tensord_value *batch, int64_t width) {
    tensord_array array;
    assert_ok(tensord_leaf(batch, X, &array));
    const int64_t *values = array.data;
    int64_t torn = 0;
    for (int64_t at = 0; at < array.shape[0] * array.shape[1]; at += 61)
        torn += values[at] != values[at - at % width];
    assert_int_equal(torn, 0);
    tensord_array_release(&array);
    tensord_free(batch);
}

enum { KEYS = 80, KEY_BYTES = 1000 };

// Each request and each reply is more than twice the size of a lane's ring.
static void *pass_large_frames(void *argument) {
    const struct worker *worker = argument;
    char name[] = {(char)('a' + worker->number), '\0'};
    char key[KEY_BYTES + 1];
    for (int round = 0; round < 20; round++) {
        tensord_value *tree = NULL;
        tensord_value *stored = NULL;
        tensord_entries entries;
        assert_ok(tensord_new(0, NULL, &tree));
        for (int at = 0; at < KEYS; at++) {
            snprintf(key, sizeof key, "%0*d", KEY_BYTES, round * KEYS + at);
            assert_ok(tensord_set_array(tree, TENSORD_KEY(key), &(tensord_array){name}));
        }
        assert_ok(tensord_put(worker->store, name, tree, NULL));
        assert_ok(tensord_get(worker->store, name, NULL, &stored));
        assert_ok(tensord_entries_open(stored, &entries));
        assert_string_equal(tensord_entries_key(&entries, KEYS - 1), key);
        tensord_entries_close(&entries);
        tensord_free(stored);
        tensord_free(tree);
    }
    assert_ok(tensord_delete(worker->store, name));
    return NULL;
}

static void lanes_carry_frames_larger_than_their_rings(void **state) {
    (void)state;
    tensord_store *store = connected();
    on_threads(store, pass_large_frames);
    await_empty(store);
    tensord_close(store);
}

// Large enough for a request to go to the workers, and to be cut into parts.
enum { ROWS = 96, WIDTH = 12288 };

static void *gather_and_fill(void *argument) {
    const struct worker *worker = argument;
    tensord_value *data = NULL;
    // Strided, so that the daemon gathers. A client's own copy races with writes, and is discarded.
    int64_t rows[2 * ROWS];
    tensord_index index = {TENSORD_INDEX_ARRAY,
                           .array = {rows, TENSORD_INT64, 1, (int64_t[]){ROWS}, (int64_t[]){2}}};
    assert_ok(tensord_get(worker->store, "data", NULL, &data));
    for (int64_t round = 0; round < 8; round++) {
        tensord_value *batch = NULL;
        int64_t number = round * THREADS + worker->number;
        for (int at = 0; at < 2 * ROWS; at++) rows[at] = random_below(ROWS);
        assert_ok(tensord_fill_entry(data, X, &(tensord_array){&number, TENSORD_INT64}));
        assert_ok(tensord_take(data, &index, 1, &batch));
        assert_untorn(batch, ROWS * WIDTH);
    }
    tensord_free(data);
    return NULL;
}

static void on_threads_with_data(void *(*work)(void *worker)) {
    tensord_store *store = connected();
    AUTO_FREE int64_t *zeros = calloc(ROWS * WIDTH, sizeof *zeros);
    tensord_value *data = tree_of(2, (int64_t[]){ROWS, WIDTH}, zeros);
    assert_ok(tensord_put(store, "data", data, NULL));
    tensord_free(data);
    on_threads(store, work);
    assert_ok(tensord_delete(store, "data"));
    await_empty(store);
    tensord_close(store);
}

static void workers_share_large_reads_and_writes(void **state) {
    (void)state;
    on_threads_with_data(gather_and_fill);
}

// Asking for statistics has the daemon clear the shelves while others use them.
static void *copy_and_drop(void *argument) {
    const struct worker *worker = argument;
    tensord_value *data = NULL;
    int64_t rows[ROWS] = {0};
    assert_ok(tensord_get(worker->store, "data", NULL, &data));
    for (int round = 0; round < 60; round++) {
        tensord_value *batch = NULL;
        tensord_value *copy = NULL;
        tensord_stats *stats = NULL;
        int64_t count = round % 8 ? 1 : ROWS / 4;
        assert_ok(tensord_take(data, &TENSORD_ROWS(rows, count), 1, &batch));
        assert_ok(tensord_fill_entry(batch, X, &(tensord_array){&round, TENSORD_INT32}));
        assert_ok(tensord_clone(batch, &copy));
        tensord_free(batch);
        assert_untorn(copy, count * WIDTH);
        if (round % 5 == 0) assert_ok(tensord_get_stats(worker->store, &stats));
        free(stats);
    }
    tensord_free(data);
    return NULL;
}

static void clients_copy_by_themselves_and_reuse_blocks(void **state) {
    (void)state;
    on_threads_with_data(copy_and_drop);
}

enum { STEPS = 1500, STEP_WIDTH = 128, LARGE_SAMPLE = 5000 };

static tensord_replay *buffer_in(tensord_store *store) {
    tensord_replay_options options = TENSORD_REPLAY_OPTIONS;
    tensord_value *value = NULL;
    tensord_replay *replay = NULL;
    options.settings.capacity = 256;
    options.exist_ok = true;
    assert_ok(tensord_replay_new(store, "buffer", &options, &value));
    assert_ok(tensord_replay_open(value, &replay));
    tensord_free(value);
    return replay;
}

// Each ring goes round many times, and rows are replaced while workers copy the large samples.
static void *add_and_sample(void *argument) {
    const struct worker *worker = argument;
    tensord_replay *replay = buffer_in(worker->store);
    tensord_writer *writer = NULL;
    int64_t values[STEP_WIDTH];
    tensord_value *row = tree_of(1, (int64_t[]){STEP_WIDTH}, values);
    assert_ok(tensord_writer_open(replay, 0, &writer));
    for (int64_t step = 1; step <= STEPS; step++) {
        tensord_value *batch = NULL;
        for (int at = 0; at < STEP_WIDTH; at++) values[at] = step * THREADS + worker->number;
        assert_ok(tensord_writer_add(writer, row, NULL, NULL));
        if (step % 150) continue;
        tensord_sample_options options = {step % 300 ? 16 : LARGE_SAMPLE};
        assert_ok(tensord_replay_sample(replay, &options, &batch));
        assert_untorn(batch, STEP_WIDTH);
    }
    tensord_free(row);
    tensord_writer_close(writer);
    tensord_replay_close(replay);
    return NULL;
}

static void writers_fill_their_rings_while_others_sample(void **state) {
    (void)state;
    tensord_store *store = connected();
    tensord_replay *replay = buffer_in(store);
    tensord_replay_stats stats;
    on_threads(store, add_and_sample);
    assert_ok(tensord_replay_get_stats(replay, &stats));
    assert_int_equal(stats.added, THREADS * STEPS);
    tensord_replay_close(replay);
    assert_ok(tensord_delete(store, "buffer"));
    await_empty(store);
    tensord_close(store);
}

enum { CHORES = 300, PARTS = 64 };

// Plain counters, so that TSan sees it if a loop returns before its parts have ended.
struct counting {
    struct chore chore;
    int runs[PARTS];
};

static void count_part(void *context, int64_t part) { ((struct counting *)context)->runs[part]++; }

static void count_twice(struct chore *chore, struct runner *runner) {
    struct counting *counting = CONTAINER_OF(chore, struct counting, chore);
    parallel_for(runner, PARTS, count_part, counting);
    parallel_for(random_below(8) ? runner : &transient_threads, PARTS, count_part, counting);
}

static void ignore_finish(struct crew *crew) { (void)crew; }

// With few chores at a time, the other workers help, and are called away by the next.
static void a_crew_runs_each_part_once(void **state) {
    (void)state;
    static struct counting countings[CHORES];
    struct crew crew;
    assert_ok(crew_start(&crew, THREADS, ignore_finish));
    for (int submitted = 0, finished = 0; finished < CHORES;) {
        if (submitted < CHORES && submitted - finished <= submitted % (THREADS + 1)) {
            countings[submitted].chore.run = count_twice;
            crew_submit(&crew, &countings[submitted++].chore);
        }
        struct chore *chore = crew_take_finished(&crew);
        if (!chore) usleep(50);
        for (int part = 0; chore && part < PARTS; part++)
            assert_int_equal(CONTAINER_OF(chore, struct counting, chore)->runs[part], 2);
        finished += chore != NULL;
    }
    crew_stop(&crew);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(lanes_carry_frames_larger_than_their_rings),
        cmocka_unit_test(workers_share_large_reads_and_writes),
        cmocka_unit_test(clients_copy_by_themselves_and_reuse_blocks),
        cmocka_unit_test(writers_fill_their_rings_while_others_sample),
        cmocka_unit_test(a_crew_runs_each_part_once),
    };
    return cmocka_run_group_tests(tests, start_daemon, stop_daemon);
}
