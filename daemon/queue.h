// Bounded queues of TensorDicts. An item belongs to the queue from the moment that it is put.
#pragma once

#include "daemon/connection.h"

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

extern const struct service_kind queue_kind;

static inline struct queue *queue_of(const struct record *record) {
    return (struct queue *)record->service;
}

// NULL at the end of the list.
static inline struct item *queue_item_at(struct queue *queue, struct link *link) {
    return link == &queue->items ? NULL : CONTAINER_OF(link, struct item, link);
}

static inline bool queue_has_ended(const struct queue *queue) {
    return queue->finished >= queue->producers;
}

static inline void queue_stir(struct queue *queue) {
    waitlist_stir(queue->server, &queue->waiting);
}

// Within a burst of puts or gets, those who wait are woken only at its end.
void queue_stir_after_item(struct queue *queue, bool ends_burst);
tensord_status queue_add_item(struct queue *queue, struct node *tree);
void producer_free(struct producer *producer);

// Counts the connection as dead in each queue that it has put to and not finished.
void queues_forget(struct connection *connection);
