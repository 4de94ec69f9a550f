// The ends of a queue.
#include "client/c/blocks.h"
#include "client/c/intake.h"
#include "client/c/service.h"
#include "client/c/wait.h"

struct tensord_queue {
    tensord_value *value;
    struct lease consumer;
    struct call *_Atomic kept; // gets whose reply there was no memory to read
};

tensord_status tensord_queue_new(tensord_store *store, const char *name,
                                 const tensord_queue_options *options, tensord_value **value) {
    static const tensord_queue_options defaults;
    if (!options) options = &defaults;
    AUTO_CALL struct call *call = NULL;
    TRY(service_request(store, OP_QUEUE, name, options->exist_ok, 3, &call));
    write_int(&call->writer, options->maxsize);
    write_int(&call->writer, options->producers);
    write_int(&call->writer, options->subscribers);
    return service_make(&call, value);
}

tensord_status tensord_queue_open(tensord_value *value, tensord_queue **queue) {
    if (value->kind != TENSORD_QUEUE) return FAIL(TENSORD_E_TYPE, "this is not a queue");
    tensord_queue *made = malloc(sizeof *made);
    if (!made) return FAIL_NOMEM();
    *made = (tensord_queue){value_ref(value)};
    *queue = made;
    return TENSORD_OK;
}

void tensord_queue_close(tensord_queue *queue) {
    if (!queue) return;
    calls_drop_kept(queue->kept);
    hold_unref(queue->consumer.hold);
    tensord_free(queue->value);
    free(queue);
}

tensord_status tensord_queue_put(tensord_queue *queue, tensord_value *item) {
    tensord_store *store = queue->value->store;
    AUTO_MOMENT struct moment tree = {0};
    TRY(value_check_writable(queue->value));
    TRY(intake_value(store, INTAKE_PASS, item, &tree));
    TRY(check_branch(tree.node));
    TRY(blocks_publish(store, tree.node));
    AUTO_CALL struct call *call = NULL;
    TRY(service_call(queue->value, OP_PUSH, 1, &call));
    write_source(call, &tree);
    store->has_leases = true;
    return service_wait(&call, "room in the queue");
}

// An item that comes with an interrupt, or that cannot be mapped here for want of a descriptor or
// of its GPU, must not be lost.
static void give_back(tensord_store *store, uint64_t consumer, uint64_t item) {
    pthread_mutex_lock(&store->lock);
    notice_send(store, OP_UNPOP, 2, (uint64_t[]){consumer, item});
    pthread_mutex_unlock(&store->lock);
}

tensord_status tensord_queue_get(tensord_queue *queue, tensord_value **item) {
    uint64_t consumer = 0;
    TRY(lease_ensure(&queue->consumer, queue->value, OP_JOIN, &consumer));
    AUTO_CALL struct call *call = NULL;
    TRY(call_new(queue->value->store, OP_POP, 1, &call));
    write_uint(&call->writer, consumer);
    call_resume(&queue->kept, &call);
    tensord_status status = service_wait(&call, "an item");
    if (call && call->is_ahead) call_keep(&queue->kept, &call);
    struct reader fields = call ? call_reply_fields(call) : (struct reader){0};
    if (!fields.left) { // the reply is a failure, or says that the queue has ended
        if (!status) *item = NULL;
        return status;
    }
    bool is_broadcast = read_bool(&fields);
    struct reader hold = fields;
    if (!status) status = value_from_tree(call, &fields, NULL, item);
    if (status) give_back(call->store, consumer, read_uint(&hold));
    else (*item)->readonly = is_broadcast;
    return status;
}

tensord_status tensord_queue_finish(tensord_queue *queue) {
    AUTO_CALL struct call *call = NULL;
    TRY(value_check_writable(queue->value));
    TRY(service_call(queue->value, OP_FINISH, 0, &call));
    return call_run(&call);
}

tensord_status tensord_queue_length(tensord_queue *queue, int64_t *items) {
    AUTO_CALL struct call *call = NULL;
    TRY(service_call(queue->value, OP_QUEUED, 0, &call));
    TRY(call_run(&call));
    *items = read_int(&call->value);
    return TENSORD_OK;
}
