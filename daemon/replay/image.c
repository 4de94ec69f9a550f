// A buffer as a snapshot. Cells keep their numbers, since the order of draws depends on them.
#include <math.h>

#include "daemon/replay/buffer.h"
#include "daemon/replay/extras.h"
#include "daemon/replay/priorities.h"
#include "daemon/snapshots.h"

// The leaves of the second tree. Each has a row for each live row, oldest first.
// X(name, dtype, type, values in a row)
#define COLUMNS(X)                                                                                 \
    X(cell, UINT32, cell_id, 1)                                                                    \
    X(id, INT64, int64_t, 1)                                                                       \
    X(priority, FLOAT64, double, 1)                                                                \
    X(previous, UINT32, cell_id, 1)                                                                \
    X(place, UINT32, uint32_t, 1)                                                                  \
    X(samples, UINT32, uint32_t, 1)                                                                \
    X(is_terminal, UINT8, uint8_t, 1)                                                              \
    X(frames, UINT32, cell_id, packing->frame_count)                                               \
    X(rewards, FLOAT64, double, packing->reward_count)

struct columns {
#define DECLARE(name, dtype, type, width) type *name;
    COLUMNS(DECLARE)
};

static tensord_status add_column(struct node **tree, const char *name, tensord_dtype dtype,
                                 int64_t width, void *values) {
    AUTO_NODE struct node *leaf = NULL;
    TRY(leaf_new(dtype, 2, (int64_t[]){(*tree)->shape[0], width}, NULL, &leaf));
    struct storage *storage = storage_on_heap(leaf_bytes(leaf));
    if (!storage) return FAIL_NOMEM();
    array_occupy(storage->data, 0, storage->size, 1); // quicker than a fault for each page
    leaf_place(leaf, storage, storage->data);
    storage_unref(storage);
    *(char **)values = leaf->data;
    return dict_put(tree, name, leaf);
}

static tensord_status begin_lists(const struct table *table, struct image *image) {
    TRY(image_add_lists(image, table->packing.group_count));
    for (int group = 0; group < image->list_count; group++) {
        const struct cells *cells = &table->groups[group];
        int64_t *addresses = arena_take(&image->arena, cells->fresh, sizeof *addresses);
        if (!addresses) return FAIL_NOMEM();
        int64_t zeros = table_address(table, group, 0); // for the cells of rows that have gone
        for (cell_id cell = 0; cell < cells->fresh; cell++) addresses[cell] = zeros;
        image->lists[group] =
            (struct cell_list){table->memory, addresses, cells->fresh, cells->width};
    }
    return TENSORD_OK;
}

// By the rows alone, so that a buffer that has just been loaded gives the same file again.
static void end_lists(const struct table *table, struct image *image) {
    for (int group = 0; group < image->list_count; group++) {
        struct cell_list *list = &image->lists[group];
        int64_t usual = table->groups[group].usual_count;
        while (list->count > 1 && list->addresses[list->count - 1] == list->addresses[0])
            list->count--;
        list->room = (list->count > usual ? list->count : usual) * list->width;
    }
}

static void list_cell(const struct table *table, struct image *image, uint32_t group,
                      cell_id cell) {
    ((int64_t *)image->lists[group].addresses)[cell] = table_address(table, group, cell);
}

static void freeze_rows(struct table *table, const struct columns *columns, struct image *image,
                        struct pin *pin) {
    const struct packing *packing = &table->packing;
    int64_t at = 0;
    for (cell_id cell = table->oldest; cell; cell = table->rows[cell].newer, at++) {
        const struct row *row = &table->rows[cell];
        columns->cell[at] = cell;
        columns->id[at] = row->id;
        columns->priority[at] = row->priority;
        columns->previous[at] = row->previous;
        columns->place[at] = row->place;
        columns->samples[at] = row->samples;
        columns->is_terminal[at] = row->is_terminal;
        for (int frame = 0; frame < packing->frame_count; frame++) {
            columns->frames[at * packing->frame_count + frame] = table_frames(table, cell)[frame];
            list_cell(table, image, table_frame_group(table, frame),
                      table_frames(table, cell)[frame]);
        }
        for (int64_t part = 0; part < packing->reward_count; part++)
            columns->rewards[at * packing->reward_count + part] =
                table->rewards[cell * packing->reward_count + part];
        list_cell(table, image, 0, cell);
        table_pin_row(table, pin, cell);
    }
}

