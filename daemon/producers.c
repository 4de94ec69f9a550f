// Putting to a queue, and how a producer ends: by finishing, or with its connection.
#include <inttypes.h>

#include "daemon/queue.h"
#include "daemon/request.h"

// It would be on both lists, so the search ends with the shorter.
static struct producer *producer_in(const struct connection *connection, struct queue *queue) {
    struct link *other = queue->producing.next;
    LIST_EACH(&connection->producing) {
        if (other == &queue->producing) break;
        struct producer *producer = CONTAINER_OF(link, struct producer, own);
        if (producer->queue == queue) return producer;
        producer = CONTAINER_OF(other, struct producer, link);
        if (producer->connection == connection) return producer;
        other = other->next;
    }
    return NULL;
}

static tensord_status start_producing(struct connection *connection, struct queue *queue) {
    if (producer_in(connection, queue)) return TENSORD_OK;
    struct producer *producer = malloc(sizeof *producer);
    if (!producer) return FAIL_NOMEM();
    producer->queue = queue;
    producer->connection = connection;
    link_append(&queue->producing, &producer->link);
    link_append(&connection->producing, &producer->own);
    // One more than was announced takes over from one that has died.
    if (++queue->producing_count + queue->finished + queue->dead > queue->producers && queue->dead)
        queue->dead--;
    return TENSORD_OK;
}

void queues_forget(struct connection *connection) {
    LIST_EACH(&connection->producing) {
        struct producer *producer = CONTAINER_OF(link, struct producer, own);
        producer->queue->dead++;
        producer->queue->deaths++;
        producer->queue->last_dead = connection->pid;
        queue_stir(producer->queue);
        producer_free(producer);
    }
}

struct push {
    struct waiter waiter;
    struct record *record;
    struct node *tree;
};

static tensord_status attempt_push(struct request *request, struct waiter *waiter) {
    struct push *push = (struct push *)waiter;
    struct queue *queue = queue_of(push->record);
    if (queue_has_ended(queue))
        return FAIL(TENSORD_E_FINISHED,
                    "the queue has ended: it was made with producers=%" PRId64
                    ", and that many have finished",
                    queue->producers);
    if (queue->subscribers && queue->dropped == queue->subscribers)
        return FAIL(TENSORD_E_DESERTED, "every subscriber of the queue has gone");
    TRY(start_producing(request->connection, queue));
    if (queue->length >= queue->maxsize) return STATUS_DEFER;
    TRY(queue_add_item(queue, push->tree));
    queue->added++;
    queue->server->meters.items_put++;
    queue_stir_after_item(queue, queue->length == queue->maxsize);
    write_nil(&request->writer);
    return TENSORD_OK;
}

static void release_push(struct waiter *waiter) {
    record_unref(((struct push *)waiter)->record);
    node_unref(((struct push *)waiter)->tree);
}

tensord_status serve_push(struct request *request) {
    static const struct waiter_kind kind = {sizeof(struct push), attempt_push, release_push,
                                            "room"};
    struct record *record = NULL;
    AUTO_NODE struct node *given = NULL;
    TRY(read_service(request, &queue_kind, &record));
    TRY(read_stored_source(request, &given));
    TRY(arguments_end(request));
    if (is_leaf(given)) return FAIL(TENSORD_E_TYPE, "an item is a TensorDict, not a leaf");
    struct push push = {{&kind}, record_ref(record), node_take(&given)};
    return waiter_serve(request, &queue_of(record)->waiting, &push.waiter);
}

tensord_status serve_finish(struct request *request) {
    struct record *record = NULL;
    TRY(read_service(request, &queue_kind, &record));
    TRY(arguments_end(request));
    struct queue *queue = queue_of(record);
    TRY(start_producing(request->connection, queue));
    producer_free(producer_in(request->connection, queue));
    queue->finished++;
    queue->changes++;
    queue_stir(queue);
    write_nil(&request->writer);
    return TENSORD_OK;
}
