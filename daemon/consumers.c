// Getting from a queue: each item by one consumer, or by every subscriber.
#include <inttypes.h>

#include "daemon/queue.h"
#include "daemon/rehearsal.h"
#include "daemon/tasks.h"

// One taker has had the item, or never will. Returns the item after it.
static struct item *pass_item(struct queue *queue, struct item *item) {
    struct item *next = queue_item_at(queue, item->link.next);
    if (--item->takers) return next;
    link_remove(&item->link);
    node_unref(item->tree);
    free(item);
    queue->length--;
    queue->changes++;
    return next;
}

static void consumer_end(struct lease *lease) {
    struct consumer *consumer = (struct consumer *)lease;
    struct queue *queue = queue_of(consumer->record);
    if (!link_is_alone(&consumer->link)) {
        while (consumer->next) consumer->next = pass_item(queue, consumer->next);
        link_remove(&consumer->link);
        queue->dropped++;
        queue_stir(queue);
    }
    record_unref(consumer->record);
    free(consumer);
}

tensord_status serve_join(struct request *request) {
    struct record *record = NULL;
    TRY(read_service(request, &queue_kind, &record));
    TRY(arguments_end(request));
    struct queue *queue = queue_of(record);
    if (queue->subscribers && queue->joined == queue->subscribers)
        return FAIL(TENSORD_E_LIMIT,
                    "the queue was made with subscribers=%" PRId64
                    ", and that many handles have got from it; each subscriber must keep its own",
                    queue->subscribers);
    struct consumer *consumer = malloc(sizeof *consumer);
    if (!consumer) return FAIL_NOMEM();
    *consumer = (struct consumer){{1, consumer_end}, .record = record_ref(record)};
    link_init(&consumer->link);
    // Items stay for those who are yet to join, so these are all.
    if (reply_hold(request, HOLD_LEASE, consumer) && queue->subscribers) {
        consumer->next = queue_item_at(queue, queue->items.next);
        link_append(&queue->subscribed, &consumer->link);
        queue->joined++;
    }
    lease_unref(&consumer->lease);
    return TENSORD_OK;
}

// Each consumer hears of a death once while others may still put, and always once none can.
static tensord_status answer_when_drained(struct request *request, struct consumer *consumer) {
    struct queue *queue = queue_of(consumer->record);
    if (queue_has_ended(queue)) {
        write_nil(&request->writer);
        return TENSORD_OK;
    }
    bool is_hopeless = !queue->producing_count && queue->finished + queue->dead >= queue->producers;
    if (!queue->dead || (consumer->deaths_told == queue->deaths && !is_hopeless))
        return STATUS_DEFER;
    consumer->deaths_told = queue->deaths;
    return FAIL(TENSORD_E_DESERTED,
                "the queue is drained, and its producer with pid %d has gone without finishing",
                queue->last_dead);
}

struct pop {
    struct waiter waiter;
    struct consumer *consumer;
};

static tensord_status attempt_pop(struct request *request, struct waiter *waiter) {
    struct consumer *consumer = ((struct pop *)waiter)->consumer;
    struct queue *queue = queue_of(consumer->record);
    struct item *item =
        queue->subscribers ? consumer->next : queue_item_at(queue, queue->items.next);
    if (!item) return answer_when_drained(request, consumer);
    AUTO_NODE struct node *tree = node_ref(item->tree);
    // A consumer may write to its item, which a save under way must not see.
    if (queue->saves && !queue->subscribers && !on_gpu(tree) && task_clone(request->server, &tree))
        return STATUS_DEFER;
    write_list(&request->writer, 3);
    write_bool(&request->writer, queue->subscribers);
    reply_tree(request, tree);
    if (!reply_is_sure(request)) return TENSORD_OK; // the reply fails, and the item stays
    consumer->next = pass_item(queue, item);
    queue->taken++;
    queue->server->meters.items_taken++;
    queue_stir_after_item(queue, !consumer->next);
    return TENSORD_OK;
}

static void release_pop(struct waiter *waiter) {
    lease_unref(&((struct pop *)waiter)->consumer->lease);
}

tensord_status serve_pop(struct request *request) {
    static const struct waiter_kind kind = {sizeof(struct pop), attempt_pop, release_pop, "item"};
    struct lease *lease = NULL;
    TRY(read_lease(request, consumer_end, &lease));
    TRY(arguments_end(request));
    struct pop pop = {{&kind}, (struct consumer *)lease_ref(lease)};
    return waiter_serve(request, &queue_of(pop.consumer->record)->waiting, &pop.waiter);
}

// Items go from the front, so one that other subscribers await still lies just before the next.
tensord_status serve_unpop(struct request *request) {
    struct lease *lease = NULL;
    void *tree = NULL;
    if (read_lease(request, consumer_end, &lease)) return TENSORD_OK; // its store has been closed
    TRY(read_held(request, HOLD_TREE, &tree));
    TRY(arguments_end(request));
    struct consumer *consumer = (struct consumer *)lease;
    struct queue *queue = queue_of(consumer->record);
    struct link *next = consumer->next ? &consumer->next->link : &queue->items;
    struct item *item = queue->subscribers ? queue_item_at(queue, next->prev) : NULL;
    if (is_leaf(tree) || (item && item->tree != tree)) return TENSORD_OK;
    if (!item) {
        if (!(item = malloc(sizeof *item))) return FAIL_NOMEM();
        *item = (struct item){.tree = node_ref(tree)};
        link_append(queue->items.next, &item->link);
        queue->length++;
        queue->changes++;
    }
    item->takers++;
    consumer->next = item;
    queue->taken--;
    queue_stir(queue);
    return TENSORD_OK;
}
