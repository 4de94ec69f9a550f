#include "daemon/server.h"

#include <signal.h>
#include <sys/eventfd.h>
#include <sys/random.h>
#include <unistd.h>

#include "daemon/gpus.h"
#include "daemon/tasks.h"
#include "daemon/tickets.h"
#include "shm/host.h"

// Idle memory goes back to the system after one to two of these.
enum { TRIM_PERIOD_MS = 1500 };
// How long the user's own daemon outlasts its last use, so that a rerun finds it.
enum { LINGER_MS = 1000 };
// One hashes while another writes, and that is about as fast as a file takes bytes.
enum { FILE_THREADS = 3 };

tensord_status server_admits(const struct server *server, int socket, pid_t *pid) {
    return access_check(socket, server->options.socket, server->options.group, pid);
}

// Whether `ask` says yes for any pool, having asked each.
static bool any_pool(struct server *server, bool (*ask)(struct pool *pool)) {
    bool answer = false;
    for (int device = 0; device < (gpu_is_usable() ? TENSORD_MAX_DEVICES : 1); device++)
        if (server->pools[device]) answer |= ask(server->pools[device]);
    return answer;
}

// A little at a time, so that requests are served in between.
static void trim_some(uv_timer_t *timer) {
    struct server *server = timer->loop->data;
    if (any_pool(server, pool_trim)) uv_timer_start(timer, trim_some, 1, 0);
}

static void end_period(uv_timer_t *timer) {
    struct server *server = timer->loop->data;
    for (int device = 0; device < TENSORD_MAX_DEVICES; device++)
        if (server->pools[device]) pool_age(server->pools[device]);
    trim_some(timer);
}

static void stop_on_timer(uv_timer_t *timer) { uv_stop(timer->loop); }

static void stop_on_signal(uv_signal_t *signal, int number) {
    (void)number;
    uv_stop(signal->loop);
}

// Runs before the loop sleeps. No timer runs unless there is something for it to do.
static void keep_up(uv_prepare_t *upkeep) {
    struct server *server = upkeep->loop->data;
    server->written_this_turn = 0;
    waiters_wake(server);
    if (!link_is_alone(&server->stirred)) connections_poll(server);
    if (!uv_is_active((uv_handle_t *)&server->trimming) && any_pool(server, pool_has_idle_memory))
        uv_timer_start(&server->trimming, end_period, TRIM_PERIOD_MS, 0);
    notify_keep_up(server);
    if (server->options.lifetime != RUN_WHILE_USED) return;
    if (server->connection_count || server->catalog.count || server->ticket_count)
        uv_timer_stop(&server->lingering);
    else if (!uv_is_active((uv_handle_t *)&server->lingering))
        uv_timer_start(&server->lingering, stop_on_timer, LINGER_MS, 0);
}

static void collect_chores(uv_poll_t *collecting, int status, int events) {
    (void)status, (void)events;
    struct server *server = collecting->loop->data;
    eventfd_read(server->chore_finished, &(eventfd_t){0});
    shelves_answer(server);
    tasks_collect(server);
}

void server_wake(struct server *server) { eventfd_write(server->chore_finished, 1); }

static void announce_chore(struct crew *crew) {
    server_wake(CONTAINER_OF(crew, struct server, crew));
}

static void announce_file_chore(struct crew *crew) {
    server_wake(CONTAINER_OF(crew, struct server, file_crew));
}

struct crew *server_file_crew(struct server *server) {
    if (!server->file_crew.threads)
        crew_start(&server->file_crew, FILE_THREADS, announce_file_chore);
    return server->file_crew.size ? &server->file_crew : &server->crew;
}

static tensord_status start_handles(struct server *server) {
    uv_loop_t *loop = &server->loop;
    uv_prepare_init(loop, &server->upkeep);
    uv_prepare_start(&server->upkeep, keep_up);
    heap_watch(server);
    uv_idle_init(loop, &server->polling);
    server->census.cpus = host_cpus("");
    uv_timer_init(loop, &server->trimming);
    uv_timer_init(loop, &server->lingering);
    uv_timer_init(loop, &server->shelves.clearing);
    uv_timer_init(loop, &server->ticket_expiry);
    server->chore_finished = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (server->chore_finished < 0) return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot start");
    int failure = uv_poll_init(loop, &server->collecting, server->chore_finished);
    if (!failure) uv_poll_start(&server->collecting, UV_READABLE, collect_chores);
    static const int numbers[] = {SIGTERM, SIGINT, SIGHUP};
    int count = signal(SIGHUP, SIG_IGN) == SIG_IGN ? 2 : 3; // under nohup it stays ignored
    for (int at = 0; at < count && !failure; at++) {
        failure = uv_signal_init(loop, &server->signals[at]);
        if (!failure) failure = uv_signal_start(&server->signals[at], stop_on_signal, numbers[at]);
    }
    return failure ? FAIL(TENSORD_E_SYSTEM, "cannot start: %s", uv_strerror(failure)) : TENSORD_OK;
}

