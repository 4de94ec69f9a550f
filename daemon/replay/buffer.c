// Making, adjusting and counting a buffer.
#include "daemon/replay/buffer.h"

#include "daemon/gpus.h"
#include "daemon/names.h"
#include "daemon/replay/priorities.h"
#include "tensor/random.h"

enum { MAX_CAPACITY = 1 << 30, MAX_N_STEP = 1 << 16 };

static void replay_visit(struct service *service, leaf_visitor *visit, void *context) {
    const struct table *table = ((struct replay *)service)->table;
    for (int group = 0; table && group < table->packing.group_count; group++)
        for (int at = 0; at < table->groups[group].block_count; at++)
            visit(&(struct node){.storage = table->groups[group].blocks[at]}, context);
    if (table && table->pool == table->host)
        visit(&(struct node){.storage = table->charge}, context);
}

static void replay_destroy(struct service *service) {
    struct replay *replay = (struct replay *)service;
    writers_free(replay);
    table_free(replay->table);
    arena_free(&replay->rules.arena);
    free(replay);
}

static uint64_t replay_count_changes(struct service *service) {
    struct replay *replay = (struct replay *)service;
    writers_drain(replay);
    return replay->updates +
           (uint64_t)(replay->sampled + (replay->table ? 1 + replay->table->next_id : 0));
}

static void replay_describe(const struct service *service, tensord_name_stats *stats) {
    const struct replay *replay = (const struct replay *)service;
    stats->length = replay->table ? replay->table->length : 0;
    stats->capacity = replay->settings.capacity;
    stats->added = replay->table ? replay->table->next_id : 0;
    stats->taken = replay->sampled;
    LIST_EACH(&replay->writers) stats->producers++;
}

static const struct service_kind replay_kind = {
    TENSORD_REPLAY,       "replay buffer", replay_visit,    replay_destroy,
    replay_count_changes, replay_freeze,   replay_unfreeze, replay_describe};

struct replay *replay_new(struct server *server) {
    struct replay *replay = malloc(sizeof *replay);
    if (!replay) return NULL;
    *replay = (struct replay){{&replay_kind, &replay->waiting}, server};
    link_init(&replay->writers);
    return replay;
}

tensord_status read_replay(struct request *request, struct replay **replay) {
    struct record *record = NULL;
    TRY(read_service(request, &replay_kind, &record));
    *replay = (struct replay *)record->service;
    if ((*replay)->table) table_reap_pins((*replay)->table);
    writers_drain(*replay);
    return TENSORD_OK;
}

void replay_stir(struct replay *replay) { waitlist_stir(replay->server, &replay->waiting); }

int64_t replay_waiting(const struct replay *replay, const struct waiter_kind *kind) {
    int64_t count = 0;
    LIST_EACH(&replay->waiting.waiters)
        count += CONTAINER_OF(link, struct waiter, link)->kind == kind;
    return count;
}

static tensord_status check_range(const char *option, double value, double least, double most) {
    if (value >= least && value <= most) return TENSORD_OK;
    return FAIL(TENSORD_E_VALUE, "%s must be from %.10g to %.10g, not %.10g", option, least, most,
                value);
}

static tensord_status check_limits(const tensord_replay_limits *limits, int64_t capacity) {
    TRY(check_range("min_size", (double)limits->min_size, 0, (double)capacity));
    TRY(check_range("samples_per_insert", limits->samples_per_insert, 0, 1e12));
    return check_range("lead", (double)limits->lead, 0, 1e12);
}

tensord_status replay_check_options(const struct replay *replay) {
    const tensord_replay_settings *settings = &replay->settings;
    TRY(check_range("capacity", (double)settings->capacity, 1, MAX_CAPACITY));
    TRY(check_range("max_samples", (double)settings->max_samples, 0, INT32_MAX));
    TRY(check_range("n_step", (double)settings->n_step, 1, MAX_N_STEP));
    TRY(check_range("alpha", settings->alpha, 0, 100));
    TRY(check_range("eps", settings->eps, 0, 1e12));
    TRY(check_range("gamma", settings->gamma, 0, 1));
    return check_limits(&replay->limits, settings->capacity);
}

// What was left at its default need not agree, so that any process can open a buffer with its name.
static const char *disagreement(const struct replay *asked, const struct replay *existing) {
    static const tensord_replay_settings usual = TENSORD_REPLAY_SETTINGS;
#define COMPARE(name)                                                                              \
    if (asked->settings.name != usual.name && asked->settings.name != existing->settings.name)     \
    return #name
    COMPARE(capacity);
    COMPARE(sampler);
    COMPARE(remover);
    COMPARE(max_samples);
    COMPARE(n_step);
    COMPARE(alpha);
    COMPARE(eps);
    COMPARE(gamma);
#undef COMPARE
    if (asked->on_gpu && memcmp(&asked->gpu, &existing->gpu, sizeof asked->gpu) != 0)
        return "device";
    if (asked->rules.count && !rules_equal(&asked->rules, &existing->rules))
        return "done_keys, truncated_key, reward_key, frame_stack or next_keys";
    return NULL;
}

static tensord_status read_options(struct request *request, struct replay *replay) {
    struct reader *arguments = &request->arguments;
    TRY(read_settings(arguments, &replay->settings));
    TRY(read_limits(arguments, &replay->limits));
    TRY(read_rules(arguments, &replay->rules));
    uint64_t unique = request->server->instance + ++request->server->last_mark;
    replay->key = random_at(skip_nil(arguments) ? unique : read_uint(arguments), 0);
    replay->on_gpu = !skip_nil(arguments);
    if (replay->on_gpu) read_gpu(arguments, &replay->gpu);
    TRY(arguments_end(request));
    return replay_check_options(replay);
}

