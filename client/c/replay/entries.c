#include "client/c/replay/entries.h"

#include "client/c/local.h"
#include "client/c/rows.h"
#include "shm/convert.h"

enum { FLAG_ROLES = ROLE_DONE | ROLE_TERMINATED | ROLE_TRUNCATED };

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

// Adds the field's roles to those of the rows in which it is set.
static void note_roles(const struct column *column, unsigned roles, int64_t first, int64_t count,
                       uint8_t *restrict set) {
    const char *values = column->data + first * column->step;
    if (column->dtype == TENSORD_BOOL && column->length == 1)
        for (int64_t at = 0; at < count; at++) set[at] |= values[at] ? (uint8_t)roles : 0;
    else
        for (int64_t at = 0; at < count; at++)
            set[at] |= any_is_set(column, values + at * column->step) ? (uint8_t)roles : 0;
}

void packer_flag_rows(const struct packer *packer, int64_t first, int64_t count, uint8_t *flags) {
    const struct packing *packing = packer->packing;
    memset(flags, 0, (size_t)count);
    for (int at = 0; packing->has_done && at < packing->field_count; at++)
        if (packing->fields[at].roles & FLAG_ROLES && packing->fields[at].bytes)
            note_roles(&packer->columns[at], packing->fields[at].roles, first, count, flags);
    uint8_t telling = packing->has_terminated ? ROLE_TERMINATED : ROLE_TRUNCATED;
    uint8_t if_terminal = telling & ROLE_TERMINATED;
    for (int64_t at = 0; at < count; at++) {
        uint8_t ending = ENTRY_ENDS | ((flags[at] & telling) == if_terminal ? ENTRY_TERMINAL : 0);
        flags[at] = ENTRY_ROW | (flags[at] & ROLE_DONE ? ending : 0);
    }
}

// By way of the leaf's own dtype, so that a sum is that of the rewards as they are stored.
void packer_note_rewards(const struct packer *packer, int64_t row, struct entry *entry) {
    const struct packing *packing = packer->packing;
    if (!packing->reward_count) return;
    const struct column *column = &packer->columns[packing->reward - packing->fields];
    const char *values = column->data + row * column->step;
    tensord_dtype stored = packing->reward->model->dtype;
    double *rewards = (double *)(entry + 1);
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

void packer_pack(struct packer *packer, int64_t first, int64_t count, char *entries) {
    const struct packing *packing = packer->packing;
    int64_t step = packer->geometry.entry_bytes;
    if (!packer->on_gpu) packer_lay_out(packer, first, count, entries + packer->geometry.row, step);
    for (int64_t at = 0; at < count && (packing->reward_count || packing->frame_count); at++) {
        struct entry *entry = (struct entry *)(entries + at * step);
        if (!(entry->flags & ENTRY_ROW)) continue;
        packer_note_rewards(packer, first + at, entry);
        if (packing->frame_count) pack_frames(packer, first + at, entry);
    }
}
