// Serves samples. Memory comes first and the draw last, so that a failure takes no rows.
#include <inttypes.h>

#include "daemon/rehearsal.h"
#include "daemon/replay/buffer.h"
#include "daemon/replay/draw.h"
#include "daemon/replay/extras.h"
#include "daemon/tasks.h"
#include "shm/kernel.h"
#include "tensor/random.h"

enum { MAX_ROWS = 1 << 30 };

// A task's work.
struct copying {
    struct plan plan;
    struct drawing drawing;
    struct shape lead;
    struct node *batch, *extras; // on a GPU the client makes the batch, from the extras
    struct storage *token;
    int64_t *scratch; // a number for each window
    int64_t *words;   // under `drawing.picked`
    bool sums, may_go_ahead;
};

static tensord_status run_copy(struct task *task, int64_t allowance, struct runner *runner) {
    struct copying *copying = task->work;
    if (copying->plan.cost > allowance) return STATUS_DEFER;
    kernel_run(&copying->plan, runner);
    return TENSORD_OK;
}

static tensord_status finish_copy(struct task *task, struct request *request) {
    const struct copying *copying = task->work;
    if (!request) return TENSORD_OK;
    write_list(&request->writer, 5);
    write_bool(&request->writer, copying->may_go_ahead);
    write_tree(&request->writer, copying->extras, &request->blocks);
    if (copying->batch) write_tree(&request->writer, copying->batch, &request->blocks);
    else write_bool(&request->writer, copying->sums);
    write_double(&request->writer, copying->drawing.summed_weight);
    write_double(&request->writer, copying->drawing.least_weight);
    return TENSORD_OK;
}

static void release_copy(struct task *task) {
    struct copying *copying = task->work;
    struct replay *replay = (struct replay *)task->record->service;
    table_unpin(copying->drawing.table, copying->drawing.pin, copying->token);
    if (copying->drawing.pin) replay_stir(replay);
    storage_unref(copying->token);
    node_drop(&copying->batch);
    node_drop(&copying->extras);
    plan_free(&copying->plan);
}

static struct task *copy_task(struct request *request, struct replay *replay) {
    static const struct task_kind kind = {run_copy, finish_copy, release_copy};
    struct task *task = task_new(request->server, &kind, sizeof(struct copying));
    if (!task) return NULL;
    task->record = record_ref(replay->waiting.owner);
    struct copying *copying = task->work;
    copying->plan = task_plan(request->server, INT64_MAX);
    return task;
}

static tensord_status plan_for_client(struct copying *copying, int64_t words) {
    struct table *table = copying->drawing.table;
    struct node *leaf = NULL;
    table_reap_pins(table);
    TRY(extras_add_token(&copying->extras, table));
    copying->token = storage_ref(dict_find(copying->extras, "token")->storage);
    TRY(extras_plan_blocks(&copying->extras, table, &copying->plan));
    return extras_plan(&copying->extras, "picked", TENSORD_INT64, &(struct shape){1, {words}},
                       &copying->plan, &leaf);
}

// All that can fail. Extras of the caller's own must have been planned.
static tensord_status prepare(struct server *server, struct copying *copying) {
    struct drawing *drawing = &copying->drawing;
    const struct table *table = drawing->table;
    struct plan *plan = &copying->plan;
    int64_t rows = drawing->count * drawing->length;
    int64_t words = picked_words(&table->packing, rows, copying->sums);
    struct node *ids = NULL;
    TRY(extras_plan(&copying->extras, "ids", TENSORD_INT64, &copying->lead, plan, &ids));
    TRY(plan_rows(plan, drawing->count, &copying->scratch));
    TRY(plan_rows(plan, words, &copying->words));
    drawing->picked = picked_over(&table->packing, rows, copying->sums, copying->words);
    TRY(table->memory.device ? plan_for_client(copying, words)
                             : packing_gather(&table->packing, table->memory, &drawing->picked,
                                              &copying->lead, plan, &copying->batch));
    TRY(task_place(server, plan, NULL));
    drawing->ids = (int64_t *)ids->data;
    bool pins =
        table->memory.device || table->settings.max_samples || plan->cost > INLINE_ALLOWANCE;
    return !pins || (drawing->pin = pin_new(2 * rows)) ? TENSORD_OK : FAIL_NOMEM();
}

