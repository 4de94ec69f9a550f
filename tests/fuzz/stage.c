#include "tests/fuzz/stage.h"

#include <sanitizer/asan_interface.h>
#include <semaphore.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "daemon/replay/buffer.h"
#include "daemon/tasks.h"
#include "daemon/tickets.h"
#include "proto/replay.h"
#include "shm/host.h"
#include "shm/kernel.h"
#include "shm/memfd.h"

enum { CLIENTS = 3, BUDGET = 8 << 20, MOST_WORK = 2 * INLINE_ALLOWANCE, MOST_TURNS = 64 };
enum { LANE_BYTES = 66496, MOST_ENTRIES = 40, LARGEST_FILE = 128 << 20 };

struct server *stage;
int stage_failures;

static struct client {
    struct channel channel;
    int far_socket;  // the daemon's end
    bool is_garbled; // by its own doing
} clients[CLIENTS], *client;

static sem_t has_started;
static struct link chores;
static bool holds_workers;
static int64_t clock_now;
static struct storage *first_block; // keeps the segment
static uint64_t descriptors;        // before this input's first line

// server_run's thread stops here for good, and leaves the loop to the fuzzer's.
WRAPPED(uv_run);
int __wrap_uv_run(uv_loop_t *loop, uv_run_mode mode) {
    (void)mode;
    stage = loop->data;
    sem_post(&has_started);
    for (;;) pause();
}

WRAPPED(crew_submit);
void __wrap_crew_submit(struct crew *crew, struct chore *chore) {
    (void)crew;
    link_append(&chores, &chore->link);
}

WRAPPED(host_now);
int64_t __wrap_host_now(void) { return clock_now += 15000; }

WRAPPED(host_memory);
struct host_memory __wrap_host_memory(const char *root) {
    (void)root;
    return (struct host_memory){INT64_C(1) << 30, 96 << 20};
}

WRAPPED(log_warning);
void __wrap_log_warning(const char *format, ...) { (void)format; }
WRAPPED(log_line);
void __wrap_log_line(const char *format, ...) { (void)format; }

// A few bytes may ask for hours of honest work, such as filling an expanded leaf. That is dropped.
WRAPPED(task_plan);
struct plan __wrap_task_plan(const struct server *server, int64_t allowance) {
    return __real_task_plan(server, allowance < MOST_WORK ? allowance : MOST_WORK);
}

// Likewise for saving one: the file cannot grow past this.
static void ignore(int number) { (void)number; } // libFuzzer would override SIG_IGN
static void limit_files(void) {
    signal(SIGXFSZ, ignore);
    CHECK(!setrlimit(RLIMIT_FSIZE, &(struct rlimit){LARGEST_FILE, LARGEST_FILE}));
}

// Memory that no block of this input has had is poisoned, and a block starts as zeros.
WRAPPED(pool_allocate);
tensord_status __wrap_pool_allocate(struct pool *pool, int count, const int64_t *sizes,
                                    struct runner *runner, struct storage **blocks) {
    TRY(__real_pool_allocate(pool, count, sizes, runner, blocks));
    for (int at = 0; at < count; at++) {
        ASAN_UNPOISON_MEMORY_REGION(blocks[at]->data, (size_t)blocks[at]->size);
        memset(blocks[at]->data, 0, (size_t)blocks[at]->size);
    }
    return TENSORD_OK;
}

static void run_parts(struct runner *runner, int64_t count, part_function *function,
                      void *context) {
    (void)runner;
    while (count--) function(context, count);
}

static void run_chore(struct link *link) {
    struct chore *chore = CONTAINER_OF(link, struct chore, link);
    link_remove(link);
    chore->run(chore, &(struct runner){run_parts});
    link_append(&stage->crew.finished, link);
    tasks_collect(stage);
}

