// Gives the child of a fork its own connections, with copies of its parent's holds.
#include <sys/random.h>
#include <sys/socket.h>
#include <unistd.h>

#include "client/c/reaper.h"
#include "client/c/shelf.h"
#include "client/c/value.h"
#include "client/c/wait.h"

static pthread_mutex_t stores_lock = PTHREAD_MUTEX_INITIALIZER;
static tensord_store *stores;

void fork_watch(tensord_store *store) {
    pthread_mutex_lock(&stores_lock);
    store->next = stores;
    stores = store;
    pthread_mutex_unlock(&stores_lock);
}

void fork_unwatch(tensord_store *store) {
    pthread_mutex_lock(&stores_lock);
    tensord_store **link = &stores;
    while (*link != store) link = &(*link)->next;
    *link = store->next;
    pthread_mutex_unlock(&stores_lock);
}

// Asks the daemon to copy this connection's holds to a new one, without waiting for it.
static tensord_status announce_fork(tensord_store *store) {
    TRY(lane_ensure(store));
    int pair[2];
    // With the notice's room reserved, a descriptor that has gone is sure to be followed by it.
    if (!buffer_reserve(&store->channel.out, 64)) return FAIL_NOMEM();
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair))
        return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot create a socket");
    tensord_status status = channel_send_fd(&store->channel, pair[0]);
    close(pair[0]);
    if (status) {
        close(pair[1]);
        return status;
    }
    notice_send(store, OP_FORK, 0, NULL);
    store->child_socket = pair[1];

    return TENSORD_OK;
}

static void before_fork(void) {
    values_lock();
    pthread_mutex_lock(&stores_lock);
    for (tensord_store *store = stores; store; store = store->next) {
        pthread_mutex_lock(&store->lock);
        shelf_clear(store); // or the child would get holds that it knows nothing of
        store->epoch++;
        store->child_socket = -1;

        if (!store->greeted || (!store->failure && !announce_fork(store))) continue;
        store->frozen_epoch = store->epoch;
        if (!store->failure) // for the child
            snprintf(store->failure_message, sizeof store->failure_message, "%s", error_message());
    }
}

static void after_fork(void (*settle)(tensord_store *store)) {
    for (tensord_store *store = stores; store; store = store->next) {
        settle(store);
        pthread_mutex_unlock(&store->lock);
    }
    pthread_mutex_unlock(&stores_lock);
    values_unlock();
}

static void settle_parent(tensord_store *store) {
    if (store->child_socket >= 0) close(store->child_socket);
}

static void introduce_self(int socket) {
    char room[64];
    struct buffer notice = {room, .capacity = sizeof room};
    struct writer writer;
    request_begin(&writer, &notice, 0, OP_INTRODUCE, 1);
    write_int(&writer, getpid());
    if (!frame_end(&writer)) socket_send_frame(socket, &notice);
}

// The parent's socket would hide the parent's death, so the child closes it, unless it is all that
// keeps the child's arrays.
static void settle_child(tensord_store *store) {
    int socket = store->child_socket;
    if (socket < 0 && store->greeted) {
        socket = store->channel.socket;
        store->channel.socket = -1;
    }
    channel_close(&store->channel);
    store->channel.socket = socket;
    store->channel.deaf = store->child_socket < 0;
    store->frozen_epoch = 0;
    store->child = 0;
    store->readers = 0;
    store->generation++;
    pthread_cond_init(&store->changed, NULL);
    store->uses -= store->has_courier;
    calls_forget(store);
    if (store->child_socket >= 0) {
        introduce_self(store->child_socket);
    } else if (!store->failure) {
        error_set("the connection to %s could not be passed on in a fork (%s); connect again",
                  QUOTED(store->socket), store->greeted ? store->failure_message : "it was new");
        store_fail(store, TENSORD_E_DISCONNECTED);
    }
    reaper_forget(store);
}

static void seed_identities(void) {
    uint64_t seed = (uint64_t)getpid() << 40;
    (void)!getrandom(&seed, sizeof seed, GRND_NONBLOCK);
    node_seed_identities(seed);
}

static void in_parent(void) { after_fork(settle_parent); }

static void in_child(void) {
    seed_identities();
    after_fork(settle_child);
}

__attribute__((constructor)) static void set_up(void) {
    seed_identities();
    pthread_atfork(before_fork, in_parent, in_child);
}
