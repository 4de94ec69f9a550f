// libtensord's decoding of replies, and its use of what they say.
//
// An input is the number of a tour, and then the replies that it gets in turn, whatever it asks.
// A reply's id is left out unless it is to be wrong, and bytes are sent as they are. The seeds are
// what a real daemon, $TENSORD_DAEMON, has answered.
#include <errno.h>
#include <poll.h>
#include <unistd.h>

#include "client/c/store.h"
#include "shm/memfd.h"
#include "shm/parallel.h"
#include "snapshot/replace.h"
#include "tests/fuzz/tours.h"
#include "tests/fuzz/values.h"

enum { MOST_REPLIES = 64, SEGMENT_BYTES = 64 << 20, REPLY_FIELDS = 4 };

static char folder[] = "/tmp/tensord-fuzz-XXXXXX";
static struct sockaddr_un address = {AF_UNIX};
static int listener;
static struct channel daemon_end = {-1};
static struct reader replies;
static msgpack_zone *zone;
static msgpack_object *recording; // while the daemon is a real one
static size_t recorded;

// Replies that have a certain error coming, whichever tour gets them.
#define SETTINGS(capacity) "[" #capacity " 0 0 0 1 0.6 0.0 0.9] nil"
#define MODEL(type) "[[dict [0] [a b]] [" #type " [0 2] nil <1> 0 0] [int8 [0 3] nil <1> 0 0]]"
#define PACKING(type, fields) "[0 [" SETTINGS(8) " " MODEL(type) " [" fields "]] []]"
#define EXTRAS(tree) "[0 [true [" tree "] [[dict [1] []]]] []]"
struct lie {
    const char *operation, *reply, *error;
};
static const struct lie lies[] = {
    {"reserve", "[0 [1] [[1 1 67108864 5 200000]]]", "aligned"},
    {"describe", "[0 [" SETTINGS(8) "] []]", "has not been sized"},
    {"describe", "[0 [" SETTINGS(0) "] []]", "malformed settings"},
    {"describe", PACKING(int8, "[0 1 1] [0 1 1]"), "frames of one size"},
    {"describe", PACKING(int8, "[0 0 0] [0 1 2]"), "cannot be stored as frames"},
    {"describe", PACKING(complex128, "[16 0 0] [0 0 0]"), "one leaf of floats"},
    {"sample", EXTRAS("[dict [] []]"), "lacks ids"},
    {"sample", EXTRAS("[dict [] [rarities]] [float64 [] nil <8 1.0> 0 0]"), "malformed rarities"},
    {"sample", EXTRAS("[dict [] [picked]] [int64 [1] nil <8 0> 0 0]"), "malformed blocks"},
    {"rows", EXTRAS("[dict [] [ids]] [int64 [9] [0] <8 0> 0 0]"), "malformed ids"},
    {"rows", EXTRAS("[int64 [1] nil <8 0> 0 0]"), "malformed extras"},
};
static const struct lie *lie;
static int times_told[COUNT_OF(lies)];

static void send_memory(int64_t size) {
    int fd = -1;
    CHECK_OK(memfd_new("memory", size, &fd));
    channel_send_fd(&daemon_end, fd);
    close(fd);
}

static void answer(msgpack_object id, struct slice operation) {
    if (next_is(&replies, MSGPACK_OBJECT_BIN)) {
        struct slice bytes = read_bytes(&replies);
        buffer_append(&daemon_end.out, bytes.bytes, bytes.length);
        return;
    }
    msgpack_object reply = read_value(&replies);
    if (lie && slice_is(operation, lie->operation)) {
        reply = *values_parse(lie->reply, zone).next;
        times_told[lie - lies]++;
    }
    struct reader fields = read_list(&(struct reader){&reply, 1});
    msgpack_object whole[REPLY_FIELDS] = {id};
    if (fields.left == REPLY_FIELDS - 1) {
        memcpy(whole + 1, fields.next, fields.left * sizeof *whole);
        reply = list_of((struct reader){whole, REPLY_FIELDS});
    }
    if (slice_is(operation, "map")) send_memory(SEGMENT_BYTES);
    if (slice_is(operation, "board")) send_memory(BOARD_BYTES);
    frame_append(&daemon_end.out, reply, NULL);
}

