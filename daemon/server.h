// The daemon's state. All of it belongs to the loop thread, except the pools and the crews.
#pragma once

#include <uv.h>

#include "daemon/access.h"
#include "daemon/catalog.h"
#include "daemon/census.h"
#include "daemon/crew.h"
#include "daemon/heap.h"
#include "daemon/listener.h"
#include "daemon/log.h"
#include "daemon/meters.h"
#include "daemon/notify.h"
#include "daemon/shelves.h"
#include "daemon/state.h"
#include "daemon/stop.h"
#include "daemon/waiters.h"
#include "proto/wire.h"
#include "shm/pool.h"

struct server_options {
    const char *socket;
    int passed_socket; // listens there already and belongs to a service manager, or -1
    gid_t group;       // whose members get in too, or NO_GROUP
    int64_t memory;
    int64_t gpu_memory; // for each; 0 means half of it
    int threads;
    int ticket_seconds;
    const char *state_dir; // or NULL
    int save_seconds;
    enum {
        RUN_UNTIL_STOPPED,
        RUN_WHILE_USED,       // the user's own daemon
        RUN_WHILE_OWNER_LIVES // a private one, whose owner is `first_client`
    } lifetime;
    int first_client; // a connected socket from whoever started the daemon, or -1
};

struct server {
    struct server_options options;
    uint64_t instance; // random, to tell one daemon from its successor
    uv_loop_t loop;
    uv_prepare_t upkeep;
    uv_idle_t polling;
    // An eventfd. libuv's async handle, up to 1.44, spins for a worker that its own wake-up has
    // just preempted.
    int chore_finished;
    uv_poll_t collecting;
    uv_timer_t trimming, lingering, ticket_expiry;
    uv_signal_t signals[3];
    struct listener listener;
    struct notifier notifier;
    _Atomic(struct pool *) pools[TENSORD_MAX_DEVICES]; // by device; a GPU's from its first use
    struct crew crew, file_crew;
    struct state state;
    struct catalog catalog;
    struct heap heap;
    struct meters meters;
    struct shelves shelves;
    struct stop stop;
    msgpack_zone zone; // for the request being served
    uint64_t last_mark;

    struct link connections;
    struct link active; // those that are polled, or have work left
    int connection_count;
    struct census census;
    struct link tasks; // unfinished, in order of arrival
    int64_t
        written_this_turn; // the cost of the loop thread's writes since it looked at its sockets
    struct waitlist name_waiters;
    struct link stirred; // waitlists
    struct link ghosts;
    struct link tickets; // oldest first
    void *tickets_by_number;
    int64_t ticket_count;
};

// Returns when the daemon has stopped, or could not start.
tensord_status server_run(const struct server_options *options);

// From any thread: has the loop thread look at what the workers have for it.
void server_wake(struct server *server);

// Starts it at its first use. Gives the other crew if that fails.
struct crew *server_file_crew(struct server *server);

// Refuses a peer that is neither the daemon's user nor in its group.
tensord_status server_admits(const struct server *server, int socket, pid_t *pid);
