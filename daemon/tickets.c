#include "daemon/tickets.h"

#include <search.h>

#include "daemon/names.h"
#include "daemon/rehearsal.h"
#include "daemon/stats.h"

static int by_number(const void *a, const void *b) {
    uint64_t first = *(const uint64_t *)a;
    uint64_t second = *(const uint64_t *)b;
    return (first > second) - (first < second);
}

static void ticket_free(struct server *server, struct ticket *ticket) {
    tdelete(ticket, &server->tickets_by_number, by_number);
    link_remove(&ticket->link);
    if (!--server->ticket_count) uv_timer_stop(&server->ticket_expiry);
    node_drop(&ticket->tree);
    record_unref(ticket->record);
    free(ticket);
}

static uint64_t next_expiry(struct server *server) {
    return uv_now(&server->loop) + UINT64_C(1000) * (uint64_t)server->options.ticket_seconds;
}

// A ticket that keeps nothing alive by itself is renewed: a pool's task may queue for hours.
static void expire(uv_timer_t *timer) {
    struct server *server = timer->loop->data;
    uint64_t now = uv_now(timer->loop);
    uint64_t held = 0;
    while (server->ticket_count) {
        struct ticket *ticket = CONTAINER_OF(server->tickets.next, struct ticket, link);
        if (ticket->expiry > now) {
            uv_timer_start(timer, expire, ticket->expiry - now, 0);
            return;
        }
        if (!held) held = stats_mark_held(server);
        if (!server->connection_count || !stats_all_marked(ticket, held)) {
            ticket_free(server, ticket);
            continue;
        }
        ticket->expiry = next_expiry(server);
        link_remove(&ticket->link);
        link_append(&server->tickets, &ticket->link);
    }
}

tensord_status serve_ticket(struct request *request) {
    struct server *server = request->server;
    AUTO_NODE struct node *tree = NULL;
    void *record = NULL;
    bool attached = read_bool(&request->arguments);
    TRY(attached ? read_held(request, HOLD_RECORD, &record) : read_stored_source(request, &tree));
    TRY(arguments_end(request));
    struct ticket *ticket = malloc(sizeof *ticket);
    if (!ticket) return FAIL_NOMEM();
    // Counted from the instance, so that another daemon's ticket matches none of this one's.
    *ticket =
        (struct ticket){server->instance + ++server->last_mark, .expiry = next_expiry(server)};
    if (!tsearch(ticket, &server->tickets_by_number, by_number)) {
        free(ticket);
        return FAIL_NOMEM();
    }
    ticket->tree = node_take(&tree);
    ticket->record = record ? record_ref(record) : NULL;
    link_append(&server->tickets, &ticket->link);
    if (!server->ticket_count++) expire(&server->ticket_expiry);
    write_uint(&request->writer, ticket->number);
    return TENSORD_OK;
}

static tensord_status read_ticket(struct request *request, struct ticket **ticket) {
    uint64_t number = read_uint(&request->arguments);
    TRY(read_check(&request->arguments, "ticket"));
    struct ticket **found = tfind(&number, &request->server->tickets_by_number, by_number);
    if (!found)
        return FAIL(TENSORD_E_KEY,
                    "this handle was received once already, or sent more than %d seconds ago, or "
                    "its daemon has been replaced",
                    request->server->options.ticket_seconds);
    *ticket = *found;
    return TENSORD_OK;
}

tensord_status serve_redeem(struct request *request) {
    struct ticket *ticket = NULL;
    TRY(read_ticket(request, &ticket));
    bool readonly = read_bool(&request->arguments);
    bool stays = request->arguments.left && read_bool(&request->arguments);
    TRY(arguments_end(request));
    if (ticket->record) {
        TRY(reply_record(request, ticket->record, readonly));
    } else {
        write_list(&request->writer, 2);
        reply_tree(request, ticket->tree);
    }
    if (!stays && reply_is_sure(request)) ticket_free(request->server, ticket);
    return TENSORD_OK;
}

tensord_status serve_spend(struct request *request) {
    struct ticket *ticket = NULL;
    TRY(read_ticket(request, &ticket));
    TRY(arguments_end(request));
    ticket_free(request->server, ticket);
    write_nil(&request->writer);
    return TENSORD_OK;
}

void tickets_free(struct server *server) {
    LIST_EACH(&server->tickets) ticket_free(server, CONTAINER_OF(link, struct ticket, link));
}
