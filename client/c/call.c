#include "client/c/call.h"

#include <inttypes.h>
#include <unistd.h>

#include "client/c/blocks.h"
#include "client/c/wait.h"

struct reply {
    msgpack_zone zone;
    tensord_status status;
    struct reader value, grants;
    struct grant *room_for_grants;
};

static struct reply *reply_new(void) {
    struct reply *reply = malloc(sizeof *reply);
    if (reply && msgpack_zone_init(&reply->zone, MSGPACK_ZONE_CHUNK_SIZE)) return reply;
    free(reply);
    return NULL;
}

static void reply_free(struct reply *reply) {
    if (reply) msgpack_zone_destroy(&reply->zone);
    free(reply);
}

static void call_free(struct call *call) {
    if (call->fd >= 0) close(call->fd);
    reply_free(call->room);
    reply_free(call->reply);
    free(call->spare_holds[0]);
    free(call->spare_holds[1]);
    buffer_free(&call->frame);
    free(call);
}

static void release_untaken(struct call *call) {
    for (size_t at = 0; at < call->grant_count; at++)
        if (!call->grants[at].taken)
            hold_release_locked(call->store, call->grants[at].id, call->epoch);
}

void call_drop(struct call **pointer) {
    struct call *call = *pointer;
    if (!call || (call->is_ahead && call_abandon(call))) return;
    bool all_taken = true;
    for (size_t at = 0; at < call->grant_count; at++) {
        storage_unref(call->grants[at].block);
        all_taken &= call->grants[at].taken;
    }
    if (!all_taken) {
        pthread_mutex_lock(&call->store->lock);
        release_untaken(call);
        pthread_mutex_unlock(&call->store->lock);
    }
    store_unuse(call->store);
    call_free(call);
}

void calls_forget(tensord_store *store) {
    for (struct call *call = store->calls, *next; call; call = next) {
        next = call->next;
        // One that is awaited may be this thread's, if it forked from a hook. It gets no reply.
        if (call->state == CALL_ABANDONED) call_free(call);
        else call->state = CALL_ANSWERED;
    }
    store->calls = NULL;
    store->has_reader = store->has_courier = store->writing = store->is_starved = false;
    store->kept_out = 0;
    buffer_free(&store->overdue);
}

static uint64_t name_block(struct block_names *names, struct storage *storage) {
    struct held_block *block = block_in(((struct call *)names)->store, storage);
    if (block) block->was_named = true;
    return block ? block->hold_id : 0;
}

static struct storage *find_block(struct block_names *names, uint64_t name) {
    const struct grant *grant = call_grant((struct call *)names, name);
    return grant ? grant->block : NULL;
}

tensord_status call_new(tensord_store *store, enum op op, size_t arguments, struct call **call) {
    struct call *made = malloc(sizeof *made);
    struct reply *room = made ? reply_new() : NULL;
    if (!room) {
        free(made);
        return FAIL_NOMEM();
    }
    *made = (struct call){{name_block, find_block}, store_use(store), op,
                          .id = ++store->last_id,   .room = room,     .fd = -1};
    request_begin(&made->writer, &made->frame, made->id, op, arguments);
    made->asking = made->frame.end;
    *call = made;
    return TENSORD_OK;
}

static bool asks_the_same(const struct call *a, const struct call *b) {
    size_t length = a->frame.end - a->asking;
    return a->op == b->op && a->generation == b->generation && b->frame.end - b->asking == length &&
           memcmp(a->frame.data + a->asking, b->frame.data + b->asking, length) == 0;
}

void call_resume(struct call *_Atomic *kept, struct call **pointer) {
    struct call *call = *pointer;
    call->is_resumable = true;
    call->generation = call->store->generation;
    if (!*kept || call->writer.status) return;
    pthread_mutex_lock(&call->store->lock);
    struct call *_Atomic *link = kept;
    while (*link && !asks_the_same(*link, call)) link = &(*link)->next_kept;
    struct call *found = *link;
    if (found) *link = found->next_kept;
    pthread_mutex_unlock(&call->store->lock);
    if (!found) return;
    call_drop(pointer);
    found->is_ahead = true;
    *pointer = found;
}

