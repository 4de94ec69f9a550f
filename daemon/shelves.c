#include "daemon/shelves.h"

#include <unistd.h>

#include "daemon/request.h"

enum { CLEAR_AFTER_MS = 500, NAP_MICROSECONDS = 50 };

static void clear_shelf(struct connection *connection) {
    struct shelf *shelf = connection->channel.shelf;
    link_remove(&connection->watched);
    shelf->is_watched = false;
    for (int slot = 0; slot < SHELF_SLOTS; slot++) {
        uint64_t id = shelf->holds[slot] ? atomic_exchange(&shelf->holds[slot], 0) : 0;
        if (holds_find(&connection->holds, id, HOLD_BLOCK)) holds_release(&connection->holds, id);
    }
}

void shelves_clear(struct server *server) {
    LIST_EACH(&server->shelves.watched) clear_shelf(CONTAINER_OF(link, struct connection, watched));
}

// A client may have told another that it has dropped something, before the daemon has read that.
static void clear_all_that_was_dropped(struct server *server) {
    shelves_clear(server);
    LIST_EACH(&server->connections)
        connection_serve_releases(CONTAINER_OF(link, struct connection, link));
}

void shelves_reclaim(void *context) {
    struct server *server = context;
    struct shelves *shelves = &server->shelves;
    if (pthread_equal(shelves->loop_thread, pthread_self())) {
        clear_all_that_was_dropped(server);
        return;
    }
    uint64_t turn = ++shelves->asked;
    server_wake(server);
    while (shelves->answered < turn) usleep(NAP_MICROSECONDS);
}

void shelves_answer(struct server *server) {
    uint64_t asked = server->shelves.asked;
    if (asked <= server->shelves.answered) return;
    clear_all_that_was_dropped(server);
    server->shelves.answered = asked;
}

void shelves_stop(struct server *server) {
    shelves_clear(server);
    server->shelves.answered = UINT64_MAX;
}

void shelf_count_rows(struct connection *connection) {
    struct shelf *shelf = connection->channel.shelf;
    if (shelf) connection->server->meters.rows_gathered += atomic_exchange(&shelf->rows, 0);
}

static void clear_on_timer(uv_timer_t *timer) { shelves_clear(timer->loop->data); }

tensord_status serve_shelved(struct request *request) {
    struct connection *connection = request->connection;
    struct shelves *shelves = &request->server->shelves;
    TRY(arguments_end(request));
    if (!connection->channel.shelf) return FAIL(TENSORD_E_PROTOCOL, "only a lane has a shelf");
    // Or they could fill up again before the thread that is short has tried once more.
    if (pool_is_short(request->server->pools[TENSORD_CPU])) {
        clear_shelf(connection);
        return TENSORD_OK;
    }
    if (link_is_alone(&connection->watched)) link_append(&shelves->watched, &connection->watched);
    if (!uv_is_active((uv_handle_t *)&shelves->clearing))
        uv_timer_start(&shelves->clearing, clear_on_timer, CLEAR_AFTER_MS, 0);
    return TENSORD_OK;
}
