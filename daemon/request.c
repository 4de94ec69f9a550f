#include "daemon/request.h"

#include <inttypes.h>
#include <linux/sockios.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "daemon/stats.h"

// Descriptors in flight count against the user's limit, so one client must not hoard them.
enum { MAX_UNRECEIVED_FDS = 32 };

#define OP_TABLE(NAME, name, kind) serve_##name,
static tensord_status (*const handlers[OP_COUNT])(struct request *request) = {OPS(OP_TABLE)};

static bool make_room_to_grant(struct request *request) {
    if (request->grant_count < request->grant_capacity) return true;
    uint64_t *grants = malloc(2 * request->grant_capacity * sizeof *grants);
    if (!grants) return false;
    memcpy(grants, request->grants, request->grant_count * sizeof *grants);
    if (request->grants != request->first_grants) free(request->grants);
    request->grants = grants;
    request->grant_capacity *= 2;
    return true;
}

static uint64_t grant(struct request *request, enum hold_kind kind, void *object) {
    uint64_t id =
        make_room_to_grant(request) ? holds_add(&request->connection->holds, kind, object) : 0;
    if (id) request->grants[request->grant_count++] = id;
    else request->writer.status = TENSORD_E_NOMEM;
    return id;
}

bool reply_hold(struct request *request, enum hold_kind kind, void *object) {
    uint64_t id = grant(request, kind, object);
    write_uint(&request->writer, id);
    return id;
}

// A reply grants each block once, however many leaves lie in it.
static uint64_t name_block(struct block_names *names, struct storage *storage) {
    struct request *request = CONTAINER_OF(names, struct request, blocks);
    struct block *block = block_of(storage);
    if (block->mark != request->mark) {
        block->mark = request->mark;
        block->note = grant(request, HOLD_BLOCK, storage);
    }
    return block->note ? block->note : UINT64_MAX; // the reply has failed anyway
}

static struct storage *find_block(struct block_names *names, uint64_t name) {
    struct request *request = CONTAINER_OF(names, struct request, blocks);
    return holds_find(&request->connection->holds, name, HOLD_BLOCK);
}

void reply_tree(struct request *request, struct node *tree) {
    reply_hold(request, HOLD_TREE, tree);
    write_tree(&request->writer, tree, &request->blocks);
}

tensord_status reply_fd(struct request *request, int fd) {
    struct connection *connection = request->connection;
    struct channel *channel = &connection->channel;
    int unread = 0;
    if (ioctl(channel->socket, SIOCOUTQ, &unread) || !unread) connection->unreceived_fds = 0;
    // Without a lane, a frame that is half sent would be cut in two.
    if (connection->unreceived_fds >= MAX_UNRECEIVED_FDS ||
        (!channel->lane && request->writer.before))
        return FAIL(TENSORD_E_LIMIT, "read earlier replies before asking for another descriptor");
    write_nil(&request->writer);
    // The rest of the reply must not fail once the descriptor has gone.
    if (request->writer.status || !buffer_reserve(&channel->out, 1)) return FAIL_NOMEM();
    TRY(channel_send_fd(channel, fd));
    connection->unreceived_fds++;
    return TENSORD_OK;
}

static void request_init(struct request *request, struct connection *connection, uint64_t id) {
    request->blocks = (struct block_names){name_block, find_block};
    request->connection = connection;
    request->server = connection->server;
    request->id = id;
}

void reply_begin(struct request *request, struct connection *connection, uint64_t id,
                 struct timing timing) {
    request_init(request, connection, id);
    request->timing = timing;
    request->mark = ++connection->server->last_mark;
    request->grants = request->first_grants;
    request->grant_count = 0;
    request->grant_capacity = sizeof request->first_grants / sizeof *request->grants;
    frame_begin(&request->writer, &connection->channel.out);
    write_list(&request->writer, 4);
    write_uint(&request->writer, id);
    write_uint(&request->writer, TENSORD_OK);
}

static void write_grants(struct request *request) {
    struct writer *writer = &request->writer;
    write_list(writer, request->grant_count);
    for (size_t at = 0; at < request->grant_count; at++) {
        uint64_t id = request->grants[at];
        const struct block *block = holds_find(&request->connection->holds, id, HOLD_BLOCK);
        write_list(writer, !block ? 1 : block->storage.device ? 6 : 5);
        write_uint(writer, id);
        if (!block) continue;
        write_uint(writer, block->segment->id);
        write_int(writer, block->segment->size);
        write_int(writer, block_offset(block));
        write_int(writer, block->storage.size);
        if (block->storage.device) write_gpu(writer, block->storage.device);
    }
}

tensord_status write_outcome(struct buffer *buffer, uint64_t id, tensord_status status,
                             const char *message) {
    struct writer writer;
    frame_begin(&writer, buffer);
    write_list(&writer, 4);
    write_uint(&writer, id);
    write_uint(&writer, status);
    if (status) write_string(&writer, message);
    else write_nil(&writer);
    write_list(&writer, 0);
    return frame_end(&writer);
}

void reply_end(struct request *request, tensord_status status) {
    struct connection *connection = request->connection;
    if (status) {
        frame_cancel(&request->writer);
    } else {
        write_grants(request);
        status = frame_end(&request->writer);
    }
    for (size_t at = 0; at < request->grant_count && status; at++)
        holds_release(&connection->holds, request->grants[at]);
    if (request->grants != request->first_grants) free(request->grants);
    if (status == STATUS_DEFER || status == STATUS_HANDED) return;
    meters_note_call(&request->server->meters, request->timing, status);
    if (!status) return;
    if (status == TENSORD_E_NOMEM) status = heap_refuse(request->server);
    if (status == TENSORD_E_FULL) stats_name_holders(request->server);
    if (write_outcome(&connection->channel.out, request->id, status, error_message()))
        connection_dismiss(connection, TENSORD_E_NOMEM);
}

