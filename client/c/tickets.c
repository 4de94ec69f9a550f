// Passing a handle to another process.
//
// A ticket is one frame: `[number, attached, readonly, places]`. The places lead from an attached
// root down to a nested handle: each is a key, or the position of a lazy stack's member.
#include "client/c/blocks.h"
#include "client/c/value.h"
#include "proto/key.h"

// With the values' lock held.
static void write_places(struct writer *writer, const tensord_value *value, size_t below) {
    if (!value->parent) {
        write_list(writer, below);
        return;
    }
    write_places(writer, value->parent, below + 1);
    if (value->key) write_key(writer, value->key);
    else write_int(writer, value->member);
}

struct issue {
    tensord_value *value;
    bool readonly;
    tensord_value *root;
    uint64_t number;
    struct buffer frame;
};

static void issue_free(struct issue *issue) {
    tensord_free(issue->root);
    buffer_free(&issue->frame);
}

static tensord_status write_ticket(struct issue *issue) {
    struct writer writer;
    issue->frame.end = 0;
    frame_begin(&writer, &issue->frame);
    write_list(&writer, 4);
    write_uint(&writer, issue->number);
    write_bool(&writer, issue->root);
    write_bool(&writer, issue->readonly);
    values_lock();
    if (issue->root) write_places(&writer, issue->value, 0);
    else write_list(&writer, 0);
    values_unlock();
    return frame_end(&writer);
}

static tensord_status make_ticket(struct issue *issue) {
    tensord_value *value = issue->value;
    if (!value->store) return FAIL(TENSORD_E_VALUE, "only data that is in a store can be sent");
    AUTO_MOMENT struct moment tree = {0};
    if (!value_is_service(value)) {
        TRY(value_moment(value, &tree));
        TRY(blocks_publish(value->store, tree.node));
    }
    issue->root = value_attached_root(value);
    // The daemon flags a record's leaves.
    if (issue->readonly && !value->readonly && !issue->root && tree.node) {
        struct node *flagged = NULL;
        TRY(tree_flagged(tree.node, TENSORD_READONLY, &flagged));
        moment_free(&tree);
        tree = (struct moment){.node = flagged};
    }
    issue->number = UINT64_MAX; // a first draft, so that the ticket needs no memory once it exists
    TRY(write_ticket(issue));
    AUTO_CALL struct call *call = NULL;
    TRY(call_new(value->store, OP_TICKET, 2, &call));
    write_bool(&call->writer, issue->root);
    if (issue->root) write_uint(&call->writer, issue->root->attachment->record->id);
    else write_source(call, &tree);
    TRY(call_run(&call));
    issue->number = read_uint(&call->value);
    return write_ticket(issue);
}

static tensord_status hand_out(tensord_value *value, bool readonly, void **ticket, size_t *length) {
    CLEANUP(issue_free) struct issue issue = {value, readonly};
    TRY(make_ticket(&issue));
    *ticket = issue.frame.data;
    *length = issue.frame.end;
    issue.frame.data = NULL;
    return TENSORD_OK;
}

tensord_status tensord_ticket(tensord_value *value, void **ticket, size_t *length) {
    return hand_out(value, value->readonly, ticket, length);
}

tensord_status tensord_ticket_readonly(tensord_value *value, void **ticket, size_t *length) {
    return hand_out(value, true, ticket, length);
}

static tensord_status enter_member(tensord_value *value, int64_t member, tensord_value **inner) {
    tensord_info info;
    TRY(tensord_describe(value, NULL, &info));
    tensord_index index[TENSORD_MAX_DIMS];
    for (int dim = 0; dim < info.stack_dim; dim++) index[dim] = TENSORD_SLICE(0, TENSORD_END, 1);
    index[info.stack_dim] = TENSORD_AT(member);
    return tensord_take(value, index, (size_t)info.stack_dim + 1, inner);
}

static tensord_status enter(tensord_value *value, struct reader *places, tensord_value **inner) {
    if (!next_is(places, MSGPACK_OBJECT_ARRAY)) return enter_member(value, read_int(places), inner);
    CLEANUP(arena_free) struct arena arena = {0};
    tensord_key key = NULL;
    TRY(read_key(places, &arena, &key));
    return tensord_entry(value, key, inner);
}

static tensord_status redeem(tensord_store *store, struct slice body, msgpack_zone *zone,
                             tensord_value **value) {
    struct reader fields;
    TRY(frame_open(body, zone, &fields));
    uint64_t number = read_uint(&fields);
    bool attached = read_bool(&fields);
    bool readonly = read_bool(&fields);
    struct reader places = read_list(&fields);
    TRY(read_end(&fields, "ticket"));

    AUTO_CALL struct call *call = NULL;
    TRY(call_new(store, OP_REDEEM, 3, &call));
    write_uint(&call->writer, number);
    write_bool(&call->writer, readonly);
    write_bool(&call->writer, true); // it is spent only once it has been opened
    TRY(call_run(&call));
    AUTO_VALUE tensord_value *opened = NULL;
    if (attached) {
        TRY(value_from_record(call, readonly, NULL, &opened));
    } else {
        fields = read_list(&call->value);
        TRY(value_from_tree(call, &fields, NULL, &opened));
        opened->readonly = readonly;
    }
    while (places.left) {
        tensord_value *inner = NULL;
        TRY(enter(opened, &places, &inner));
        tensord_free(opened);
        opened = inner;
    }
    AUTO_CALL struct call *spending = NULL;
    TRY(call_new(store, OP_SPEND, 1, &spending));
    write_uint(&spending->writer, number);
    TRY(call_run(&spending));
    *value = value_ref(opened);
    return TENSORD_OK;
}

tensord_status tensord_redeem(tensord_store *store, const void *ticket, size_t length,
                              tensord_value **value) {
    if (length <= FRAME_HEADER) return FAIL(TENSORD_E_PROTOCOL, "malformed ticket");
    msgpack_zone zone;
    if (!msgpack_zone_init(&zone, MSGPACK_ZONE_CHUNK_SIZE)) return FAIL_NOMEM();
    struct slice body = {(const char *)ticket + FRAME_HEADER, length - FRAME_HEADER};
    tensord_status status = redeem(store, body, &zone, value);
    msgpack_zone_destroy(&zone);
    return status;
}

tensord_status value_pass(tensord_value *value, tensord_store *store, tensord_value **passed) {
    CLEANUP(issue_free) struct issue issue = {value, value->readonly};
    AUTO_CALL struct call *spending = NULL;
    TRY(call_new(value->store, OP_SPEND, 1, &spending));
    TRY(call_expect_number(spending));
    TRY(make_ticket(&issue));
    tensord_status status = tensord_redeem(store, issue.frame.data, issue.frame.end, passed);
    return status ? call_undo(&spending, issue.number, status) : TENSORD_OK;
}
