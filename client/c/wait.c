// Sending and waiting. One of the threads that wait reads the channel for all of them.
#include "client/c/wait.h"

#include <poll.h>

#include "shm/host.h"
#include "shm/parallel.h"

// How often a waiting thread checks for an interrupt, or for the store having been closed.
#define SLICE_NANOSECONDS INT64_C(200000000)
// As long as the daemon may spend on a request without handing it to a worker.
#define POLL_NANOSECONDS INT64_C(300000)
// A deadline bounds waiting for others. A running daemon's answer is always given this long.
#define GRACE_NANOSECONDS INT64_C(1000000000)

// One wait. The runtime is paused at the first sleep, and resumed once the lock is released.
struct wait {
    tensord_store *store;
    int64_t deadline;
    bool has_runtime, is_paused;
    void *paused;
};

static void wait_pause(struct wait *wait) {
    if (!wait->has_runtime || wait->is_paused) return;
    wait->paused = runtime_pause();
    wait->is_paused = true;
}

static void wait_unlock(struct wait *wait) {
    pthread_mutex_unlock(&wait->store->lock);
    if (wait->is_paused) runtime_resume(wait->paused);
    wait->is_paused = false;
}

static void poll_lane(struct channel *channel) {
    int64_t end = host_now() + POLL_NANOSECONDS;
    while (channel_is_worth_polling(channel) && !channel_peer_defers(channel) && host_now() < end)
        for (int turn = 0; turn < 16; turn++) {
            if (channel_lane_has_bytes(channel)) return;
            cpu_relax();
        }
}

// Reads for everyone until something happens or `until`. Returns whether a signal came.
static bool read_for_all(struct wait *wait, int64_t until, bool polls) {
    tensord_store *store = wait->store;
    struct channel *channel = &store->channel;
    channel_flush(channel);
    short events = channel_awaits_socket(channel) ? POLLIN | POLLOUT : POLLIN;
    store->has_reader = true;
    pthread_mutex_unlock(&store->lock);
    if (polls) poll_lane(channel);
    int ready = 0;
    if (!channel_lane_has_bytes(channel)) {
        wait_pause(wait);
        int64_t left = until - host_now();
        struct timespec timeout = {.tv_nsec = left > 0 ? left : 0};
        if (channel_doze(channel))
            ready = ppoll(&(struct pollfd){channel->socket, events, 0}, 1, &timeout, NULL);
        channel_wake(channel);
    }
    pthread_mutex_lock(&store->lock);
    for (bool got = ready > 0; got; got &= !channel->lane) {
        tensord_status status = channel_read_socket(channel, &got);
        if (status && status != TENSORD_E_NOMEM) store_fail(store, status);
    }
    calls_receive(store);
    store->has_reader = false;
    pthread_cond_broadcast(&store->changed);
    return ready < 0;
}

static void sleep_until(struct wait *wait, int64_t until) {
    struct timespec end = {until / 1000000000, until % 1000000000};
    wait_pause(wait);
    pthread_cond_clockwait(&wait->store->changed, &wait->store->lock, CLOCK_MONOTONIC, &end);
}

// A queue may get round to sending a handle only after its store has been closed.
static tensord_status check_open(const struct call *call) {
    const tensord_store *store = call->store;
    if (store->closed && (call->op != OP_TICKET || store->failure))
        return FAIL(TENSORD_E_DISCONNECTED, "the store has been closed");
    return store->failure ? FAIL(store->failure, "%s", store->failure_message) : TENSORD_OK;
}

static bool waits_for_others(const struct call *call) {
    return op_infos[call->op].kind == OP_WAITS;
}

// Lets go of the lock meanwhile, since the runtime may run any of the program's code.
static tensord_status check_interrupt(struct wait *wait) {
    wait_unlock(wait);
    bool interrupted = runtime_interrupted();
    pthread_mutex_lock(&wait->store->lock);
    return interrupted ? FAIL(TENSORD_E_INTERRUPTED, "interrupted") : TENSORD_OK;
}

static tensord_status await(struct wait *wait, struct call *call) {
    tensord_store *store = wait->store;
    bool cancelled = !waits_for_others(call);
    int64_t next_check = host_now() + SLICE_NANOSECONDS;
    channel_set_deferring(&store->channel, false);
    if (call->is_ahead) transient_threads_rest();
    for (bool polls = true;; polls = buffer_length(&store->channel.lane_in)) {
        if (store->is_starved) return FAIL_NOMEM();
        int64_t until = next_check < wait->deadline ? next_check : wait->deadline;
        bool signalled = false;
        if (store->has_reader) sleep_until(wait, until);
        else signalled = read_for_all(wait, until, polls);
        if (call->state == CALL_ANSWERED) return TENSORD_OK;
        TRY(check_open(call));

        int64_t now = host_now();
        if (now >= wait->deadline && cancelled)
            return FAIL(TENSORD_E_TIMEOUT, "the daemon at %s did not answer in time",
                        QUOTED(store->socket));
        if (now >= wait->deadline) { // the daemon says whether the answer came first
            notice_send(store, OP_CANCEL, 1, &call->id);
            cancelled = true;
            wait->deadline = now + GRACE_NANOSECONDS;
        }
        if (!signalled && now < next_check) continue;
        next_check = now + SLICE_NANOSECONDS;
        TRY(check_interrupt(wait));
        if (call->state == CALL_ANSWERED) return TENSORD_OK;
    }
}