static void check_reply(struct slice body) {
    AUTO_ZONE msgpack_zone *zone = zone_new();
    struct reader fields;
    CHECK_OK(frame_open(body, zone, &fields));
    read_uint(&fields);
    uint64_t status = read_uint(&fields);
    struct slice message = status ? read_string(&fields) : (struct slice){0};
    if (!status) read_value(&fields);
    struct reader holds = read_list(&fields);
    CHECK_OK(read_end(&fields, "reply"));
    CHECK(status <= TENSORD_E_DAMAGED && (!status || (message.length && !holds.left)));
    if (status && !stage_failures++) error_set("%.*s", (int)message.length, message.bytes);
}

// Returns whether anything has come.
static bool exchange(struct client *end) {
    struct channel *channel = &end->channel;
    bool got = false;
    if (channel->socket < 0) return false;
    CHECK_OK(channel_read_socket(channel, &got));
    while (channel->fd_count) close(channel->fds[--channel->fd_count]);
    if (end->is_garbled) return got;
    for (struct slice body;; got = true) {
        CHECK_OK(channel_next(channel, &body));
        if (!body.length) return got;
        check_reply(body);
    }
}

static void settle(void) {
    bool is_busy = true;
    for (int turn = 0; is_busy && turn < MOST_TURNS; turn++) {
        channel_flush(&client->channel);
        __real_uv_run(&stage->loop, UV_RUN_NOWAIT);
        while (!holds_workers && !link_is_alone(&chores)) run_chore(chores.next);
        is_busy = !link_is_alone(&stage->active) || !link_is_alone(&stage->stirred);
        for (int at = 0; at < CLIENTS; at++) is_busy |= exchange(&clients[at]);
    }
}

static const struct holds *own_holds(void) {
    static const struct holds none;
    LIST_EACH(&stage->connections) {
        const struct connection *connection = CONTAINER_OF(link, struct connection, link);
        if (connection->channel.socket == client->far_socket) return &connection->holds;
    }
    return &none;
}

static uint64_t last_hold(enum hold_kind kind, int skipped) {
    uint64_t id = own_holds()->length;
    while (id && (!holds_find(own_holds(), id, kind) || skipped-- > 0)) id--;
    return id;
}

static void *last_held(enum hold_kind kind, int skipped) {
    return holds_find(own_holds(), last_hold(kind, skipped), kind);
}

static uint64_t look_up(struct slice name) {
    const struct record *record = last_held(HOLD_RECORD, 0);
    int skipped = name.length > 1 ? name.bytes[1] & 7 : 0;
    switch (*name.bytes) {
    case 'b': return last_hold(HOLD_BLOCK, skipped);
    case 't': return last_hold(HOLD_TREE, skipped);
    case 'r': return last_hold(HOLD_RECORD, skipped);
    case 'l': return last_hold(HOLD_LEASE, skipped);
    case 'v': return record ? record->revision : 0;
    default:
        return stage->ticket_count ? CONTAINER_OF(stage->tickets.prev, struct ticket, link)->number
                                   : 0;
    }
}

static int pair_with(struct client *end) {
    int pair[2];
    CHECK(!socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair));
    channel_close(&end->channel);
    *end = (struct client){{pair[0]}, -1};
    return pair[1];
}

// [client NUMBER]: goes on as that one, which connects if it has not.
static void act_client(struct reader *arguments) {
    client = &clients[read_uint(arguments) % CLIENTS];
    if (client->channel.socket >= 0) return;
    struct connection *connection = NULL;
    int socket = pair_with(client);
    CHECK_OK(connection_new(stage, client->far_socket = socket, &connection));
}

// [forks]: the next client becomes this one's child.
static void act_forks(struct reader *arguments) {
    (void)arguments;
    struct client *child = &clients[(client - clients + 1) % CLIENTS];
    int socket = pair_with(child);
    channel_send_fd(&client->channel, socket);
    close(socket);
    struct writer writer;
    request_begin(&writer, &client->channel.out, 0, OP_FORK, 0);
    frame_end(&writer);
    settle();
    if (stage->connection_count)
        child->far_socket =
            CONTAINER_OF(stage->connections.prev, struct connection, link)->channel.socket;
}

