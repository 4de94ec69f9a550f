#include "client/c/replay/entries.h"

#include "client/c/local.h"
#include "client/c/rows.h"
#include "shm/convert.h"

enum { FLAG_ROLES = ROLE_DONE | ROLE_TERMINATED | ROLE_TRUNCATED, ROLE_SHIFT = 8 };

tensord_status packer_init(struct packer *packer, const struct packing *packing, bool on_gpu,
                           int64_t environments) {
    size_t frames = (size_t)packing->frame_count + 1;
    *packer = (struct packer){packing,
                              ring_geometry_of(packing, on_gpu),
                              on_gpu,
                              calloc((size_t)packing->field_count, sizeof *packer->columns),
                              calloc(frames, sizeof *packer->frame_offsets),
                              .has_latest = calloc((size_t)environments, sizeof(bool)),
                              .likely = calloc(frames, sizeof *packer->likely),
                              .frames = calloc(2 * frames, sizeof *packer->frames)};
    if (!packer->columns || !packer->frame_offsets || !packer->has_latest || !packer->likely ||
        !packer->frames)
        return FAIL_NOMEM();
    for (int at = 0; at < packing->frame_count; at++)
        packer->frame_offsets[at + 1] =
            packer->frame_offsets[at] + frame_bytes(frame_field(packing, at));
    packer->latest_frames =
        calloc((size_t)environments, (size_t)packer->frame_offsets[frames - 1] + 1);
    return packer->latest_frames ? TENSORD_OK : FAIL_NOMEM();
}

void packer_free(struct packer *packer) {
    free(packer->columns);
    free(packer->frame_offsets);
    free(packer->latest_frames);
    free(packer->has_latest);
    free(packer->likely);
    free((void *)packer->frames);
    *packer = (struct packer){0};
}

tensord_status packer_read(struct packer *packer, tensord_store *store, const tensord_array *leaves,
                           struct arena *arena) {
    for (int at = 0; at < packer->packing->field_count; at++) {
        const struct field *field = &packer->packing->fields[at];
        const tensord_array *leaf = &leaves[at];
        const struct node *model = field->model;
        if (packer->on_gpu && !field->depth && !(field->roles & (FLAG_ROLES | ROLE_REWARD)))
            continue;
        struct column *column = &packer->columns[at];
        *column = (struct column){leaf->data, leaf->dtype,
                                  shape_numel(model->ndim - 1, model->shape + 1)};
        if (!array_is_plain(leaf) || (field->depth && leaf->dtype != model->dtype)) {
            char *copy = arena_take(arena, (size_t)shape_numel(leaf->ndim, leaf->shape) + 1,
                                    (size_t)dtype_size(model->dtype));
            if (!copy) return FAIL_NOMEM();
            TRY(local_read(store, leaf, model->dtype, copy));
            column->data = copy;
            column->dtype = model->dtype;
        }
        column->step = column->length * dtype_size(column->dtype);
    }
    return TENSORD_OK;
}

static bool any_is_set(const struct column *column, const char *values) {
    for (int64_t at = 0; at < column->length; at++) {
        char flag = values[at];
        if (column->dtype != TENSORD_BOOL)
            convert(TENSORD_BOOL, &flag, 0, column->dtype, values + at * dtype_size(column->dtype),
                    0, 1);
        if (flag) return true;
    }
    return false;
}

// By way of the leaf's own dtype, so that a sum is that of the rewards as they are stored.
static void note_rewards(const struct column *column, const char *values, tensord_dtype stored,
                         double *rewards) {
    for (int64_t at = 0; at < column->length; at++) {
        char value[sizeof(double)];
        convert(stored, value, 0, column->dtype, values + at * dtype_size(column->dtype), 0, 1);
        convert(TENSORD_FLOAT64, (char *)&rewards[at], 0, stored, value, 0, 1);
    }
}

// `frames` has the environment's latest frames, or NULLs, and then those of this row so far.
static bool is_same(const struct packer *packer, int frame, frame_code code) {
    const struct packing *packing = packer->packing;
    const struct field *field = frame_field(packing, frame);
    return code != FRAME_NEW && packer->frames[code - 1] &&
           frame_field(packing, (code - 1) % packing->frame_count)->group == field->group &&
           memcmp(packer->frames[code - 1], packer->frames[packing->frame_count + frame],
                  (size_t)frame_bytes(field)) == 0;
}