static void hand_to_client(const struct copying *copying) {
    if (!copying->token) return;
    const struct node *picked = dict_find(copying->extras, "picked");
    if (picked->storage) memcpy(picked->data, copying->words, (size_t)leaf_bytes(picked));
    extras_write_starts(copying->extras, copying->drawing.table);
}

struct sample {
    struct waiter waiter;
    struct replay *replay;
    int64_t count, length; // a length of 0 is for single rows
    bool pads, has_seed, is_ahead;
    uint64_t seed;
};

static int64_t rows_of(const struct sample *sample) {
    return sample->count * (sample->length ? sample->length : 1);
}

// A sample that is dropped unseen must have used nothing up.
static bool may_go_ahead(const struct replay *replay) {
    return replay->limits.samples_per_insert == 0 && !replay->settings.max_samples &&
           replay->settings.sampler <= TENSORD_SAMPLE_PRIORITIZED;
}

static tensord_status check_ready(const struct sample *sample, struct drawing *drawing) {
    struct replay *replay = sample->replay;
    struct table *table = replay->table;
    *drawing = (struct drawing){table,          NULL,          replay->key,
                                &replay->drawn, sample->count, sample->length ? sample->length : 1};
    if (!table) return FAIL(TENSORD_E_VALUE, "the buffer is empty");
    if (table->length < replay->limits.min_size && table->is_squeezed)
        return FAIL(TENSORD_E_FULL,
                    "the store has room for only %" PRId64
                    " of these rows, which is below min_size; their frames overlap too little",
                    table->length);
    if (table->length < replay->limits.min_size ||
        (replay->limits.samples_per_insert > 0 && replay->credit + 1e-6 < (double)rows_of(sample)))
        return STATUS_DEFER;
    bool knows_episodes =
        table->packing.has_done || replay->has_episodes || replay->rules.has_done_keys;
    if ((sample->length || replay->settings.n_step > 1) && table->length && !knows_episodes)
        return FAIL(TENSORD_E_KEY,
                    "%s need to know where episodes end: give the rows a "
                    "\"done\", \"terminated\" or \"truncated\" key, name one in "
                    "done_keys, call end_episode, or pass done_keys=[] if no key says",
                    sample->length ? "windows" : "n-step returns");
    int64_t length = sample->pads ? 1 : drawing->length;
    if (length > 1 || replay->settings.sampler == TENSORD_SAMPLE_PRIORITIZED)
        TRY(lottery_for(table, length, &drawing->lottery));
    return draw_check(drawing);
}

static tensord_status await_ready(const struct sample *sample, struct drawing *drawing) {
    struct replay *replay = sample->replay;
    bool waits = replay->limits.min_size || replay->limits.samples_per_insert > 0;
    if (sample->is_ahead && !may_go_ahead(replay))
        return FAIL(TENSORD_E_CONFLICT, "this buffer's samples cannot be drawn ahead");
    writers_drain(replay);
    tensord_status status = check_ready(sample, drawing);
    if (!waits || (status != STATUS_DEFER && status != TENSORD_E_VALUE)) return status;
    if (sample->is_ahead) return FAIL(TENSORD_E_CONFLICT, "the buffer is not ready");
    if (writers_listen(replay) && !check_ready(sample, drawing)) return TENSORD_OK;
    return STATUS_DEFER;
}

static void write_trial(struct request *request, const void *task) {
    finish_copy((struct task *)task, request);
}

