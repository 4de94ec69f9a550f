#include "daemon/stats.h"

#include <unistd.h>

#include "daemon/request.h"
#include "daemon/waits.h"

enum { HOLDERS_NAMED = 4, NAMES_PER_LIST = 4096 };

// Adds up blocks, each once.
struct tally {
    uint64_t mark;
    int64_t bytes;
    uint64_t devices;
    uint64_t skipped; // if not 0, the mark of blocks to leave out and as they are
};

static struct tally tally_new(struct server *server) {
    return (struct tally){++server->last_mark, 0};
}

static void tally_block(struct tally *tally, struct storage *storage) {
    struct block *block = block_of(storage);
    if (!block || block->mark == tally->mark || (tally->skipped && block->mark == tally->skipped))
        return;
    tally->devices |= DEVICE_BIT(storage->device);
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

static void take_in_rows(struct record *record, void *context) {
    (void)context;
    record_changes(record);
}

static tensord_status write_clients(struct writer *writer, struct server *server) {
    AUTO_FREE int64_t *unnamed = calloc((size_t)server->connection_count, sizeof *unnamed);
    if (!unnamed) return FAIL_NOMEM();
    struct tally named = tally_new(server);
    catalog_each(&server->catalog, tally_record, &named);
    int at = 0;
    LIST_EACH(&server->connections) {
        struct tally tally = tally_new(server);
        tally.skipped = named.mark;
        tally_holds(&tally, CONTAINER_OF(link, struct connection, link));
        unnamed[at++] = tally.bytes;
    }
    write_string(writer, "clients");
    write_list(writer, (size_t)server->connection_count);
    at = 0;
    LIST_EACH(&server->connections) {
        const struct connection *connection = CONTAINER_OF(link, struct connection, link);
        write_map(writer, 4);
        write_field(writer, "pid", connection->pid);
        write_field(writer, "held_bytes", held_bytes(connection));
        write_field(writer, "holds", connection->holds.count);
        write_field(writer, "unnamed_bytes", unnamed[at++]);
    }
    return TENSORD_OK;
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
    shelves_clear(server);
    LIST_EACH(&server->connections) shelf_count_rows(CONTAINER_OF(link, struct connection, link));
    catalog_each(&server->catalog, take_in_rows, NULL);
    struct pool_usage usage = pool_usage(server->pools[TENSORD_CPU]);
#define TRAFFIC(name) .name = (int64_t)server->meters.name,
#define DECLARE(name) int64_t name;
    const struct {
        TENSORD_STATS(DECLARE)
    } stats = {.pid = getpid(),
               .used_bytes = usage.used,
               .limit_bytes = usage.limit,
               .resident_bytes = usage.resident,
               .named_bytes = named_bytes(server),
               .ticket_bytes = ticket_bytes(server),
               .names = server->catalog.count,
               .tickets = server->ticket_count,
               .blocks = usage.blocks,
               .segments = usage.segments,
               .failed_saves = server->state.failed_saves,
               .threads = server->crew.size,
               .uptime_ns = host_now() - server->meters.started,
               .waiting = waits_count(server),
               TENSORD_TRAFFIC(TRAFFIC)};
    struct writer *writer = &request->writer;
    write_map(writer, sizeof stats / sizeof(int64_t) + 5);
#define WRITE(name) write_field(writer, #name, stats.name);
    TENSORD_STATS(WRITE)
    write_gpus(writer, server);
    write_string(writer, "state_dir");
    if (server->state.path) write_string(writer, server->state.path);
    else write_nil(writer);
    write_string(writer, "operations");
    meters_write_operations(&server->meters, writer);
    write_string(writer, "waiters");
    waits_write(server, writer);
    return write_clients(writer, server);
}

void stats_describe(struct server *server, struct record *record, tensord_name_stats *stats) {
    const struct node *tree = record->tree;
    const struct service *service = record->service;
    bool unsaved = record->saved_changes != record_changes(record);
    struct tally tally = tally_new(server);
    tally_record(record, &tally);
    *stats =
        (tensord_name_stats){.kind = service ? service->kind->kind : tree->kind,
                             .device = sole_device(service ? tally.devices : node_devices(tree)),
                             .unsaved = unsaved,
                             .ndim = tree->ndim,
                             .bytes = tally.bytes,
                             .length = tree->ndim ? tree->shape[0] : 0};
    memcpy(stats->batch_size, tree->shape, (size_t)tree->ndim * sizeof *tree->shape);
    if (service) service->kind->describe(service, stats);
}

struct page {
    const char *after; // or NULL
    size_t count;
    struct record **records;
};

static void add_to_page(struct record *record, void *context) {
    struct page *page = context;
    if (page->count < NAMES_PER_LIST && (!page->after || strcmp(record->name, page->after) > 0))
        page->records[page->count++] = record;
}

static void write_listed(struct writer *writer, struct server *server, struct record *record) {
    tensord_name_stats stats;
    stats_describe(server, record, &stats);
#define ZERO(name) 0,
    write_map(writer, sizeof (char[]){TENSORD_NAME_STATS(ZERO)} + 5);
    write_string(writer, "name");
    write_string(writer, record->name);
    write_field(writer, "kind", stats.kind);
    write_field(writer, "device", stats.device);
    write_string(writer, "unsaved");
    write_bool(writer, stats.unsaved);
    write_string(writer, "batch_size");
    write_ints(writer, (size_t)stats.ndim, stats.batch_size);
    TENSORD_NAME_STATS(WRITE)
}

tensord_status serve_list(struct request *request) {
    char after[TENSORD_MAX_NAME + 1] = "";
    bool is_first = skip_nil(&request->arguments);
    struct slice given = is_first ? (struct slice){"", 0} : read_string(&request->arguments);
    TRY(arguments_end(request));
    TRY(name_check(given.bytes, given.length));
    memcpy(after, given.bytes, given.length);
    AUTO_FREE struct record **records = malloc(NAMES_PER_LIST * sizeof(struct record *));
    if (!records) return FAIL_NOMEM();
    struct page page = {is_first ? NULL : after, 0, records};
    catalog_each(&request->server->catalog, add_to_page, &page);
    write_list(&request->writer, page.count);
    for (size_t at = 0; at < page.count; at++)
        write_listed(&request->writer, request->server, records[at]);
    return TENSORD_OK;
}

void stats_name_holders(struct server *server) {
    struct holder {
        pid_t pid;
        int64_t bytes;
    } largest[HOLDERS_NAMED + 1] = {0};
    shelves_clear(server);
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