static frame_code find_frame(struct packer *packer, int frame) {
    frame_code likely = packer->likely[frame];
    if (is_same(packer, frame, likely)) return likely;
    frame_code code = (frame_code)(packer->packing->frame_count + frame);
    while (code != FRAME_NEW && (code == likely || !is_same(packer, frame, code))) code--;
    return packer->likely[frame] = code;
}

static void pack_frames(struct packer *packer, int64_t row, struct entry *entry) {
    const struct packing *packing = packer->packing;
    int count = packing->frame_count;
    char *latest = packer->latest_frames + entry->environment * packer->frame_offsets[count];
    for (int at = 0; at < count; at++) {
        const struct field *field = frame_field(packing, at);
        const struct column *column = &packer->columns[packing->frame_fields[at]];
        packer->frames[at] =
            packer->has_latest[entry->environment] ? latest + packer->frame_offsets[at] : NULL;
        packer->frames[count + at] =
            column->data + row * column->step + (at - field->offset) * frame_bytes(field);
    }
    frame_code *codes = (frame_code *)((char *)entry + packer->geometry.codes);
    char *fresh = (char *)entry + packer->geometry.frames;
    for (int at = 0; at < count; at++) {
        if ((codes[at] = find_frame(packer, at)) != FRAME_NEW) continue;
        memcpy(fresh, packer->frames[count + at], (size_t)frame_bytes(frame_field(packing, at)));
        fresh += packing->widths[frame_field(packing, at)->group];
    }
    for (int at = 0; at < count; at++)
        memcpy(latest + packer->frame_offsets[at], packer->frames[count + at],
               (size_t)frame_bytes(frame_field(packing, at)));
    packer->has_latest[entry->environment] = true;
}

static void pack_field(const struct packer *packer, int position, int64_t first, int64_t count,
                       char *entries) {
    const struct field *field = &packer->packing->fields[position];
    const struct column *column = &packer->columns[position];
    const char *values = column->data + first * column->step;
    int64_t step = packer->geometry.entry_bytes;
    char *to = entries + packer->geometry.row + field->offset;
    tensord_dtype dtype = field->model->dtype;
    if (column->dtype == dtype) kernel_copy(to, step, values, column->step, count, field->bytes);
    else if (column->length == 1)
        convert(dtype, to, step, column->dtype, values, column->step, count);
    else
        for (int64_t at = 0; at < count; at++)
            convert(dtype, to + at * step, dtype_size(dtype), column->dtype,
                    values + at * column->step, dtype_size(column->dtype), column->length);
}

// Gathers in each entry's flags, above its own, the roles of the fields that are set.
static void note_field(const struct packer *packer, int position, int64_t first, int64_t count,
                       char *entries) {
    const struct field *field = &packer->packing->fields[position];
    const struct column *column = &packer->columns[position];
    for (int64_t at = 0; at < count; at++) {
        struct entry *entry = (struct entry *)(entries + at * packer->geometry.entry_bytes);
        const char *values = column->data + (first + at) * column->step;
        if (field->roles & ROLE_REWARD)
            note_rewards(column, values, field->model->dtype, (double *)(entry + 1));
        else entry->flags |= any_is_set(column, values) * field->roles << ROLE_SHIFT;
    }
}

void packer_pack(struct packer *packer, int64_t first, int64_t count, char *entries) {
    const struct packing *packing = packer->packing;
    for (int at = 0; at < packing->field_count; at++) {
        const struct field *field = &packing->fields[at];
        if (!field->bytes) continue;
        if (!packer->on_gpu && !field->depth) pack_field(packer, at, first, count, entries);
        if (field->roles & (FLAG_ROLES | ROLE_REWARD))
            note_field(packer, at, first, count, entries);
    }
    for (int64_t at = 0; at < count; at++) {
        struct entry *entry = (struct entry *)(entries + at * packer->geometry.entry_bytes);
        unsigned set = entry->flags >> ROLE_SHIFT;
        entry->flags -= set << ROLE_SHIFT;
        if (!(entry->flags & ENTRY_ROW)) continue;
        bool is_terminal =
            packing->has_terminated ? set & ROLE_TERMINATED : !(set & ROLE_TRUNCATED);
        if (set & ROLE_DONE) entry->flags |= ENTRY_ENDS | (is_terminal ? ENTRY_TERMINAL : 0);
        if (packing->frame_count) pack_frames(packer, first + at, entry);
    }
}
