#include "client/c/store.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "client/c/shelf.h"
#include "client/c/wait.h"
#include "shm/host.h"

// Looking at the socket costs as much as a small copy.
enum { TRUSTED_NANOSECONDS = 10000000 };

void store_fail(tensord_store *store, tensord_status status) {
    if (store->failure) return;
    snprintf(store->failure_message, sizeof store->failure_message, "%s", error_message());
    store->failure = status;
    store->channel.deaf = true;
    shelf_clear(store);
    mappings_trim(store);
    pthread_cond_broadcast(&store->changed);
}

tensord_status store_check_alive(tensord_store *store) {
    if (store->closed) return FAIL(TENSORD_E_DISCONNECTED, "the store has been closed");
    return store->failure ? FAIL(store->failure, "%s", store->failure_message) : TENSORD_OK;
}

bool store_has_hung_up(tensord_store *store, int64_t now) {
    if (now - store->served_at < TRUSTED_NANOSECONDS) return false;
    if (poll(&(struct pollfd){store->channel.socket, POLLRDHUP, 0}, 1, 0) > 0) return true;
    store->served_at = now;
    return false;
}

bool store_seems_served(tensord_store *store) {
    return !store->closed && !store->failure && !store_has_hung_up(store, host_now());
}

void hold_release_locked(tensord_store *store, uint64_t id, uint64_t epoch) {
    if (epoch >= store->frozen_epoch) release_send(store, id);
}

void hold_unref(struct hold *hold) {
    if (!hold || atomic_fetch_sub_explicit(&hold->refs, 1, memory_order_acq_rel) > 1) return;
    tensord_store *store = hold->store;
    pthread_mutex_lock(&store->lock);
    hold_release_locked(store, hold->id, hold->epoch);
    pthread_mutex_unlock(&store->lock);
    free(hold);
    store_unuse(store);
}

tensord_status store_new(int socket, const char *path, tensord_store **store) {
    tensord_store *made = malloc(sizeof *made);
    if (!made) {
        close(socket);
        return FAIL_NOMEM();
    }
    *made = (tensord_store){.refs = 2,
                            .uses = 1,
                            .lock = PTHREAD_MUTEX_INITIALIZER,
                            .changed = PTHREAD_COND_INITIALIZER,
                            .channel = {.socket = socket},
                            .reaper = REAPER_AT_REST,
                            .epoch = 1};
    snprintf(made->socket, sizeof made->socket, "%s", path);
    fork_watch(made);
    *store = made;
    return TENSORD_OK;
}

void store_unref(tensord_store *store) {
    if (!store || atomic_fetch_sub_explicit(&store->refs, 1, memory_order_acq_rel) > 1) return;
    fork_unwatch(store);
    free(store);
}

// This leaves the thread's last error alone, since it may run on the way out of a failed call.
static void hang_up(tensord_store *store) {
    if (!store->failure) store->failure = TENSORD_E_DISCONNECTED;
    calls_forget(store);
    channel_close(&store->channel);
    store->channel.deaf = true;

    void *board = (void *)atomic_exchange(&store->board, NULL);
    if (board) munmap(board, BOARD_BYTES);
}

void store_unuse(tensord_store *store) {
    if (atomic_fetch_sub_explicit(&store->uses, 1, memory_order_acq_rel) == 1) {
        pthread_mutex_lock(&store->lock);
        if (!store->uses) hang_up(store);
        pthread_mutex_unlock(&store->lock);
    }
    store_unref(store);
}

// End of file tells a private daemon to stop. SIGCONT, in case it cannot hear that.
static void end_private_daemon(tensord_store *store, pid_t child) {
    shutdown(store->channel.socket, SHUT_RDWR);
    if (waitpid(child, NULL, WNOHANG) == 0) {
        kill(child, SIGCONT);
        void *paused = runtime_pause();
        while (waitpid(child, NULL, 0) < 0 && errno == EINTR) {}
        runtime_resume(paused);
    }
    endpoint_remove_private(store->socket);
}

void tensord_shutdown(tensord_store *store) {
    pthread_mutex_lock(&store->lock);
    bool was_open = !atomic_exchange(&store->closed, true);
    pid_t child = store->child;
    store->child = 0;
    if (child) store->channel.deaf = true;
    shelf_clear(store);
    if (was_open && store->has_leases) notice_send(store, OP_LEAVE, 0, NULL);
    mappings_trim(store);
    pthread_cond_broadcast(&store->changed);
    pthread_cond_signal(&store->reaper.has_work);
    pthread_mutex_unlock(&store->lock);
    if (child) end_private_daemon(store, child);
    if (was_open) store_unuse(store);
}

void tensord_close(tensord_store *store) {
    if (!store) return;
    tensord_shutdown(store);
    store_unref(store);
}

const char *tensord_store_socket(const tensord_store *store) { return store->socket; }
int tensord_store_pid(const tensord_store *store) { return store->pid; }
bool tensord_store_started(const tensord_store *store) { return store->started; }