// [hangs_up FRAMES...]: with those still unread.
static void act_hangs_up(struct reader *arguments) {
    while (arguments->left) frame_append(&client->channel.out, read_value(arguments), look_up);
    channel_flush(&client->channel);
    channel_close(&client->channel);
    client->channel.deaf = true;
}

static void act_opens_lane(struct reader *arguments) {
    (void)arguments;
    if (!client->channel.lane) channel_offer_lane(&client->channel);
}

// [sends BYTES]: as they are.
static void act_sends(struct reader *arguments) {
    struct slice bytes = read_bytes(arguments);
    buffer_append(&client->channel.out, bytes.bytes, bytes.length);
}

// [passes SIZE]: a file, which is sealed unless it is empty.
static void act_passes(struct reader *arguments) {
    int64_t size = (int64_t)(read_uint(arguments) % BUDGET);
    int fd = size ? -1 : memfd_create("file", 0);
    if (size) CHECK_OK(memfd_new("sealed", size, &fd));
    channel_send_fd(&client->channel, fd);
    close(fd);
}

static void overwrite(char *memory, int64_t size, struct reader *arguments) {
    size_t offset = read_uint(arguments) % (size_t)size;
    struct slice bytes = read_bytes(arguments);
    if (bytes.length <= (size_t)size - offset) memcpy(memory + offset, bytes.bytes, bytes.length);
}

// [writes N OFFSET BYTES]: into the block $bN.
static void act_writes(struct reader *arguments) {
    struct storage *block = last_held(HOLD_BLOCK, (int)(read_uint(arguments) % 8));
    if (block) overwrite(block->data, block->size, arguments);
}

// [scribbles OFFSET BYTES]: on the lane, and rings.
static void act_scribbles(struct reader *arguments) {
    if (!client->channel.lane) return;
    overwrite((char *)client->channel.lane, LANE_BYTES, arguments);
    client->is_garbled = true;
    send(client->channel.socket, "\0\0\0", FRAME_HEADER, MSG_NOSIGNAL);
}

// [adds N COUNT PRIORITY ENVIRONMENT FLAGS BYTES]: commits entries to $r0 through the ring in $bN.
// The bytes go over the rewards and the frames' codes.
static void act_adds(struct reader *arguments) {
    const struct record *record = last_held(HOLD_RECORD, 0);
    const struct replay *replay = record ? (struct replay *)record->service : NULL;
    struct storage *block = last_held(HOLD_BLOCK, (int)(read_uint(arguments) % 8));
    if (!block || !replay || replay->service.kind->kind != TENSORD_REPLAY || !replay->table) return;
    struct ring_geometry geometry = ring_geometry_of(&replay->table->packing, false);
    if (geometry.block_bytes > block->size) return;
    struct step_ring *ring = (struct step_ring *)block->data;
    uint64_t count = read_uint(arguments) % MOST_ENTRIES;
    struct entry entry = {.priority = read_double(arguments)};
    entry.environment = (uint32_t)read_uint(arguments);
    uint64_t flags = read_uint(arguments);
    entry.flags = (uint16_t)flags;
    entry.more = (uint16_t)(flags >> 16);
    struct slice rest = read_bytes(arguments);
    if (rest.length > (size_t)geometry.entry_bytes - sizeof entry) return;
    while (count--) {
        int64_t slot = (int64_t)(ring->positions.written++ % (uint64_t)geometry.capacity);
        entry.time = host_now();
        memcpy(mempcpy(ring->entries + slot * geometry.entry_bytes, &entry, sizeof entry),
               rest.bytes, rest.length);
    }
}

// [workers WAIT]: whether large requests stay under way.
static void act_workers(struct reader *arguments) { holds_workers = read_bool(arguments); }

