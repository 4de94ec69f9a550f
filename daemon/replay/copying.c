#include "daemon/replay/copying.h"

#include "daemon/rehearsal.h"
#include "daemon/replay/extras.h"

static tensord_status run_copy(struct task *task, int64_t allowance, struct runner *runner) {
    struct copying *copying = task->work;
    if (copying->plan.cost > allowance) return STATUS_DEFER;
    task_copy(task, &copying->plan, runner);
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

struct task *copying_task(struct replay *replay, struct drawing drawing) {
    static const struct task_kind kind = {run_copy, finish_copy, release_copy};
    struct task *task = task_new(replay->server, &kind, sizeof(struct copying));
    if (!task) return NULL;
    task->record = record_ref(replay->waiting.owner);
    struct copying *copying = task->work;
    copying->plan = task_plan(replay->server, INT64_MAX);
    copying->drawing = drawing;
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

tensord_status copying_prepare(struct server *server, struct copying *copying) {
    struct drawing *drawing = &copying->drawing;
    const struct table *table = drawing->table;
    struct plan *plan = &copying->plan;
    int64_t rows = drawing->count * drawing->length;
    int64_t words = picked_words(&table->packing, rows, copying->sums);
    struct node *ids = NULL;
    TRY(extras_plan(&copying->extras, "ids", TENSORD_INT64, &copying->lead, plan, &ids));
    TRY(plan_rows(plan, words + drawing->count, &copying->words));
    copying->scratch = copying->words + words;
    drawing->picked = picked_over(&table->packing, rows, copying->sums, copying->words);
    TRY(table->memory.device ? plan_for_client(copying, words)
                             : packing_gather(&table->packing, table->memory, &drawing->picked,
                                              &copying->lead, plan, &copying->batch));
    TRY(task_place(server, plan, NULL));
    drawing->ids = (int64_t *)ids->data;
    bool pins =
        table->memory.device || table->settings.max_samples || plan->cost > INLINE_ALLOWANCE;
    if (pins && !(drawing->pin = pin_new((1 + copying->sums) * rows))) return FAIL_NOMEM();
    return TENSORD_OK;
}

void copying_hand_over(const struct copying *copying) {
    if (!copying->token) return;
    const struct node *picked = dict_find(copying->extras, "picked");
    if (picked->storage) memcpy(picked->data, copying->words, (size_t)leaf_bytes(picked));
    extras_write_starts(copying->extras, copying->drawing.table);
}

static void write_trial(struct request *request, const void *task) {
    finish_copy((struct task *)task, request);
}

tensord_status copying_rehearse(struct request *request, struct task *task) {
    return reply_rehearse(request, write_trial, task);
}
