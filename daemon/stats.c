#include "daemon/stats.h"

#include <unistd.h>

#include "daemon/request.h"

enum { HOLDERS_NAMED = 4 };

// Adds up blocks, each once.
struct tally {
    uint64_t mark;
    int64_t bytes;
};

static struct tally tally_new(struct server *server) {
    return (struct tally){++server->last_mark, 0};
}

static void tally_block(struct tally *tally, struct storage *storage) {
    struct block *block = block_of(storage);
    if (!block || block->mark == tally->mark) return;
    block->mark = tally->mark;
    tally->bytes += storage->size;
}

static tensord_status tally_leaf(struct node *leaf, void *tally) {
    tally_block(tally, leaf->storage);
    return TENSORD_OK;
}

static void tally_record(struct record *record, void *tally) {
    record_visit(record, tally_leaf, tally);
}

static void tally_holds(struct tally *tally, const struct connection *connection) {
    for (uint32_t at = 0; at < connection->holds.length; at++) {
        const struct hold *hold = &connection->holds.table[at];
        if (hold->kind == HOLD_BLOCK) tally_block(tally, hold->object);
        if (hold->kind == HOLD_TREE) tree_visit(hold->object, tally_leaf, tally);
        if (hold->kind == HOLD_RECORD) tally_record(hold->object, tally);
    }
}

static int64_t held_bytes(const struct connection *connection) {
    struct tally tally = tally_new(connection->server);
    tally_holds(&tally, connection);
    return tally.bytes;
}

uint64_t stats_mark_held(struct server *server) {
    struct tally tally = tally_new(server);
    catalog_each(&server->catalog, tally_record, &tally);
    LIST_EACH(&server->connections)
        tally_holds(&tally, CONTAINER_OF(link, struct connection, link));
    return tally.mark;
}

// Clears the mark at the first block that lacks it.
static tensord_status check_marked(struct node *leaf, void *mark) {
    const struct block *block = block_of(leaf->storage);
    if (block && block->mark != *(uint64_t *)mark) *(uint64_t *)mark = 0;
    return TENSORD_OK;
}

bool stats_all_marked(const struct ticket *ticket, uint64_t mark) {
    if (ticket->record) record_visit(ticket->record, check_marked, &mark);
    else tree_visit(ticket->tree, check_marked, &mark);
    return mark;
}

static int64_t named_bytes(struct server *server) {
    struct tally tally = tally_new(server);
    catalog_each(&server->catalog, tally_record, &tally);
    return tally.bytes;
}

static int64_t ticket_bytes(struct server *server) {
    struct tally tally = tally_new(server);
    LIST_EACH(&server->tickets) {
        struct ticket *ticket = CONTAINER_OF(link, struct ticket, link);
        if (ticket->record) tally_record(ticket->record, &tally);
        else tree_visit(ticket->tree, tally_leaf, &tally);
    }
    return tally.bytes;
}

static void write_field(struct writer *writer, const char *name, int64_t value) {
    write_string(writer, name);
    write_int(writer, value);
}

static void write_gpus(struct writer *writer, struct server *server) {
    int devices[TENSORD_MAX_DEVICES];
    size_t count = 0;
    for (int device = TENSORD_CUDA(0); device < TENSORD_MAX_DEVICES; device++)
        if (server->pools[device]) devices[count++] = device;
    write_string(writer, "gpus");
    write_list(writer, count);
    for (size_t at = 0; at < count; at++) {
        struct pool_usage usage = pool_usage(server->pools[devices[at]]);
        struct gpu_uuid uuid = {0};
        gpu_uuid_of(devices[at], &uuid);
        write_map(writer, 4);
        write_string(writer, "uuid");
        write_string(writer, text_uuid(&uuid).chars);
        write_field(writer, "used_bytes", usage.used);
        write_field(writer, "limit_bytes", usage.limit);
        write_field(writer, "resident_bytes", usage.resident);
    }
}

tensord_status serve_stats(struct request *request) {
    TRY(arguments_end(request));
    struct server *server = request->server;
    struct pool_usage usage = pool_usage(server->pools[TENSORD_CPU]);
#define DECLARE(name) int64_t name;
    const struct {
        TENSORD_STATS(DECLARE)
    } stats = {
        .pid = getpid(),
        .used_bytes = usage.used,
        .limit_bytes = usage.limit,
        .resident_bytes = usage.resident,
        .named_bytes = named_bytes(server),
        .ticket_bytes = ticket_bytes(server),
        .names = server->catalog.count,
        .tickets = server->ticket_count,
        .blocks = usage.blocks,
        .segments = usage.segments,
        .threads = server->crew.size,
    };
    struct writer *writer = &request->writer;
    write_map(writer, sizeof stats / sizeof(int64_t) + 2);
#define WRITE(name) write_field(writer, #name, stats.name);
    TENSORD_STATS(WRITE)
    write_gpus(writer, server);
    write_string(writer, "clients");
    write_list(writer, (size_t)server->connection_count);
    LIST_EACH(&server->connections) {
        const struct connection *connection = CONTAINER_OF(link, struct connection, link);
        write_map(writer, 3);
        write_field(writer, "pid", connection->pid);
        write_field(writer, "held_bytes", held_bytes(connection));
        write_field(writer, "holds", connection->holds.count);
    }
    return TENSORD_OK;
}

void stats_name_holders(struct server *server) {
    struct holder {
        pid_t pid;
        int64_t bytes;
    } largest[HOLDERS_NAMED + 1] = {0};
    LIST_EACH(&server->connections) {
        const struct connection *connection = CONTAINER_OF(link, struct connection, link);
        struct holder holder = {connection->pid, held_bytes(connection)};
        int at = HOLDERS_NAMED;
        for (; at && largest[at - 1].bytes < holder.bytes; at--) largest[at] = largest[at - 1];
        largest[at] = holder;
    }
    error_set("%s; named data takes %s", error_message(), BYTES(named_bytes(server)));
    if (server->ticket_count)
        error_set("%s; handles sent but not received hold %s", error_message(),
                  BYTES(ticket_bytes(server)));
    for (int at = 0; at < HOLDERS_NAMED && largest[at].bytes; at++)
        error_set("%s; pid %d holds %s", error_message(), largest[at].pid,
                  BYTES(largest[at].bytes));
}
