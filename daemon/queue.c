// Making, describing and saving a queue.
#include "daemon/queue.h"

#include <inttypes.h>

#include "daemon/names.h"
#include "daemon/snapshots.h"

void producer_free(struct producer *producer) {
    producer->queue->producing_count--;
    link_remove(&producer->link);
    link_remove(&producer->own);
    free(producer);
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

const struct service_kind queue_kind = {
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

tensord_status queue_add_item(struct queue *queue, struct node *tree) {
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
    for (int at = 0; at < image->trees.count; at++)
        TRY(queue_add_item(queue, image->trees.nodes[at]));
    return TENSORD_OK;
}

void queue_stir_after_item(struct queue *queue, bool ends_burst) {
    waitlist_stir_soon(queue->server, &queue->waiting);
    if (ends_burst) queue_stir(queue);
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

tensord_status serve_queued(struct request *request) {
    struct record *record = NULL;
    TRY(read_service(request, &queue_kind, &record));
    write_int(&request->writer, queue_of(record)->length);
    return arguments_end(request);
}