// The reply to an interrupted call may be on its way with an item. As after a timeout, the daemon
// says which came first, so that the caller can give the item back.
static void await_cancellation(struct wait *wait, struct call *call) {
    tensord_store *store = wait->store;
    if (call->state != CALL_SENT) return;
    notice_send(store, OP_CANCEL, 1, &call->id);
    int64_t end = host_now() + GRACE_NANOSECONDS;
    while (call->state == CALL_SENT && !store->closed && !store->failure && !store->is_starved &&
           host_now() < end) {
        int64_t until = host_now() + SLICE_NANOSECONDS;
        if (store->has_reader) sleep_until(wait, until);
        else read_for_all(wait, until, false);
    }
}

// An interrupt that came with the item would make the program drop it, so that is looked for too.
static tensord_status end_pop(struct wait *wait, struct call *call, tensord_status status) {
    if (!status) status = check_interrupt(wait);
    if (status == TENSORD_E_INTERRUPTED) await_cancellation(wait, call);
    return status;
}

static bool has_unsent(const tensord_store *store) {
    return buffer_length(&store->channel.out) || store->channel.owes_ring || store->overdue.end;
}

static bool needs_courier(const tensord_store *store) {
    if (store->failure) return false;
    for (const struct call *call = store->calls; call; call = call->next)
        if (call->state == CALL_ABANDONED) return true;
    return store->channel.lane && has_unsent(store);
}

static bool queue_notice(tensord_store *store, enum op op, size_t count,
                         const uint64_t *arguments) {
    struct writer writer;
    request_begin(&writer, &store->channel.out, 0, op, count);
    for (size_t at = 0; at < count; at++) write_uint(&writer, arguments[at]);
    if (writer.status) frame_cancel(&writer); // and leaves the thread's last error alone
    return !writer.status && !frame_end(&writer);
}

static void queue_overdue(tensord_store *store) {
    struct buffer *overdue = &store->overdue;
    for (uint64_t id = 0; overdue->end; overdue->end -= sizeof id, store->hold_count--) {
        memcpy(&id, overdue->data + overdue->end - sizeof id, sizeof id);
        if (!queue_notice(store, OP_RELEASE, 1, &id)) return;
    }
}

static void *run_courier(void *argument) {
    tensord_store *store = argument;
    struct wait wait = {.store = store};
    pthread_mutex_lock(&store->lock);
    while (needs_courier(store)) {
        int64_t until = host_now() + SLICE_NANOSECONDS;
        if (store->is_starved && !store->has_reader) calls_receive(store);
        if (store->has_reader || store->is_starved) sleep_until(&wait, until);
        else if (needs_courier(store)) read_for_all(&wait, until, false);
        channel_flush(&store->channel);
        queue_overdue(store);
        channel_flush(&store->channel);
    }
    store->has_courier = false;
    pthread_mutex_unlock(&store->lock);
    store_unuse(store);
    return NULL;
}

// When the lane is full, or a reply is on its way that nobody waits for, a thread sees to it. So
// memory comes back even if the program makes no more calls, and releasing never blocks.
static void send_courier(tensord_store *store) {
    pthread_t thread;
    if (store->has_courier || !needs_courier(store)) return;
    if (thread_start(&thread, run_courier, store)) return;
    pthread_detach(thread);
    store_use(store); // in time, since the thread starts by taking the lock
    store->has_courier = true;
}

tensord_status lane_ensure(tensord_store *store) {
    return store->channel.lane || !store->greeted ? TENSORD_OK
                                                  : channel_offer_lane(&store->channel);
}

// Without a lane, what is queued stays for the next call.
static void send_queued(tensord_store *store) {
    if (lane_ensure(store)) return;
    channel_flush(&store->channel);
    if (has_unsent(store)) send_courier(store);
}

void notice_send(tensord_store *store, enum op op, size_t count, const uint64_t *arguments) {
    if (!store->channel.deaf && queue_notice(store, op, count, arguments)) send_queued(store);
}

bool releases_reserve(tensord_store *store, size_t more) {
    struct buffer *overdue = &store->overdue;
    size_t bytes = (store->hold_count + more) * sizeof(uint64_t);
    return bytes <= overdue->capacity || buffer_reserve(overdue, bytes - overdue->end);
}

