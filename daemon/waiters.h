// Calls that wait for another client: for a name, an item, room or rows.
#pragma once

#include "daemon/list.h"
#include "daemon/meters.h"
#include "tensor/error.h"

struct connection;
struct request;
struct server;
struct waiter;

struct waiter_kind {
    size_t size; // of the record that starts with the waiter
    // Answers the call, or gives STATUS_DEFER having changed nothing.
    tensord_status (*attempt)(struct request *request, struct waiter *waiter);
    void (*release)(struct waiter *waiter); // may be NULL
    const char *reason;                     // what it waits for, as a word of docs/statistics.md
    // Gives that word where it varies, and may set the name that it is about. May be NULL.
    const char *(*explain)(const struct waiter *waiter, const char **name);
};

struct waiter {
    const struct waiter_kind *kind;
    struct link link, own; // in its waitlist, and in its connection's list
    struct connection *connection;
    uint64_t id;
    struct timing timing;
    const struct record *about; // or NULL
};

struct waitlist {
    struct link waiters; // in order of arrival
    struct link stirred;
    struct record *owner; // what the list is part of, or NULL
    int64_t due, latest;  // when its waiters are to try again, and how far that may be put off
    int64_t last_change;
};

static inline void waitlist_init(struct waitlist *list, struct record *owner) {
    *list = (struct waitlist){.owner = owner};
    link_init(&list->waiters);
    link_init(&list->stirred);
}

// Answers now, or else waits as a copy of `waiter`. Takes over what it refers to either way.
tensord_status waiter_serve(struct request *request, struct waitlist *list, struct waiter *waiter);
// Has its waiters try again, once the reply that is being written has ended.
void waitlist_stir(struct server *server, struct waitlist *list);
// Likewise, but while changes come in a burst, only at its end. Waking a process costs more than
// passing it a small item, so it should find several.
void waitlist_stir_soon(struct server *server, struct waitlist *list);
// It may leave some lists stirred, and then the loop must not sleep.
void waiters_wake(struct server *server);
// Ends a connection's waits: the call `id`, or with 0 all of them.
void waiters_cancel(struct connection *connection, uint64_t id);
