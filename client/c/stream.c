#include "client/c/stream.h"

#include "client/c/blocks.h"
#include "client/c/device.h"
#include "client/c/intake.h"
#include "client/c/wait.h"

// Enough to ride out a wake-up, and little enough to stay in the cache until it is read.
enum { AHEAD_BYTES = 1 << 20, FEWEST_AHEAD = 2, MOST_AHEAD = 8 };

int stream_depth(int64_t batch_bytes) {
    int64_t depth = AHEAD_BYTES / (batch_bytes + 1);
    return depth < FEWEST_AHEAD ? FEWEST_AHEAD : depth > MOST_AHEAD ? MOST_AHEAD : (int)depth;
}

tensord_status destination_check(const struct destination *destination) {
    struct gpu_uuid exists;
    bool needs_gpu = destination->pins || (destination->moves && destination->device);
    return needs_gpu ? gpu_uuid_of(destination->device, &exists) : TENSORD_OK;
}

tensord_status order_finish(struct order *order, bool waits, bool *is_there) {
    *is_there = waits || call_is_answered(order->call);
    return *is_there ? call_finish(&order->call) : TENSORD_OK;
}

static struct order *order_at(tensord_stream *stream, int ahead) {
    return &stream->orders[(stream->first + ahead) % (MAX_AHEAD + 1)];
}

static void order_clear(struct order *order) {
    call_drop(&order->call);
    node_drop(&order->extras);
    node_drop(&order->staging);
    tensord_free(order->batch);
    *order = (struct order){0};
}

// With `waits`, the memory of what is dropped is back before the next request.
static void drop_orders(tensord_stream *stream, bool waits) {
    node_replace(&stream->spent, NULL);
    for (; stream->count; stream->count--) {
        struct order *order = order_at(stream, stream->count - 1);
        if (waits && order->call && order->call->is_ahead) waits = !call_exchange(&order->call);
        if (stream->kind->salvage) stream->kind->salvage(stream, &order->call);
        order_clear(order);
    }
    stream->own_count = 0;
}

static tensord_status add_order(tensord_stream *stream, bool is_own) {
    struct order *order = order_at(stream, stream->count);
    *order = (struct order){++stream->last_serial, stream->kind->stamp(stream), .is_own = is_own,
                            .staging = node_take(&stream->spent)};
    tensord_status status = stream->kind->order(stream, stream->count, order);
    if (status) order_clear(order);
    TRY(status);
    stream->count++;
    stream->own_count += is_own;
    return TENSORD_OK;
}

static tensord_status order_up_to(tensord_stream *stream, int count) {
    while (stream->count - stream->own_count < count && stream->count < stream->left)
        TRY(add_order(stream, false));
    return TENSORD_OK;
}

static bool uploads(const struct destination *to) { return to->moves && !to->pins && to->device; }

static tensord_status move_tree(tensord_store *store, int device, struct node **tree) {
    if (device && !on_gpu(*tree)) return device_start_upload(store, device, tree);
    return intake_tree_to(store, INTAKE_SHARE, device, tree);
}

tensord_status destination_send(const struct destination *to, tensord_value *made,
                                tensord_value **batch) {
    AUTO_VALUE tensord_value *moved = to->moves ? NULL : value_ref(made);
    if (to->moves) TRY(device_move(made, to->pins ? TENSORD_CPU : to->device, move_tree, &moved));
    if (to->pins) return tensord_pin_memory(moved, to->device, batch);
    *batch = value_ref(moved);
    return TENSORD_OK;
}

tensord_status destination_await(const struct destination *to) {
    return uploads(to) ? gpu_await_uploads(to->device, runtime_stream(to->device)) : TENSORD_OK;
}

static tensord_status collect(tensord_stream *stream, struct order *order, bool waits) {
    if (order->batch) return TENSORD_OK;
    AUTO_VALUE tensord_value *made = NULL;
    TRY(stream->kind->collect(stream, order, waits, &made));
    if (!made) return TENSORD_OK;
    if (order->call && !order->call->is_resumable) {
        call_drop(&order->call);
        order->call = NULL;
    }
    if (order->extras) made->extras = node_take(&order->extras);
    TRY(destination_send(&stream->destination, made, &order->batch));
    bool is_staged = stream->reuses_staging && uploads(&stream->destination) &&
                     blocks_count_pinned(stream->store, made->node);
    node_replace(&order->staging, is_staged ? node_ref(made->node) : NULL);
    return TENSORD_OK;
}