tensord_status serve_replay(struct request *request) {
    struct name name;
    struct record *existing = NULL;
    TRY(read_new_name(request, &replay_kind, &name, &existing));
    struct replay *replay = replay_new(request->server);
    if (!replay) return FAIL_NOMEM();
    replay->creator = request->connection;
    tensord_status status = read_options(request, replay);
    if (!status && !existing) {
        // The oldest rows would be the same ones for ever, unless they went.
        if (replay->settings.sampler == TENSORD_SAMPLE_OLDEST && !replay->settings.max_samples)
            replay->settings.max_samples = 1;
        return reply_new_service(request, &name, &replay->service);
    }
    struct replay *found = status ? NULL : (struct replay *)existing->service;
    if (found && found->creator == request->connection) found->creator = NULL;
    const char *option = found ? disagreement(replay, found) : NULL;
    replay_destroy(&replay->service);
    if (option)
        return FAIL(TENSORD_E_MISMATCH, "replay buffer %s exists with another %s",
                    QUOTED(name.chars), option);
    return status ? status : reply_record(request, existing, false);
}

tensord_status replay_lay_out(const struct replay *replay, struct node *model,
                              struct table *table) {
    table->settings = replay->settings;
    table->host = replay->server->pools[TENSORD_CPU];
    link_init(&table->pins);
    TRY(packing_begin(&table->packing, model));
    TRY(rules_apply(&replay->rules, replay->settings.n_step > 1, &table->packing));
    return packing_finish(&table->packing);
}

// Batches that were drawn ahead are dropped when the record's word on the board changes.
static void announce_change(struct replay *replay) {
    struct record *record = replay->waiting.owner;
    record_update(&replay->server->catalog, record, record->tree);
    replay_stir(replay);
}

tensord_status serve_limit(struct request *request) {
    struct replay *replay = NULL;
    tensord_replay_limits limits;
    TRY(read_replay(request, &replay));
    TRY(read_limits(&request->arguments, &limits));
    TRY(arguments_end(request));
    if (limits.min_size == TENSORD_KEEP) limits.min_size = replay->limits.min_size;
    if (limits.lead == TENSORD_KEEP) limits.lead = replay->limits.lead;
    if (limits.samples_per_insert == TENSORD_KEEP)
        limits.samples_per_insert = replay->limits.samples_per_insert;
    TRY(check_limits(&limits, replay->settings.capacity));
    replay->limits = limits;
    if (limits.samples_per_insert == 0) replay->credit = 0;
    writers_set_limited(replay);
    announce_change(replay);
    write_nil(&request->writer);
    return TENSORD_OK;
}

tensord_status serve_empty(struct request *request) {
    struct replay *replay = NULL;
    TRY(read_replay(request, &replay));
    TRY(arguments_end(request));
    struct table *table = replay->table;
    while (table && table->length) table_remove(table, table->oldest);
    if (table) table->squeezed = NULL;
    replay->credit = 0;
    announce_change(replay);
    write_nil(&request->writer);
    return TENSORD_OK;
}

tensord_status serve_prioritize(struct request *request) {
    struct replay *replay = NULL;
    TRY(read_replay(request, &replay));
    struct slice ids = read_bytes(&request->arguments);
    struct slice values = read_bytes(&request->arguments);
    request->arguments.failed |= ids.length != values.length || ids.length % sizeof(int64_t);
    TRY(arguments_end(request));
    struct table *table = replay->table;
    int64_t count = (int64_t)(ids.length / sizeof(int64_t));
    AUTO_FREE double *priorities = malloc(2 * values.length + (size_t)count * sizeof(cell_id) + 1);
    if (!priorities) return FAIL_NOMEM();
    int64_t *numbers = mempcpy(priorities, values.bytes, values.length);
    cell_id *rows = mempcpy(numbers, ids.bytes, ids.length);
    for (int64_t at = 0; at < count; at++) {
        TRY(priority_check(priorities[at]));
        TRY(id_check(numbers[at], table ? table->next_id : 0));
    }
    if (table) {
        table_find_all(table, count, numbers, rows);
        priorities_update(table, count, rows, priorities);
        replay->updates++;
    }
    for (int64_t at = 0; at < count; at++) replay->stale_updates += numbers[at] >= 0 && !rows[at];
    write_nil(&request->writer);
    return TENSORD_OK;
}

tensord_status serve_tally(struct request *request) {
    struct replay *replay = NULL;
    TRY(read_replay(request, &replay));
    const struct table *table = replay->table;
    tensord_replay_stats stats = {
        .sampled = replay->sampled,
        .stale_updates = replay->stale_updates,
        .waiting_writers = replay_waiting(replay, &admission_kind),
        .waiting_samplers = replay_waiting(replay, &sample_kind),
    };
    LIST_EACH(&replay->writers) stats.writers++;
    if (table) {
        stats.length = table->length;
        stats.added = table->next_id;
        stats.evicted_early = table->evicted_early;
        stats.bytes = table_bytes(table);
    }
    write_list(&request->writer, 2);
#define VALUE(name) stats.name,
    int64_t values[] = {TENSORD_REPLAY_STATS(VALUE)};
    write_ints(&request->writer, sizeof values / sizeof *values, values);
    write_limits(&request->writer, &replay->limits);
    return arguments_end(request);
}