// [works NEWEST]: ends one of those.
static void act_works(struct reader *arguments) {
    if (!link_is_alone(&chores)) run_chore(read_bool(arguments) ? chores.prev : chores.next);
}

static void play_line(msgpack_object line) {
#define ACTION(name)                                                                               \
    { #name, act_##name }
    static const struct {
        const char *name;
        void (*act)(struct reader *arguments);
    } actions[] = {ACTION(client),  ACTION(forks),  ACTION(hangs_up), ACTION(opens_lane),
                   ACTION(sends),   ACTION(passes), ACTION(writes),   ACTION(scribbles),
                   ACTION(workers), ACTION(works),  ACTION(adds)};
    struct reader arguments = read_list(&(struct reader){&line, 1});
    struct slice name = read_string(&arguments);
    size_t at = 0;
    while (at < COUNT_OF(actions) && !slice_is(name, actions[at].name)) at++;
    if (at < COUNT_OF(actions)) actions[at].act(&arguments);
    else frame_append(&client->channel.out, line, look_up);
}

void stage_play(struct reader script) {
    if (!descriptors) descriptors = open_descriptors();
    if (client->channel.socket < 0) act_client(&(struct reader){0});
    while (script.left) {
        play_line(read_value(&script));
        settle();
    }
}

static void find_record(struct record *record, void *found) { *(struct record **)found = record; }

void stage_clear(void) {
    for (client = clients; client < clients + CLIENTS; client++) act_hangs_up(&(struct reader){0});
    client = clients;
    settle();
    holds_workers = false;
    for (int round = 0; round < CLIENTS && (!round || stage->connection_count); round++) settle();
    if (stage->stop.id) close(stage->stop.socket);
    stage->stop = (struct stop){0};
    tickets_free(stage);
    while (stage->catalog.count) {
        struct record *record = NULL;
        catalog_each(&stage->catalog, find_record, &record);
        catalog_remove(&stage->catalog, record);
    }

    struct pool_usage usage = pool_usage(stage->pools[TENSORD_CPU]);
    CHECK(usage.blocks == 1 && usage.used == first_block->size);
    CHECK(!stage->connection_count && link_is_alone(&stage->tasks));
    CHECK(link_is_alone(&stage->stirred) && link_is_alone(&stage->catalog.claims));
    CHECK(link_is_alone(&stage->name_waiters.waiters));
    CHECK(!descriptors || open_descriptors() == descriptors);
    ASAN_POISON_MEMORY_REGION(first_block->data, BUDGET);
    stage->catalog.last_version = stage->last_mark = stage->instance = 0;
    stage->meters = (struct meters){0};
    stage_failures = 0;
    descriptors = 0;
}

static void *start_daemon(void *options) {
    CHECK_OK(server_run(options));
    return NULL;
}

void stage_open(void) {
    // The listening socket is one that nobody can reach.
    static struct server_options options = {"the stage",      .group = NO_GROUP,
                                            .memory = BUDGET, .ticket_seconds = 600,
                                            .threads = 1,     .first_client = -1};
    int unused[2];
    pthread_t thread;
    CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, unused));
    options.passed_socket = unused[0];
    limit_files();
    unsetenv("NOTIFY_SOCKET");
    sem_init(&has_started, 0, 0);
    link_init(&chores);
    CHECK(!thread_start(&thread, start_daemon, &options));
    sem_wait(&has_started);
    stage->shelves.loop_thread = pthread_self();
    for (size_t at = 0; at < COUNT_OF(stage->signals); at++) // they are libFuzzer's
        if (stage->signals[at].loop) uv_signal_stop(&stage->signals[at]);
    CHECK_OK(pool_allocate(stage->pools[TENSORD_CPU], 1, &(int64_t){1}, NULL, &first_block));
    for (int at = 0; at < CLIENTS; at++) clients[at].channel.socket = -1;
    stage_clear();
}