static tensord_status collect_first(tensord_stream *stream, bool waits) {
    return collect(stream, order_at(stream, 0), waits);
}

// Makes later batches for as long as the first is not there.
static tensord_status help_daemon(tensord_stream *stream) {
    struct call *first = order_at(stream, 0)->call;
    while (first && stream->own_count < stream->ahead && stream->count < stream->left &&
           !call_is_answered(first)) {
        TRY(add_order(stream, true));
        TRY(collect(stream, order_at(stream, stream->count - 1), true));
    }
    return TENSORD_OK;
}

// These come from the caller, so trying again would not help.
static bool is_callers(tensord_status status) {
    return status == TENSORD_E_INTERRUPTED || status == TENSORD_E_TIMEOUT;
}

// While orders keep being wasted, none is placed ahead. Each that is not doubles the lead.
static tensord_status await_first(tensord_stream *stream) {
    int generation = stream->store->generation;
    bool is_wasted = stream->count && (stream->generation != generation ||
                                       order_at(stream, 0)->stamp != stream->kind->stamp(stream));
    stream->generation = generation;
    if (is_wasted) drop_orders(stream, false);
    stream->ahead = is_wasted ? 0 : 2 * stream->ahead + 1;
    if (stream->ahead > stream->most_ahead) stream->ahead = stream->most_ahead;

    bool orders_later = uploads(&stream->destination) && stream->count > 1; // in upload_next
    tensord_status status = orders_later ? TENSORD_OK : order_up_to(stream, stream->ahead + 1);
    if (!status && stream->helps) status = help_daemon(stream);
    if (!status) status = collect_first(stream, true);
    if (!status || is_callers(status)) return status;
    drop_orders(stream, true);
    stream->ahead = 0;
    stream->most_ahead /= 2; // in case the lead is what fills the store
    TRY(add_order(stream, false));
    return collect_first(stream, true);
}

// The next upload runs while the caller works on this batch. It asks the daemon for blocks, so it
// comes before a new order, which it would have to wait behind. A failure comes up again in turn.
static void upload_next(tensord_stream *stream) {
    if (collect_first(stream, false) || order_up_to(stream, stream->ahead))
        drop_orders(stream, false);
}

// Unpinning waits for the whole GPU and then holds it up, so a few pinned blocks go round instead.
static tensord_status spend_staging(tensord_stream *stream, struct order *order) {
    if (!order->staging) return TENSORD_OK;
    void *paused = runtime_pause();
    tensord_status status = gpu_finish_uploads(stream->destination.device);
    runtime_resume(paused);
    if (!status) node_replace(&stream->spent, node_take(&order->staging));
    return status;
}

static tensord_status take(tensord_stream *stream, tensord_value **batch) {
    TRY(store_check_alive(stream->store));
    TRY(await_first(stream));
    TRY(destination_await(&stream->destination));
    TRY(spend_staging(stream, order_at(stream, 0)));
    *batch = value_ref(order_at(stream, 0)->batch);
    stream->own_count -= order_at(stream, 0)->is_own;
    order_clear(order_at(stream, 0));
    stream->first = (stream->first + 1) % (MAX_AHEAD + 1);
    stream->count--;
    stream->left--;
    if (stream->kind->taken) stream->kind->taken(stream);
    if (uploads(&stream->destination) && stream->count) upload_next(stream);
    return TENSORD_OK;
}

tensord_status tensord_next(tensord_stream *stream, tensord_value **batch) {
    if (atomic_exchange(&stream->is_busy, true))
        return FAIL(TENSORD_E_VALUE, "another thread is taking a batch from this stream");
    tensord_value *taken = NULL;
    tensord_status status = stream->left ? take(stream, &taken) : TENSORD_OK;
    if (status) drop_orders(stream, false);
    else *batch = taken;
    if (!stream->left) node_replace(&stream->spent, NULL);
    if (!status && !taken) stream->kind->ended(stream);
    stream->is_busy = false;
    return status;
}

void tensord_stream_free(tensord_stream *stream) {
    if (!stream) return;
    tensord_store *store = stream->store;
    drop_orders(stream, false);
    stream->kind->destroy(stream);
    store_unuse(store);
}
