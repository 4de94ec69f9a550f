#include "daemon/queue.h"

#include <inttypes.h>

#include "daemon/names.h"
#include "daemon/rehearsal.h"
#include "daemon/snapshots.h"

struct item {
    struct link link;
    struct node *tree;
    int64_t takers; // that have yet to get it
};

struct queue {
    struct service service;
    struct server *server;
    struct waitlist waiting;
    int64_t maxsize, producers, subscribers;
    struct link items; // oldest first
    int64_t length;

    struct link producing;
    int64_t producing_count, finished;
    int64_t dead;    // producers that nobody has taken over from
    uint64_t deaths; // ever
    pid_t last_dead;

    struct link subscribed;
    int64_t joined, dropped;

    int64_t added, taken;
    uint64_t changes;
    int saves; // under way
};

// A connection that has put since it last finished.
struct producer {
    struct link link, own; // in the queue's list, and in the connection's
    struct queue *queue;
    const struct connection *connection;
};

struct consumer {
    struct lease lease;
    struct link link; // alone unless it is a subscriber
    struct record *record;
    struct item *next; // a subscriber's; NULL if it has had them all
    uint64_t deaths_told;
};

static void producer_free(struct producer *producer) {
    producer->queue->producing_count--;
    link_remove(&producer->link);
    link_remove(&producer->own);
    free(producer);
}

static struct item *item_at(struct queue *queue, struct link *link) {
    return link == &queue->items ? NULL : CONTAINER_OF(link, struct item, link);
}

// One taker has had the item, or never will. Returns the item after it.
static struct item *pass_item(struct queue *queue, struct item *item) {
    struct item *next = item_at(queue, item->link.next);
    if (--item->takers) return next;
    link_remove(&item->link);
    node_unref(item->tree);
    free(item);
    queue->length--;
    queue->changes++;
    return next;
}

static void queue_visit(struct service *service, leaf_visitor *visit, void *context) {
    LIST_EACH(&((struct queue *)service)->items)
        tree_visit(CONTAINER_OF(link, struct item, link)->tree, visit, context);
}

static void queue_destroy(struct service *service) {
    struct queue *queue = (struct queue *)service;
    LIST_EACH(&queue->producing) producer_free(CONTAINER_OF(link, struct producer, link));
    LIST_EACH(&queue->items) {
        struct item *item = CONTAINER_OF(link, struct item, link);
        node_unref(item->tree);
        free(item);
    }
    free(queue);
}

static uint64_t queue_count_changes(struct service *service) {
    return ((struct queue *)service)->changes;
}

// Who is connected is not saved, so every subscriber may join anew.
static tensord_status queue_freeze(struct service *service, struct image *image, void **held) {
    struct queue *queue = (struct queue *)service;
    struct writer writer;
    frame_begin(&writer, &image->state);
    write_ints(&writer, 4,
               (int64_t[]){queue->maxsize, queue->producers, queue->subscribers, queue->finished});
    TRY(frame_end(&writer));
    LIST_EACH(&queue->items)
        TRY(node_list_add(&image->trees, node_ref(CONTAINER_OF(link, struct item, link)->tree)));
    queue->saves++;
    *held = queue;
    return TENSORD_OK;
}

static void queue_unfreeze(struct service *service, void *held, struct storage *token) {
    (void)held, (void)token;
    struct queue *queue = (struct queue *)service;
    queue->saves--;
    waitlist_stir(queue->server, &queue->waiting);
}

static void queue_describe(const struct service *service, tensord_name_stats *stats) {
    const struct queue *queue = (const struct queue *)service;
    stats->length = queue->length;
    stats->capacity = queue->maxsize;
    stats->added = queue->added;
    stats->taken = queue->taken;
    stats->producers = queue->producers;
    stats->finished = queue->finished;
    stats->subscribers = queue->subscribers;
}

static const struct service_kind queue_kind = {
    TENSORD_QUEUE,       "queue",      queue_visit,    queue_destroy,
    queue_count_changes, queue_freeze, queue_unfreeze, queue_describe};

static struct queue *queue_new(struct server *server, int64_t maxsize, int64_t producers,
                               int64_t subscribers) {
    struct queue *queue = malloc(sizeof *queue);
    if (!queue) return NULL;
    *queue = (struct queue){{&queue_kind, &queue->waiting},
                            server,
                            .maxsize = maxsize,
                            .producers = producers,
                            .subscribers = subscribers};
    link_init(&queue->items);
    link_init(&queue->producing);
    link_init(&queue->subscribed);
    return queue;
}

static tensord_status add_item(struct queue *queue, struct node *tree) {
    AUTO_NODE struct node *own = queue->subscribers ? NULL : node_ref(tree);
    if (!own) TRY(tree_flagged(tree, TENSORD_READONLY, &own));
    struct item *item = malloc(sizeof *item);
    if (!item) return FAIL_NOMEM();
    item->tree = node_take(&own);
    item->takers = queue->subscribers ? queue->subscribers - queue->dropped : 1;
    link_append(&queue->items, &item->link);
    queue->length++;
    queue->changes++;
    LIST_EACH(&queue->subscribed) {
        struct consumer *subscriber = CONTAINER_OF(link, struct consumer, link);
        if (!subscriber->next) subscriber->next = item;
    }
    return TENSORD_OK;
}