void release_send(tensord_store *store, uint64_t id) {
    struct buffer *overdue = &store->overdue;
    if (store->channel.deaf) return;
    if (queue_notice(store, OP_RELEASE, 1, &id)) {
        store->hold_count--;
    } else if (buffer_reserve(overdue, sizeof id)) {
        memcpy(overdue->data + overdue->end, &id, sizeof id);
        overdue->end += sizeof id;
    }
    send_queued(store);
}

// A request that is sent can be answered: no reply is stuck before its own, which has room.
static tensord_status make_room(tensord_store *store, const struct call *call) {
    if (store->is_starved) calls_receive(store);
    if (store->overdue.end) queue_overdue(store);
    bool has_room = !store->is_starved && channel_reserve(&store->channel) &&
                    releases_reserve(store, SPARE_RELEASES) &&
                    buffer_reserve(&store->channel.out, call->frame.end);
    return has_room ? TENSORD_OK : FAIL_NOMEM();
}

// A daemon that has turned a fork's child away may have said why, but nobody has read that yet.
static tensord_status open_lane(const struct call *call) {
    tensord_store *store = call->store;
    tensord_status status = lane_ensure(store);
    if (status != TENSORD_E_DISCONNECTED || store->has_reader) return status;
    bool got = false;
    if (!channel_read_socket(&store->channel, &got) && got) calls_receive(store);
    TRY(check_open(call));
    return FAIL(status, "%s; if it still runs, its log says why", error_message());
}

static tensord_status send_request(struct wait *wait, struct call *call) {
    tensord_store *store = wait->store;
    store->kept_out++;
    while (store->writing) sleep_until(wait, host_now() + SLICE_NANOSECONDS);
    store->kept_out--;
    TRY(check_open(call));
    TRY(open_lane(call));
    TRY(make_room(store, call));
    struct buffer *out = &store->channel.out;
    if (op_infos[call->op].kind == OP_SENDS_FD)
        TRY(channel_send_fd(&store->channel, call->sent_fd));
    channel_set_deferring(&store->channel, call->is_ahead);
    memcpy(out->data + out->end, call->frame.data, call->frame.end);
    out->end += call->frame.end;
    channel_flush(&store->channel);
    call->state = CALL_SENT;
    call->next = store->calls;
    store->calls = call;
    return TENSORD_OK;
}

// The caller must give up the call's use of the store, once it has let go of the lock.
static bool abandon_locked(struct call *call) {
    if (call->state != CALL_SENT) return false;
    call->state = CALL_ABANDONED;
    if (waits_for_others(call)) notice_send(call->store, OP_CANCEL, 1, &call->id);
    send_courier(call->store);
    return true;
}

// With the lock held: takes in the replies that are in the lane, without a system call.
static bool has_answer(struct call *call) {
    tensord_store *store = call->store;
    if (call->state == CALL_SENT && !store->has_reader &&
        (store->is_starved || channel_lane_has_bytes(&store->channel)))
        calls_receive(store);
    return call->state == CALL_ANSWERED;
}

bool call_is_answered(struct call *call) {
    pthread_mutex_lock(&call->store->lock);
    bool is_answered = has_answer(call);
    pthread_mutex_unlock(&call->store->lock);
    return is_answered;
}

bool call_abandon(struct call *call) {
    tensord_store *store = call->store;
    pthread_mutex_lock(&store->lock);
    bool is_abandoned = !has_answer(call) && abandon_locked(call);
    pthread_mutex_unlock(&store->lock);
    if (is_abandoned) store_unuse(store);
    return is_abandoned;
}

tensord_status call_send(struct call *call) {
    struct wait wait = {call->store, .has_runtime = true};
    pthread_mutex_lock(&call->store->lock);
    tensord_status status = send_request(&wait, call);
    if (has_unsent(call->store)) send_courier(call->store);
    wait_unlock(&wait);
    return status;
}

tensord_status call_exchange(struct call **pointer) {
    struct call *call = *pointer;
    tensord_store *store = call->store;
    struct wait wait = {store, runtime_deadline(), .has_runtime = true};
    if (wait.deadline != INT64_MAX && !waits_for_others(call)) {
        int64_t earliest = host_now() + GRACE_NANOSECONDS;
        if (wait.deadline < earliest) wait.deadline = earliest;
    }
    // Before sending, since a daemon that is woken may take this thread's CPU at once.
    if (!call->is_ahead) transient_threads_rest();
    pthread_mutex_lock(&store->lock);
    tensord_status status = call->is_ahead ? check_open(call) : send_request(&wait, call);
    if (!status && !has_answer(call)) status = await(&wait, call);
    if (call->op == OP_POP) status = end_pop(&wait, call, status);
    if (status == TENSORD_E_NOMEM && call->is_resumable) call->is_ahead = call->state == CALL_SENT;
    else if (abandon_locked(call)) *pointer = NULL;
    wait_unlock(&wait);
    if (!*pointer) store_unuse(store);
    return status;
}
