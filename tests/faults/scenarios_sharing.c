// Passing data between connections, threads, processes and files.
#include <pthread.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "client/c/store.h"
#include "tests/faults/data.h"
#include "tests/faults/digest.h"
#include "tests/faults/run.h"
#include "tests/faults/world.h"

struct ticket {
    void *bytes;
    size_t length;
};

// A ticket that nobody has redeemed would rightly stay.
static void redeem_and_free(void *argument) {
    struct ticket *ticket = argument;
    tensord_value *value = NULL;
    bool was_armed = atomic_exchange(&control->is_armed, false);
    if (!tensord_redeem(observer, ticket->bytes, ticket->length, &value)) tensord_free(value);
    control->is_armed = was_armed;
    faulty_free(ticket->bytes);
}

static void send_and_receive(tensord_value *value, struct ticket *ticket) {
    STEP(tensord_ticket(value, &ticket->bytes, &ticket->length));
    own(ticket, redeem_and_free);
    MAKE(tensord_redeem, store, ticket->bytes, ticket->length);
}

static void tickets(void) {
    static struct ticket made[3];
    tensord_value *data = stored("data", small_rows(0, ROWS));
    send_and_receive(GIVEN(tensord_clone, data), &made[0]);
    send_and_receive(GIVEN(tensord_entry, data, KEY("next")), &made[1]);
    send_and_receive(GIVEN(tensord_queue_new, store, NULL, NULL), &made[2]);
}

static void two_connections(void) {
    tensord_value *theirs = GIVEN(tensord_copy_in, observer, small_rows(0, ROWS));
    tensord_value *ours = stored(NULL, small_rows(9, ROWS));
    MAKE(tensord_stack, (tensord_value *[]){ours, theirs}, 2, 0);
}

static tensord_status load_rows(void *rows, tensord_value **data) {
    return tensord_copy_in(store, rows, data);
}

static void creating_once(void) {
    tensord_value *first = small_rows(0, ROWS);
    tensord_value *second = small_rows(9, ROWS);
    MAKE(tensord_get_or_create, store, "data", "tag", load_rows, first);
    MAKE(tensord_get_or_create, store, "data", "tag", load_rows, second);
}

static const tensord_get_options waits = {.wait = true};

static tensord_status wait_in_vain(void) {
    tensord_value *value = NULL;
    tensord_set_timeout(0);
    tensord_status status = tensord_get(store, "absent", &waits, &value);
    tensord_set_timeout(-1);
    return status;
}

static void timing_out(void) { STEP_WITH(CHANGES_NOTHING, TENSORD_E_TIMEOUT, wait_in_vain()); }

static struct {
    pthread_t thread;
    atomic_bool is_running, has_ended;
    tensord_value *value;
    char failure[ERROR_CAPACITY];
} waiter;

static void *wait_for_data(void *unused) {
    waiter.value = NULL;
    if (tensord_get(store, "data", &waits, &waiter.value))
        snprintf(waiter.failure, sizeof waiter.failure, "%s", tensord_error());
    waiter.has_ended = true;
    return unused;
}

static tensord_status join_waiter(void) {
    pthread_join(waiter.thread, NULL);
    waiter.is_running = false;
    return waiter.value ? TENSORD_OK : FAIL(TENSORD_E_SYSTEM, "%s", waiter.failure);
}

static void end_waiter(void *unused) {
    (void)unused;
    if (waiter.is_running && !join_waiter()) tensord_free(waiter.value);
}

static tensord_status start_waiter(void) {
    waiter.has_ended = false;
    waiter.is_running = true;
    CHECK(!pthread_create(&waiter.thread, NULL, wait_for_data, NULL));
    AWAIT(waiter.has_ended || channel_peer_defers(&store->channel), "the get does not wait");
    return waiter.has_ended ? join_waiter() : TENSORD_OK;
}

static tensord_status finish_waiting(tensord_value **value) {
    if (!waiter.is_running) return tensord_get(store, "data", &waits, value);
    TRY(join_waiter());
    *value = waiter.value;
    return TENSORD_OK;
}

static void waiting(void) {
    tensord_value *rows = small_rows(0, ROWS);
    tensord_value *value = NULL;
    own(&waiter, end_waiter);
    STEP(start_waiter());
    STEP(tensord_put(store, "data", rows, NULL));
    STEP(finish_waiting(&value));
    own_value(value);
}

// The child reads what it has inherited only after its parent has let go and reused memory.
__attribute__((noreturn)) static void be_child(tensord_value *held, uint64_t expected, int parent) {
    tensord_value *batch = NULL;
    tensord_status status = tensord_take(held, &TENSORD_ROWS(INTS(1), 1), 1, &batch);
    tensord_free(batch);
    const char *message = status ? tensord_error() : "";
    uint64_t digest = 0;
    CHECK(write(parent, message, strlen(message) + 1) > 0 && !read(parent, &digest, 1));
    CHECK(!digest_value(&digest, held) && digest == expected);
    _exit(EXIT_SUCCESS);
}

static tensord_status fork_and_use(tensord_value *first, tensord_value *second) {
    tensord_value *held = NULL;
    uint64_t digest = 0;
    int pair[2];
    TRY(tensord_copy_in(store, first, &held));
    CHECK(!digest_value(&digest, held) && !socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair));
    pid_t child = fork();
    close(pair[!child]);
    if (!child) be_child(held, digest, pair[0]);
    char message[2 * ERROR_CAPACITY] = "";
    CHECK(read(pair[1], message, sizeof message) > 0);
    tensord_free(held);
    tensord_status status = tensord_copy_in(store, second, &held);
    close(pair[1]);
    int ending = 0;
    CHECK(waitpid(child, &ending, 0) == child && !ending);
    TRY(status);
    tensord_free(held);
    return *message ? FAIL(TENSORD_E_SYSTEM, "in the child: %s", message) : TENSORD_OK;
}

static void forking(void) {
    tensord_value *first = small_rows(0, ROWS);
    tensord_value *second = small_rows(9, ROWS);
    STEP(fork_and_use(first, second));
}

static void snapshots(void) {
    tensord_value *data = stored("data", small_rows(0, ROWS));
    tensord_value *view = GIVEN(tensord_take, data, &TENSORD_SLICE(0, 5, 2), 1);
    tensord_load_options some = {.keys = (tensord_key[]){KEY("x")}, 1, INTS(3, 3), 2};
    CHECK(!symlink("file", "link"));
    STEP(tensord_save(data, "file"));
    MAKE(tensord_load, store, "copy", "file", NULL);
    STEP(tensord_save(view, "link"));
    MAKE(tensord_load, store, NULL, "file", &some);
    char target[8];
    CHECK(readlink("link", target, sizeof target) > 0);
}

static void snapshots_large(void) {
    tensord_value *data = stored(NULL, large_rows());
    STEP(tensord_save(data, "file"));
    MAKE(tensord_load, store, NULL, "file", NULL);
}

const struct scenario sharing_scenarios[] = {
    SCENARIO(tickets),       SCENARIO(two_connections),
    SCENARIO(creating_once), SCENARIO(timing_out, FAILS_SOCKETS),
    SCENARIO(waiting),       SCENARIO(forking, FAILS_SOCKETS),
    SCENARIO(snapshots),     SCENARIO(snapshots_large),
    ON_GPU(snapshots),       {0},
};