void call_keep(struct call *_Atomic *kept, struct call **pointer) {
    struct call *call = *pointer;
    if (!call || !call->is_resumable) return;
    pthread_mutex_lock(&call->store->lock);
    if (call->state == CALL_SENT || (call->reply && !call->reply->status)) {
        while (*kept) kept = &(*kept)->next_kept;
        call->next_kept = NULL;
        *kept = call;
        *pointer = NULL;
    }
    pthread_mutex_unlock(&call->store->lock);
}

void calls_drop_kept(struct call *kept) {
    for (struct call *next; kept; kept = next) {
        next = kept->next_kept;
        call_drop(&kept);
    }
}

struct reader call_reply_fields(struct call *call) {
    pthread_mutex_lock(&call->store->lock);
    struct reader value = call->reply ? call->reply->value : (struct reader){0};
    pthread_mutex_unlock(&call->store->lock);
    return read_list(&value);
}

tensord_status call_expect_number(struct call *call) {
    bool has_room = !call->writer.status && buffer_reserve(&call->frame, 1 + sizeof(uint64_t));
    return has_room ? TENSORD_OK : FAIL_NOMEM();
}

tensord_status call_undo(struct call **call, uint64_t number, tensord_status failure) {
    char message[ERROR_CAPACITY];
    snprintf(message, sizeof message, "%s", error_message());
    write_uint(&(*call)->writer, number);
    if (call_run(call) == TENSORD_E_INTERRUPTED) return TENSORD_E_INTERRUPTED;
    return FAIL(failure, "%s", message);
}

tensord_status call_expect_holds(struct call *call, int count) {
    for (int at = 0; at < count; at++)
        if (!(call->spare_holds[at] = malloc(sizeof(struct hold)))) return FAIL_NOMEM();
    return TENSORD_OK;
}

static int by_id(const void *a, const void *b) {
    uint64_t first = ((const struct grant *)a)->id;
    uint64_t second = ((const struct grant *)b)->id;
    return (first > second) - (first < second);
}

struct grant *call_grant(const struct call *call, uint64_t id) {
    if (!call->grant_count) return NULL;
    return bsearch(&(struct grant){.id = id}, call->grants, call->grant_count, sizeof *call->grants,
                   by_id);
}

tensord_status call_take_hold(struct call *call, struct reader *reader, struct hold **hold) {
    struct grant *grant = call_grant(call, read_uint(reader));
    if (!grant || grant->taken)
        return FAIL(TENSORD_E_PROTOCOL, "a reply names a hold that it lacks");
    struct hold **spare = &call->spare_holds[call->spare_holds[1] != NULL];
    *hold = *spare ? *spare : malloc(sizeof **hold);
    *spare = NULL;
    if (!*hold) return FAIL_NOMEM();
    **hold = (struct hold){1, store_use(call->store), grant->id, call->epoch};
    grant->taken = true;
    return TENSORD_OK;
}

static tensord_status read_grants(struct call *call) {
    struct reader list = call->reply->grants;
    if (!list.left) return TENSORD_OK;
    call->grants = call->reply->room_for_grants;
    call->store->hold_count += list.left;
    while (list.left) {
        struct reader fields = read_list(&list);
        struct grant *grant = &call->grants[call->grant_count++];
        *grant = (struct grant){.id = read_uint(&fields)};
        if (fields.left) {
            grant->segment = read_uint(&fields);
            grant->segment_size = read_int(&fields);
            grant->offset = read_int(&fields);
            grant->size = read_int(&fields);
            grant->on_gpu = fields.left;
            if (grant->on_gpu) read_gpu(&fields, &grant->gpu);
        }
        TRY(read_end(&fields, "hold"));
    }
    qsort(call->grants, call->grant_count, sizeof *call->grants, by_id);
    return TENSORD_OK;
}

static tensord_status reply_failure(const struct reply *reply) {
    struct reader value = reply->value;
    struct slice message = read_string(&value);
    return FAIL(reply->status, "%.*s", (int)message.length, message.bytes);
}

// Gives STATUS_DEFER if there is no memory for it.
static tensord_status reply_open(struct slice body, struct reply *reply, uint64_t *id) {
    struct reader fields;
    char *copy = msgpack_zone_malloc(&reply->zone, body.length);
    if (!copy) return STATUS_DEFER;
    body.bytes = memcpy(copy, body.bytes, body.length);
    tensord_status opened = frame_open(body, &reply->zone, &fields);
    TRY(opened == TENSORD_E_NOMEM ? STATUS_DEFER : opened);
    *id = read_uint(&fields);
    uint64_t status = read_uint(&fields);
    if (fields.left != 2 || status > TENSORD_E_DAMAGED)
        return FAIL(TENSORD_E_PROTOCOL, "malformed reply");
    reply->status = (tensord_status)status;
    reply->value = (struct reader){fields.next++, 1, false};
    reply->grants = read_list(&fields);
    if (!*id && status) return reply_failure(reply);
    reply->room_for_grants =
        msgpack_zone_malloc(&reply->zone, reply->grants.left * sizeof(struct grant));
    return reply->room_for_grants ? read_check(&fields, "reply") : STATUS_DEFER;
}