static tensord_status start(struct server *server) {
    const struct server_options *options = &server->options;
    TRY(catalog_open(&server->catalog));
    if (getentropy(&server->instance, sizeof server->instance))
        return FAIL_ERRNO(TENSORD_E_SYSTEM, "cannot get random bytes");
    node_seed_identities(server->instance);
    if (!msgpack_zone_init(&server->zone, MSGPACK_ZONE_CHUNK_SIZE)) return FAIL_NOMEM();
    struct pool *pool = NULL;
    TRY(pool_new(options->memory, &pool));
    server->pools[TENSORD_CPU] = pool;
    server->shelves.loop_thread = pthread_self();
    pool_set_reclaimer(pool, shelves_reclaim, server);
    TRY(start_handles(server));
    TRY(crew_start(&server->crew, options->threads, announce_chore));
    struct listener *listener = &server->listener;
    if (options->passed_socket >= 0)
        TRY(listener_adopt(listener, &server->loop, options->socket, options->passed_socket));
    else TRY(listener_open(listener, &server->loop, options->socket, options->group));
    TRY(notify_starting(server));
    TRY(state_open(server));
    if (options->first_client < 0) {
        log_line("listening on %s with a budget of %s", QUOTED(options->socket),
                 BYTES(options->memory));
        notify_ready(server);
        return TENSORD_OK;
    }
    struct connection *first = NULL;
    TRY(connection_new(server, options->first_client, &first));
    first->is_owner = options->lifetime == RUN_WHILE_OWNER_LIVES;
    return TENSORD_OK;
}

static void close_handle(uv_handle_t *handle, void *context) {
    (void)context;
    if (!uv_is_closing(handle)) uv_close(handle, NULL);
}

// Nothing is trimmed from here on: clients may go on reading what they hold.
static tensord_status finish(struct server *server) {
    notify_stopping(server);
    if (!server->state.path) listener_close(&server->listener);
    shelves_stop(server);
    if (server->crew.threads) crew_stop(&server->crew);
    if (server->file_crew.threads) crew_stop(&server->file_crew);
    tasks_abandon(server);
    // A buffer may still grow to take its last rows, and must not be given what a client holds.
    LIST_EACH(&server->connections)
        holds_freeze(&CONTAINER_OF(link, struct connection, link)->holds);
    LIST_EACH(&server->connections) connection_close(CONTAINER_OF(link, struct connection, link));
    gpus_close(server);
    waiters_wake(server); // there are none left, but a stirred list holds its record
    tickets_free(server);
    tensord_status status = state_close(server);
    if (server->state.path) listener_close(&server->listener); // so that no successor starts early
    uv_walk(&server->loop, close_handle, NULL);
    uv_run(&server->loop, UV_RUN_DEFAULT);
    uv_loop_close(&server->loop);
    if (server->chore_finished >= 0) close(server->chore_finished);
    catalog_close(&server->catalog);
    for (int device = 0; device < TENSORD_MAX_DEVICES; device++)
        if (server->pools[device]) pool_free(server->pools[device]);
    if (server->zone.chunk_list.head) msgpack_zone_destroy(&server->zone);
    if (server->options.lifetime == RUN_WHILE_OWNER_LIVES)
        endpoint_remove_private(server->options.socket);
    notify_close(server);
    return status;
}

tensord_status server_run(const struct server_options *options) {
    struct server server = {.options = *options, .chore_finished = -1, .state = {.folder = -1}};
    struct link *lists[] = {&server.connections,    &server.active,  &server.tasks,
                            &server.stirred,        &server.tickets, &server.ghosts,
                            &server.shelves.watched};
    for (size_t at = 0; at < sizeof lists / sizeof(struct link *); at++) link_init(lists[at]);
    waitlist_init(&server.name_waiters, NULL);
    waitlist_init(&server.state.waiting, NULL);
    int failure = uv_loop_init(&server.loop);
    if (failure) return FAIL(TENSORD_E_SYSTEM, "cannot start: %s", uv_strerror(failure));
    server.loop.data = &server;
    server.meters.started = host_now();
    tensord_status status = start(&server);
    if (!status) uv_run(&server.loop, UV_RUN_DEFAULT);
    tensord_status ending = finish(&server);
    stop_answer(&server.stop, ending);
    return status ? status : ending;
}
