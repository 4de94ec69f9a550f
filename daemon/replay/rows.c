// Serves rows as they were added, with what a checkpoint needs beside them.
#include <inttypes.h>

#include "daemon/replay/copying.h"
#include "daemon/replay/extras.h"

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
    TRY(copying_prepare(request->server, copying));
    for (int64_t at = 0; at < drawing->count; at++) {
        copying->scratch[at] = cells[at];
        ((double *)priorities->data)[at] = rows[cells[at]].priority;
        ((int64_t *)previous->data)[at] = rows[rows[cells[at]].previous].id;
    }
    draw_record(drawing, 0, drawing->count, copying->scratch);
    copying_hand_over(copying);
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
    struct task *task = copying_task(replay, (struct drawing){table, .count = count, .length = 1});
    if (!task) return FAIL_NOMEM();
    return task_run(request, task, fill_rows(request, cells, task->work));
}