static tensord_status fill_sample(struct request *request, const struct sample *sample,
                                  struct task *task) {
    struct copying *copying = task->work;
    struct replay *replay = sample->replay;
    struct drawing *drawing = &copying->drawing;
    copying->lead = (struct shape){1 + (sample->length > 0), {sample->count, sample->length}};
    copying->sums = replay->settings.n_step > 1;
    copying->may_go_ahead = may_go_ahead(replay);
    struct node *rarities = NULL;
    if (replay->settings.sampler == TENSORD_SAMPLE_PRIORITIZED)
        TRY(extras_plan(&copying->extras, "rarities", TENSORD_FLOAT64,
                        &(struct shape){1, {sample->count}}, &copying->plan, &rarities));
    TRY(prepare(request->server, copying));
    if (!copying->may_go_ahead) TRY(reply_rehearse(request, write_trial, task));
    if (rarities) drawing->rarities = (double *)rarities->data;
    uint64_t own_drawn = 0;
    if (sample->has_seed) {
        drawing->key = random_at(sample->seed, 0);
        drawing->drawn = &own_drawn;
    }
    draw(drawing, copying->scratch);
    drawing->drawn = NULL;
    hand_to_client(copying);
    replay->sampled += rows_of(sample);
    replay->server->meters.rows_sampled += (uint64_t)rows_of(sample);
    if (replay->limits.samples_per_insert > 0) {
        replay->credit -= (double)rows_of(sample);
        replay_stir(replay);
    }
    return TENSORD_OK;
}

static tensord_status attempt_sample(struct request *request, struct waiter *waiter) {
    const struct sample *sample = (struct sample *)waiter;
    struct drawing drawing;
    TRY(await_ready(sample, &drawing));
    struct task *task = copy_task(request, sample->replay);
    if (!task) return FAIL_NOMEM();
    ((struct copying *)task->work)->drawing = drawing;
    return task_run(request, task, fill_sample(request, sample, task));
}

static void release_sample(struct waiter *waiter) {
    record_unref(((struct sample *)waiter)->replay->waiting.owner);
}

static const char *explain_sample(const struct waiter *waiter, const char **name) {
    (void)name;
    const struct replay *replay = ((const struct sample *)waiter)->replay;
    int64_t length = replay->table ? replay->table->length : 0;
    if (length < replay->limits.min_size) return "min_size";
    return replay->limits.samples_per_insert > 0 ? "inserts" : "rows";
}

const struct waiter_kind sample_kind = {sizeof(struct sample), attempt_sample, release_sample,
                                        .explain = explain_sample};

// Refuses what no amount of waiting would allow.
static tensord_status check_sample(const struct sample *sample) {
    const tensord_replay_settings *settings = &sample->replay->settings;
    if (sample->count < 1 || sample->length < 0 || sample->count > MAX_ROWS ||
        sample->length > MAX_ROWS / sample->count)
        return FAIL(TENSORD_E_VALUE, "a sample has from 1 to %d rows", MAX_ROWS);
    bool is_distinct = settings->sampler > TENSORD_SAMPLE_PRIORITIZED;
    if (sample->length && (is_distinct || settings->max_samples))
        return FAIL(TENSORD_E_VALUE,
                    "windows need the uniform or prioritized sampler, and no max_samples");
    int64_t most = is_distinct ? settings->capacity : settings->capacity * settings->max_samples;
    if ((most && sample->count > most) || (!sample->pads && sample->length > settings->capacity))
        return FAIL(TENSORD_E_VALUE,
                    "a buffer with a capacity of %" PRId64 " can never give that sample",
                    settings->capacity);
    return TENSORD_OK;
}