static tensord_status dispatch(struct connection *connection, struct reader fields) {
    uint64_t id = read_uint(&fields);
    struct slice name = read_string(&fields);
    TRY(read_check(&fields, "request"));
    enum op op = 0;
    while (op < OP_COUNT && !slice_is(name, op_infos[op].name)) op++;
    if (!connection->greeted && op != OP_HELLO)
        return FAIL(TENSORD_E_PROTOCOL, "the first request must be hello");
    if (op == OP_COUNT) {
        error_set("unknown operation %s", text_slice(name).chars);
        return id ? write_outcome(&connection->channel.out, id, TENSORD_E_PROTOCOL, error_message())
                  : TENSORD_E_PROTOCOL;
    }
    if ((op_infos[op].kind == OP_NOTICE) != (id == 0))
        return FAIL(TENSORD_E_PROTOCOL, "the id of %s must %sbe 0", op_infos[op].name,
                    id ? "" : "not ");

    struct request request;
    request.arguments = fields;
    if (!id) {
        request_init(&request, connection, id);
        connection->server->meters.operations[op].calls++;
        return handlers[op](&request);
    }
    bool is_ignored = connection->channel.hung_up || connection->server->stop.id;
    int fd = -1; // which would otherwise be taken for the next one that was sent
    if (is_ignored && op_infos[op].kind == OP_SENDS_FD &&
        !channel_take_fd(&connection->channel, &fd))
        close(fd);
    if (is_ignored) return TENSORD_OK;
    reply_begin(&request, connection, id, timing_from_now(op));
    tensord_status status = heap_admit(request.server, request.timing);
    reply_end(&request, status ? status : handlers[op](&request));
    return TENSORD_OK;
}

tensord_status request_serve(struct connection *connection, struct slice body) {
    msgpack_zone *zone = &connection->server->zone;
    struct reader fields;
    tensord_status status = frame_open(body, zone, &fields);
    if (!status) status = dispatch(connection, fields);
    msgpack_zone_clear(zone);
    return status;
}

// The end of a lease could change a service that another request is in the middle of. Whatever else
// a request uses, it has through its own connection or has a reference to.
static bool only_gives_memory_back(const struct holds *holds, struct reader fields) {
    if (read_uint(&fields)) return false;
    struct slice name = read_string(&fields);
    if (!slice_is(name, op_infos[OP_RELEASE].name))
        return slice_is(name, op_infos[OP_SHELVED].name);
    while (fields.left)
        if (holds_find(holds, read_uint(&fields), HOLD_LEASE)) return false;
    return true;
}

// Another request may be using the zone, or writing this client's reply. So the zone is not
// cleared, and a frame that fails is left to fail again in its turn.
bool request_serve_if_release(struct connection *connection, struct slice body) {
    struct reader fields;
    return !frame_open(body, &connection->server->zone, &fields) &&
           only_gives_memory_back(&connection->holds, fields) && !dispatch(connection, fields);
}

static tensord_status find_held(struct request *request, struct reader *reader, enum hold_kind kind,
                                void **object) {
    static const char *const kinds[] = {[HOLD_BLOCK] = "a block",
                                        [HOLD_TREE] = "a tree",
                                        [HOLD_RECORD] = "a record",
                                        [HOLD_LEASE] = "a lease"};
    uint64_t id = read_uint(reader);
    TRY(read_check(reader, "hold"));
    *object = holds_find(&request->connection->holds, id, kind);
    return *object ? TENSORD_OK
                   : FAIL(TENSORD_E_PROTOCOL, "hold %" PRIu64 " is not %s", id, kinds[kind]);
}

tensord_status read_held(struct request *request, enum hold_kind kind, void **object) {
    return find_held(request, &request->arguments, kind, object);
}

tensord_status read_service(struct request *request, const struct service_kind *kind,
                            struct record **record) {
    void *held = NULL;
    TRY(read_held(request, HOLD_RECORD, &held));
    *record = held;
    if ((*record)->service && (*record)->service->kind == kind) return TENSORD_OK;
    return FAIL(TENSORD_E_TYPE, "%s is not a %s", QUOTED((*record)->name), kind->noun);
}

tensord_status read_lease(struct request *request, void (*end)(struct lease *lease),
                          struct lease **lease) {
    void *held = NULL;
    TRY(read_held(request, HOLD_LEASE, &held));
    *lease = held;
    return (*lease)->end == end ? TENSORD_OK : FAIL(TENSORD_E_PROTOCOL, "the wrong kind of lease");
}

tensord_status read_source(struct request *request, struct reader *reader,
                           const struct node *similar, struct node **tree) {
    if (next_is(reader, MSGPACK_OBJECT_ARRAY))
        return read_tree(reader, &request->blocks, similar, tree);
    void *held = NULL;
    TRY(find_held(request, reader, HOLD_TREE, &held));
    *tree = node_ref(held);
    return TENSORD_OK;
}

static tensord_status check_leaf_stored(struct node *leaf, void *context) {
    (void)context;
    if (!leaf->storage || block_of(leaf->storage)) return TENSORD_OK;
    return FAIL(TENSORD_E_VALUE, "inline data is not in the store; clone it first");
}

tensord_status check_stored(struct node *tree) { return tree_visit(tree, check_leaf_stored, NULL); }

tensord_status read_stored_source(struct request *request, struct node **tree) {
    TRY(read_source(request, &request->arguments, NULL, tree));
    return check_stored(*tree);
}

tensord_status arguments_end(const struct request *request) {
    return read_end(&request->arguments, "arguments");
}