// With no call under way, all that can come is the daemon's last word.
static tensord_status read_farewell(struct slice body) {
    struct reply *reply = reply_new();
    uint64_t id = 0;
    tensord_status status = reply ? reply_open(body, reply, &id) : STATUS_DEFER;
    reply_free(reply);
    return status ? status : FAIL(TENSORD_E_PROTOCOL, "a reply to nothing, with id %" PRIu64, id);
}

// Hands a reply to the call that waits for it. A failure but STATUS_DEFER ends the connection.
static tensord_status deliver(tensord_store *store, struct slice body) {
    if (!store->calls) return read_farewell(body);
    struct reply *reply = store->calls->room; // whose it is shows only once it is open
    uint64_t id = 0;
    tensord_status status = reply_open(body, reply, &id);
    struct call **link = &store->calls;
    while (*link && (*link)->id != id) link = &(*link)->next;
    struct call *call = *link;
    if (!status && !call)
        status = FAIL(TENSORD_E_PROTOCOL, "a reply to nothing, with id %" PRIu64, id);
    if (!status && reply->grants.left > SPARE_RELEASES &&
        !releases_reserve(store, reply->grants.left))
        status = STATUS_DEFER;
    if (status) {
        msgpack_zone_clear(&reply->zone);
        return status;
    }
    store->calls->room = call->room;
    call->room = NULL;
    *link = call->next;
    call->reply = reply;
    call->epoch = store->epoch;
    status = read_grants(call);
    if (!status && !reply->status && op_infos[call->op].kind == OP_CALL_FD)
        status = channel_take_fd(&store->channel, &call->fd);
    // That no descriptor was free fails only this call.
    if (status == TENSORD_E_SYSTEM) status = TENSORD_OK;
    if (call->state == CALL_ABANDONED) {
        release_untaken(call);
        call_free(call);
    } else {
        call->state = CALL_ANSWERED;
    }
    return status;
}

static tensord_status next_frame(tensord_store *store, struct slice *body) {
    tensord_status status = channel_next(&store->channel, body);
    return status == TENSORD_E_NOMEM ? STATUS_DEFER : status;
}

// A daemon with no descriptor free never gets the socket of a fork's child, so it cannot say why.
static tensord_status fail_hung_up(const tensord_store *store) {
    return FAIL(TENSORD_E_DISCONNECTED, "the daemon at %s has gone%s", QUOTED(store->socket),
                store->generation ? ", or has turned this forked process away, and its log says why"
                                  : "");
}

void calls_receive(tensord_store *store) {
    struct slice body;
    tensord_status status = next_frame(store, &body);
    while (!status && body.length && !(status = deliver(store, body)))
        status = next_frame(store, &body);
    if ((store->is_starved = status == STATUS_DEFER)) {
        channel_put_back(&store->channel);
        return;
    }
    if (!status && store->channel.hung_up) status = fail_hung_up(store);
    if (status) store_fail(store, status);
}

tensord_status call_run(struct call **pointer) {
    TRY(frame_end(&(*pointer)->writer));
    return call_finish(pointer);
}

tensord_status call_start(struct call *call) {
    if (call->is_ahead) return TENSORD_OK; // it has been resumed
    TRY(frame_end(&call->writer));
    call->is_ahead = true;
    return call_send(call);
}

tensord_status call_finish(struct call **pointer) {
    struct call *call = *pointer;
    TRY(call_exchange(pointer));
    call->is_ahead = false;
    if (!call->reply)
        return FAIL(TENSORD_E_DISCONNECTED, "the request stayed with the parent process");
    if (call->reply->status) return reply_failure(call->reply);
    if (op_infos[call->op].kind == OP_CALL_FD && call->fd < 0) return FAIL_NO_DESCRIPTOR();
    call->value = call->reply->value;
    return blocks_adopt(call);
}