tensord_status serve_sample(struct request *request) {
    struct reader *arguments = &request->arguments;
    struct sample sample = {{&sample_kind}};
    TRY(read_replay(request, &sample.replay));
    sample.count = read_int(arguments);
    sample.length = read_int(arguments);
    sample.pads = read_bool(arguments);
    sample.has_seed = !skip_nil(arguments);
    if (sample.has_seed) sample.seed = read_uint(arguments);
    sample.is_ahead = read_bool(arguments);
    TRY(arguments_end(request));
    TRY(check_sample(&sample));
    struct replay *replay = sample.replay;
    replay->last_sample = rows_of(&sample);
    record_ref(replay->waiting.owner);
    tensord_status status = waiter_serve(request, &replay->waiting, &sample.waiter);
    if (status == STATUS_DEFER) replay_stir(replay); // writers may be waiting for just that
    return status;
}

// Rows as they were added, with what a checkpoint needs beside them.
static tensord_status fill_rows(struct request *request, const cell_id *cells,
                                struct copying *copying) {
    struct drawing *drawing = &copying->drawing;
    const struct row *rows = drawing->table->rows;
    struct node *priorities = NULL;
    struct node *previous = NULL;
    copying->lead = (struct shape){1, {drawing->count}};
    TRY(extras_plan(&copying->extras, "priorities", TENSORD_FLOAT64, &copying->lead, &copying->plan,
                    &priorities));
    TRY(extras_plan(&copying->extras, "previous", TENSORD_INT64, &copying->lead, &copying->plan,
                    &previous));
    TRY(prepare(request->server, copying));
    for (int64_t at = 0; at < drawing->count; at++) {
        copying->scratch[at] = cells[at];
        ((double *)priorities->data)[at] = rows[cells[at]].priority;
        ((int64_t *)previous->data)[at] = rows[rows[cells[at]].previous].id;
    }
    draw_record(drawing, 0, drawing->count, copying->scratch);
    hand_to_client(copying);
    return TENSORD_OK;
}

static tensord_status find_rows(const struct table *table, struct slice ids, cell_id *cells) {
    for (size_t at = 0; at < ids.length / sizeof(int64_t); at++) {
        int64_t id = 0;
        memcpy(&id, ids.bytes + at * sizeof id, sizeof id);
        if (!(cells[at] = table_find(table, id)))
            return FAIL(TENSORD_E_INDEX, "the buffer has no row with the id %" PRId64, id);
    }
    return TENSORD_OK;
}

static int64_t list_rows(const struct table *table, int64_t first_id, int64_t most,
                         cell_id *cells) {
    cell_id cell = table_find(table, first_id - 1); // where a reader in pieces has got to
    if (!cell) cell = table->oldest;
    while (cell && table->rows[cell].id < first_id) cell = table->rows[cell].newer;
    int64_t count = 0;
    for (; cell && count < most; cell = table->rows[cell].newer) cells[count++] = cell;
    return count;
}

tensord_status serve_rows(struct request *request) {
    struct replay *replay = NULL;
    TRY(read_replay(request, &replay));
    bool has_ids = next_is(&request->arguments, MSGPACK_OBJECT_BIN);
    struct slice ids = has_ids ? read_bytes(&request->arguments) : (struct slice){0};
    int64_t first_id = has_ids ? 0 : read_int(&request->arguments);
    int64_t count =
        has_ids ? (int64_t)(ids.length / sizeof(int64_t)) : read_int(&request->arguments);
    TRY(arguments_end(request));
    struct table *table = replay->table;
    if (!table)
        return FAIL(TENSORD_E_VALUE, "the buffer has had no row, so its keys are not known");
    if (first_id < 0 || count < 0) return FAIL(TENSORD_E_VALUE, "an id or a count is negative");
    if (!has_ids && count > table->length) count = table->length;
    AUTO_FREE cell_id *cells = calloc((size_t)count + 1, sizeof *cells);
    if (!cells) return FAIL_NOMEM();
    if (has_ids) TRY(find_rows(table, ids, cells));
    else count = list_rows(table, first_id, count, cells);
    struct task *task = copy_task(request, replay);
    if (!task) return FAIL_NOMEM();
    ((struct copying *)task->work)->drawing = (struct drawing){table, .count = count, .length = 1};
    return task_run(request, task, fill_rows(request, cells, task->work));
}