tensord_status queue_thaw(struct server *server, const struct image *image, struct reader state,
                          struct service **service) {
    int64_t numbers[4];
    for (int at = 0; at < 4; at++) state.failed |= (numbers[at] = read_int(&state)) < (at < 2);
    state.failed |= numbers[3] > MAX_ELEMENTS;
    TRY(read_end(&state, "queue"));
    struct queue *queue = queue_new(server, numbers[0], numbers[1], numbers[2]);
    if (!queue) return FAIL_NOMEM();
    *service = &queue->service;
    queue->finished = numbers[3];
    for (int at = 0; at < image->trees.count; at++) TRY(add_item(queue, image->trees.nodes[at]));
    return TENSORD_OK;
}

static struct queue *queue_of(const struct record *record) {
    return (struct queue *)record->service;
}

static void stir(struct queue *queue) { waitlist_stir(queue->server, &queue->waiting); }

static void stir_after_item(struct queue *queue, bool ends_burst) {
    waitlist_stir_soon(queue->server, &queue->waiting);
    if (ends_burst) stir(queue);
}

static tensord_status check_option(const char *name, const char *option, int64_t given,
                                   int64_t actual) {
    if (!given || given == actual) return TENSORD_OK;
    return FAIL(TENSORD_E_MISMATCH, "queue %s exists with %s=%" PRId64 ", not %" PRId64,
                QUOTED(name), option, actual, given);
}

tensord_status serve_queue(struct request *request) {
    struct name name;
    struct record *record = NULL;
    TRY(read_new_name(request, &queue_kind, &name, &record));
    int64_t maxsize = read_int(&request->arguments);
    int64_t producers = read_int(&request->arguments);
    int64_t subscribers = read_int(&request->arguments);
    TRY(arguments_end(request));
    if (maxsize < 0 || producers < 0 || subscribers < 0)
        return FAIL(TENSORD_E_VALUE, "maxsize, producers and subscribers cannot be negative");
    if (record) {
        TRY(check_option(name.chars, "maxsize", maxsize, queue_of(record)->maxsize));
        TRY(check_option(name.chars, "producers", producers, queue_of(record)->producers));
        TRY(check_option(name.chars, "subscribers", subscribers, queue_of(record)->subscribers));
        return reply_record(request, record, false);
    }
    struct queue *queue = queue_new(request->server, maxsize ? maxsize : TENSORD_QUEUE_SIZE,
                                    producers ? producers : 1, subscribers);
    return queue ? reply_new_service(request, &name, &queue->service) : FAIL_NOMEM();
}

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
        stir(producer->queue);
        producer_free(producer);
    }
}

static bool has_ended(const struct queue *queue) { return queue->finished >= queue->producers; }

struct push {
    struct waiter waiter;
    struct record *record;
    struct node *tree;
};

static tensord_status attempt_push(struct request *request, struct waiter *waiter) {
    struct push *push = (struct push *)waiter;
    struct queue *queue = queue_of(push->record);
    if (has_ended(queue))
        return FAIL(TENSORD_E_FINISHED,
                    "the queue has ended: it was made with producers=%" PRId64
                    ", and that many have finished",
                    queue->producers);
    if (queue->subscribers && queue->dropped == queue->subscribers)
        return FAIL(TENSORD_E_DESERTED, "every subscriber of the queue has gone");
    TRY(start_producing(request->connection, queue));
    if (queue->length >= queue->maxsize) return STATUS_DEFER;
    TRY(add_item(queue, push->tree));
    queue->added++;
    queue->server->meters.items_put++;
    stir_after_item(queue, queue->length == queue->maxsize);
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
    stir(queue);
    write_nil(&request->writer);
    return TENSORD_OK;
}

static void consumer_end(struct lease *lease) {
    struct consumer *consumer = (struct consumer *)lease;
    struct queue *queue = queue_of(consumer->record);
    if (!link_is_alone(&consumer->link)) {
        while (consumer->next) consumer->next = pass_item(queue, consumer->next);
        link_remove(&consumer->link);
        queue->dropped++;
        stir(queue);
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
        consumer->next = item_at(queue, queue->items.next);
        link_append(&queue->subscribed, &consumer->link);
        queue->joined++;
    }
    lease_unref(&consumer->lease);
    return TENSORD_OK;
}

// Each consumer hears of a death once while others may still put, and always once none can.
static tensord_status answer_when_drained(struct request *request, struct consumer *consumer) {
    struct queue *queue = queue_of(consumer->record);
    if (has_ended(queue)) {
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
    struct item *item = queue->subscribers ? consumer->next : item_at(queue, queue->items.next);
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
    stir_after_item(queue, !consumer->next);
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
    struct item *item = queue->subscribers ? item_at(queue, next->prev) : NULL;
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
    stir(queue);
    return TENSORD_OK;
}

tensord_status serve_queued(struct request *request) {
    struct record *record = NULL;
    TRY(read_service(request, &queue_kind, &record));
    write_int(&request->writer, queue_of(record)->length);
    return arguments_end(request);
}