// Answers one call, or hangs up if there is none or no reply is left.
static void serve(void) {
    if (daemon_end.socket < 0) daemon_end.socket = accept(listener, NULL, NULL);
    for (bool got = true; got;) CHECK_OK(channel_read_socket(&daemon_end, &got));
    for (struct slice body; replies.left && !channel_next(&daemon_end, &body) && body.length;) {
        struct reader fields;
        CHECK_OK(frame_open(body, zone, &fields));
        msgpack_object id = read_value(&fields);
        struct slice operation = read_string(&fields);
        int fd = -1;
        if (slice_is(operation, "lane") && !channel_take_fd(&daemon_end, &fd)) {
            CHECK_OK(channel_accept_lane(&daemon_end, fd));
            close(fd);
        }
        if (!id.via.u64) continue;
        answer(id, operation);
        channel_flush(&daemon_end);
        return;
    }
    shutdown(daemon_end.socket, SHUT_RDWR);
}

// The client is about to sleep, so it is the daemon's turn.
WRAPPED(ppoll);
int __wrap_ppoll(struct pollfd *fds, nfds_t count, const struct timespec *timeout,
                 const sigset_t *signals) {
    if (!recording) serve();
    return __real_ppoll(fds, count, recording ? timeout : &(struct timespec){0}, signals);
}

// With no thread and no polling, an input always does the same.
WRAPPED(thread_start);
int __wrap_thread_start(pthread_t *thread, void *(*function)(void *), void *argument) {
    (void)thread, (void)function, (void)argument;
    return EAGAIN;
}

WRAPPED(channel_is_worth_polling);
bool __wrap_channel_is_worth_polling(struct channel *channel) {
    (void)channel;
    return false;
}

// Saving has no need of the disk here.
WRAPPED(replacement_commit);
tensord_status __wrap_replacement_commit(struct replacement *file) {
    (void)file;
    return TENSORD_OK;
}

WRAPPED(channel_next);
tensord_status __wrap_channel_next(struct channel *channel, struct slice *body) {
    TRY(__real_channel_next(channel, body));
    if (!recording || !body->length) return TENSORD_OK;
    char *copy = memcpy(msgpack_zone_malloc(zone, body->length), body->bytes, body->length);
    struct reader fields = input_open(copy, body->length, zone);
    CHECK(read_uint(&fields) && recorded < MOST_REPLIES);
    recording[recorded++] = list_of(fields);
    return TENSORD_OK;
}

static tensord_status take_tour(struct reader input) {
    uint64_t descriptors = open_descriptors();
    replies = input;
    tour *chosen = tours[read_uint(&replies) % tour_count];
    tensord_store *store = NULL;
    tensord_status status = tensord_connect(&(tensord_options){address.sun_path}, &store);
    if (!status) status = chosen(store);
    tensord_close(store);
    channel_close(&daemon_end);
    CHECK(status <= TENSORD_E_DAMAGED && open_descriptors() == descriptors);
    return status;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length) {
    zone = zone_new();
    take_tour(input_open(bytes, length, zone));
    msgpack_zone_free(zone);
    return 0;
}

static void tell_lies(struct reader seed) {
    for (lie = lies; lie < lies + COUNT_OF(lies); lie++) {
        int before = times_told[lie - lies];
        tensord_status status = take_tour(seed);
        CHECK(times_told[lie - lies] == before || (status && strstr(tensord_error(), lie->error)));
    }
    lie = NULL;
}

static void add_seed(size_t number) {
    msgpack_object values[MOST_REPLIES] = {{MSGPACK_OBJECT_POSITIVE_INTEGER, {.u64 = number}}};
    tensord_store *store = NULL;
    zone = zone_new();
    recording = values;
    recorded = 1;
    CHECK_OK(tensord_launch(&(tensord_options){.memory = "64MiB"}, &store));
    CHECK_OK(tours[number](store));
    tensord_close(store);
    recording = NULL;
    struct reader seed = {values, recorded};
    seed_add_values(seed);
    CHECK_OK(take_tour(seed));
    tell_lies(seed);
    msgpack_zone_free(zone);
}

static void remove_folder(void) {
    unlink(address.sun_path);
    rmdir(folder);
}

void fuzz_start(bool wants_seeds) {
    CHECK(mkdtemp(folder));
    atexit(remove_folder);
    snprintf(address.sun_path, sizeof address.sun_path, "%s/socket", folder);
    snprintf(saved_file, sizeof saved_file, "%s/saved", folder);
    listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    CHECK(!bind(listener, (struct sockaddr *)&address, sizeof address) && !listen(listener, 1));
    for (size_t number = 0; wants_seeds && number < tour_count; number++) add_seed(number);
    for (size_t at = 0; wants_seeds && at < COUNT_OF(lies); at++) CHECK(times_told[at]);
}