static tensord_status freeze_table(struct table *table, struct image *image, void **held) {
    const struct packing *packing = &table->packing;
    AUTO_NODE struct node *tree = NULL;
    struct columns columns;
    TRY(dict_new(1, &table->length, NULL, &tree));
#define ADD(name, dtype, type, width)                                                              \
    TRY(add_column(&tree, #name, TENSORD_##dtype, width, &columns.name));
    COLUMNS(ADD)
    TRY(node_list_add(&image->trees, node_ref(packing->model)));
    TRY(node_list_add(&image->trees, node_take(&tree)));
    TRY(begin_lists(table, image));
    if (!(*held = pin_new(table->length))) return FAIL_NOMEM();
    freeze_rows(table, &columns, image, *held);
    end_lists(table, image);
    ((struct pin *)*held)->is_save = true;
    table->saves++;
    return TENSORD_OK;
}

// Where a leaf lies in the cells follows from the rules. It is saved all the same, for other
// readers, and so that a release that packs rows differently cannot misread them.
enum { PLACE_NUMBERS = 4 };

static void place_of(const struct packing *packing, int position, int64_t *numbers) {
    const struct field *field = &packing->fields[position];
    numbers[0] = field->group;
    numbers[1] = packing->widths[field->group];
    numbers[2] = field->depth;
    numbers[3] = field->offset;
}

static void write_layout(struct writer *writer, const struct packing *packing) {
    write_list(writer, (size_t)packing->field_count);
    for (int at = 0; at < packing->field_count; at++) {
        int64_t numbers[PLACE_NUMBERS];
        place_of(packing, at, numbers);
        write_ints(writer, PLACE_NUMBERS, numbers);
    }
}

static tensord_status check_layout(struct reader layout, const struct packing *packing) {
    for (int at = 0; at < packing->field_count; at++) {
        int64_t own[PLACE_NUMBERS];
        int64_t saved[PLACE_NUMBERS] = {0};
        place_of(packing, at, own);
        if (read_ints(&layout, PLACE_NUMBERS, saved) != PLACE_NUMBERS ||
            memcmp(own, saved, sizeof own) != 0)
            return FAIL(TENSORD_E_DAMAGED, "its rows are not laid out as their rules say");
    }
    return read_end(&layout, "layout");
}

tensord_status replay_freeze(struct service *service, struct image *image, void **held) {
    struct replay *replay = (struct replay *)service;
    struct table *table = replay->table;
    struct writer writer;
    frame_begin(&writer, &image->state);
    write_list(&writer, 10);
    write_settings(&writer, &replay->settings);
    write_limits(&writer, &replay->limits);
    write_rules(&writer, replay->rules.items, replay->rules.count);
    write_uint(&writer, replay->key);
    write_uint(&writer, replay->drawn);
    write_double(&writer, replay->credit);
    write_bool(&writer, replay->has_episodes);
    write_ints(&writer, 2, (int64_t[]){replay->sampled, replay->stale_updates});
    if (table)
        write_ints(&writer, 3, (int64_t[]){table->next_id, table->unseen, table->evicted_early});
    else write_nil(&writer);
    if (table) write_layout(&writer, &table->packing);
    else write_nil(&writer);
    TRY(frame_end(&writer));
    image->awaits_gpu = replay->on_gpu && !table;
    image->gpu = replay->gpu;
    return table ? freeze_table(table, image, held) : TENSORD_OK;
}

void replay_unfreeze(struct service *service, void *held, struct storage *token) {
    struct replay *replay = (struct replay *)service;
    table_unpin(replay->table, held, token);
    replay_stir(replay);
}

tensord_status replay_describe_cells(struct server *server, const struct frozen *frozen,
                                     struct node **extras) {
    const struct table *table = ((struct replay *)frozen->record->service)->table;
    const struct image *image = &frozen->image;
    AUTO_PLAN struct plan plan = task_plan(server, INT64_MAX);
    int64_t total = 0;
    for (int at = 0; at < image->list_count; at++) total += image->lists[at].count;
    struct node *addresses = NULL;
    TRY(extras_add_token(extras, table));
    TRY(extras_plan_blocks(extras, table, &plan));
    TRY(extras_plan(extras, "addresses", TENSORD_INT64, &(struct shape){1, {total}}, &plan,
                    &addresses));
    TRY(task_place(server, &plan, NULL));
    extras_write_starts(*extras, table);
    char *next = addresses->data;
    for (const struct cell_list *list = image->lists; list < image->lists + image->list_count;
         list++)
        next = mempcpy(next, list->addresses, (size_t)list->count * sizeof *list->addresses);
    return TENSORD_OK;
}

#define FAIL_ROW() FAIL(TENSORD_E_DAMAGED, "a row does not fit in with the others")

static tensord_status find_column(const struct node *tree, const char *name, tensord_dtype dtype,
                                  int64_t width, void *values) {
    const struct node *leaf = is_lazy(tree) || tree->ndim != 1 ? NULL : dict_find(tree, name);
    if (!leaf || !is_leaf(leaf) || leaf->dtype != dtype || leaf->device ||
        !has_shape(leaf, 2, (int64_t[]){tree->shape[0], width}) || !leaf_is_contiguous(leaf))
        return FAIL(TENSORD_E_DAMAGED, "it lacks the column %s", name);
    *(char **)values = leaf->data;
    return TENSORD_OK;
}

// A client may be able to write to the columns, so each value is read once.
#define ONCE(value) (*(volatile __typeof__(value) *)&(value))

static tensord_status thaw_row(struct table *table, const struct columns *columns, int64_t at) {
    const struct packing *packing = &table->packing;
    const struct cells *cells = &table->groups[0];
    cell_id cell = ONCE(columns->cell[at]);
    cell_id previous = ONCE(columns->previous[at]);
    int64_t id = ONCE(columns->id[at]);
    double priority = ONCE(columns->priority[at]);
    uint32_t samples = ONCE(columns->samples[at]);
    if (!cell || cell >= cells->count || cells->refs[cell] || id < table->next_id ||
        id > MAX_ELEMENTS ||
        (previous &&
         (previous >= cells->count || !cells->refs[previous] || table->rows[previous].next)) ||
        (samples && samples >= table->settings.max_samples) || priority_check(priority))
        return FAIL_ROW();
    for (int frame = 0; frame < packing->frame_count; frame++) {
        cell_id own = table_frames(table, cell)[frame] =
            ONCE(columns->frames[at * packing->frame_count + frame]);
        struct cells *frames = &table->groups[table_frame_group(table, frame)];
        if (!own || own >= frames->count) return FAIL_ROW();
        frames->refs[own]++;
    }
    for (int64_t part = 0; part < packing->reward_count; part++)
        table->rewards[cell * packing->reward_count + part] =
            columns->rewards[at * packing->reward_count + part];
    cells->refs[cell] = 1;
    table->rows[cell] = (struct row){.samples = samples, .is_terminal = columns->is_terminal[at]};
    table->next_id = id;
    table_insert(table, cell, previous, priority);
    table->samples_left -= samples;
    return TENSORD_OK;
}

static tensord_status thaw_rows(struct table *table, const struct node *tree,
                                const int64_t *counts) {
    const struct packing *packing = &table->packing;
    struct columns columns;
#define FIND(name, dtype, type, width)                                                             \
    TRY(find_column(tree, #name, TENSORD_##dtype, width, &columns.name));
    COLUMNS(FIND)
    int64_t length = tree->shape[0];
    if (length > table->settings.capacity) return FAIL_ROW();
    int64_t window = table->lotteries[0].length;
    table->lotteries[0].length = 0; // it is quicker to fill at the end than row by row
    for (int64_t at = 0; at < length; at++) TRY(thaw_row(table, &columns, at));
    table->lotteries[0].length = window;
    if (window) lottery_fill(table, 0);
    int64_t at = 0;
    for (cell_id cell = table->oldest; cell; cell = table->rows[cell].newer, at++) {
        uint32_t place = ONCE(columns.place[at]);
        if (place >= length) return FAIL_ROW();
        table_swap_places(table, table->rows[cell].place, place);
    }
    if (counts[0] < table->next_id || counts[0] > MAX_ELEMENTS || counts[1] < 0 ||
        counts[1] > length)
        return FAIL_ROW();
    table->next_id = counts[0];
    table->unseen = counts[1];
    table->evicted_early = counts[2] & (MAX_ELEMENTS - 1);
    for (int group = 0; group < packing->group_count; group++)
        cells_list_free(&table->groups[group]);
    return TENSORD_OK;
}

static tensord_status thaw_table(struct replay *replay, const struct image *image,
                                 const int64_t *counts, struct reader layout) {
    struct table *table = replay->table = calloc(1, sizeof *table);
    if (!table) return FAIL_NOMEM();
    TRY(replay_lay_out(replay, image->trees.nodes[0], table));
    TRY(check_layout(layout, &table->packing));
    if (image->list_count != table->packing.group_count)
        return FAIL(TENSORD_E_DAMAGED, "it lacks cells");
    struct storage *blocks[MAX_FRAMES + 1];
    int device = image->lists[0].block->device;
    for (int group = 0; group < image->list_count; group++) {
        blocks[group] = image->lists[group].block;
        if (blocks[group]->device != device)
            return FAIL(TENSORD_E_DAMAGED, "its cells are on several devices");
    }
    replay->on_gpu = device;
    if (device) TRY(gpu_uuid_of(device, &replay->gpu));
    TRY(table_allocate(table, replay->server->pools[device], blocks, NULL));
    return thaw_rows(table, image->trees.nodes[1], counts);
}

tensord_status replay_thaw(struct server *server, const struct image *image, struct reader state,
                           struct service **service) {
    struct replay *replay = replay_new(server);
    if (!replay) return FAIL_NOMEM();
    *service = &replay->service;
    TRY(read_settings(&state, &replay->settings));
    TRY(read_limits(&state, &replay->limits));
    TRY(read_rules(&state, &replay->rules));
    replay->key = read_uint(&state);
    replay->drawn = read_uint(&state);
    replay->credit = read_double(&state);
    replay->has_episodes = read_bool(&state);
    int64_t counts[3] = {0};
    read_ints(&state, 2, counts);
    replay->sampled = counts[0] & (MAX_ELEMENTS - 1);
    replay->stale_updates = counts[1] & (MAX_ELEMENTS - 1);
    bool is_sized = !skip_nil(&state);
    if (is_sized) read_ints(&state, 3, counts);
    struct reader layout = is_sized ? read_list(&state) : (struct reader){0};
    state.failed |= !is_sized && !skip_nil(&state);
    replay->on_gpu = image->awaits_gpu;
    replay->gpu = image->gpu;
    state.failed |= !isfinite(replay->credit) || image->trees.count != 2 * is_sized;
    TRY(read_end(&state, "replay buffer"));
    TRY(replay_check_options(replay));
    return is_sized ? thaw_table(replay, image, counts, layout) : TENSORD_OK;
}
