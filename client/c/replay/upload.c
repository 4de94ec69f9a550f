// Writes rows to cells on a GPU that nobody reads yet. The entries are committed only afterwards.
#include "client/c/local.h"
#include "client/c/replay/writer.h"
#include "tensor/view.h"

static bool is_new(const tensord_writer *writer, const struct entry *entry, int frame) {
    const frame_code *codes =
        (const frame_code *)((const char *)entry + writer->packer.geometry.codes);
    return entry->flags & ENTRY_ROW && codes[frame] == FRAME_NEW;
}

struct upload {
    tensord_writer *writer;
    int64_t count;
    struct stock stock;
    int64_t *cells[MAX_FRAMES + 1]; // by group; before each list comes the cell that pads
    void *stream;
};

static void upload_free(struct upload *upload) { stock_free(&upload->stock); }

static tensord_status reserve_cells(struct upload *upload) {
    const tensord_writer *writer = upload->writer;
    const struct packing *packing = writer->packer.packing;
    int64_t counts[MAX_FRAMES + 1] = {upload->count};
    for (int64_t at = 0; at < upload->count; at++)
        for (int frame = 0; frame < packing->frame_count; frame++)
            counts[frame_field(packing, frame)->group] +=
                is_new(writer, writer_entry(writer, at), frame);
    int64_t total = packing->group_count;
    for (int group = 0; group < packing->group_count; group++) total += counts[group];
    TRY(stock_ask(writer, counts, &upload->stock));
    if (upload->stock.count != total) return FAIL(TENSORD_E_PROTOCOL, "a reply lacks addresses");
    int64_t *next = upload->stock.addresses;
    for (int group = 0; group < packing->group_count; next += 1 + counts[group++])
        upload->cells[group] = next + 1;
    return TENSORD_OK;
}

static tensord_status send_bytes(const struct upload *upload, int64_t address, const char *bytes,
                                 int64_t length) {
    return gpu_copy(upload->stock.memory.device, upload->stream, true,
                    upload->stock.memory.base + address * CELL_UNIT, bytes, length);
}

// The daemon cannot write there, so each writer does before its first row.
static tensord_status send_zeros(const struct upload *upload) {
    const struct packing *packing = upload->writer->packer.packing;
    for (int group = 0; group < packing->group_count; group++) {
        AUTO_FREE char *zeros = calloc(1, (size_t)packing->widths[group]);
        if (!zeros) return FAIL_NOMEM();
        TRY(send_bytes(upload, upload->cells[group][-1], zeros, packing->widths[group]));
    }
    upload->writer->has_zeroed = true;
    return TENSORD_OK;
}

static tensord_status send_frames(struct upload *upload) {
    const tensord_writer *writer = upload->writer;
    const struct packing *packing = writer->packer.packing;
    if (!writer->has_zeroed) TRY(send_zeros(upload));
    for (int64_t at = 0; at < upload->count; at++) {
        const struct entry *entry = writer_entry(writer, at);
        const char *bytes = (const char *)entry + writer->packer.geometry.frames;
        for (int frame = 0; frame < packing->frame_count; frame++) {
            if (!is_new(writer, entry, frame)) continue;
            int group = frame_field(packing, frame)->group;
            TRY(send_bytes(upload, *upload->cells[group]++, bytes, packing->widths[group]));
            bytes += packing->widths[group];
        }
    }
    return TENSORD_OK;
}

// One row of steps at a time where there are two dimensions, since their strides may not merge.
static tensord_status plan_field(const struct upload *upload, const struct field *field,
                                 const tensord_array *leaf, int ndim, int64_t first,
                                 struct node_list *kept, struct plan *plan) {
    static const int64_t one = 1;
    int64_t width = ndim ? leaf->shape[ndim - 1] : 1;
    for (int64_t done = 0, length = 0; done < upload->count; done += length) {
        int64_t start = (first + done) % width;
        length = width - start < upload->count - done ? width - start : upload->count - done;
        AUTO_NODE struct node *rows = NULL;
        TRY(leaf_of(leaf, &rows));
        if (!ndim)
            TRY(tree_narrow(&rows, &(struct view){VIEW_RESHAPE, .count = 1, .values = &one}));
        if (ndim == 2)
            TRY(tree_narrow(&rows, &(struct view){VIEW_SELECT, .start = (first + done) / width}));
        TRY(tree_narrow(&rows,
                        &(struct view){VIEW_SLICE, .start = start, .length = length, .step = 1}));
        TRY(node_list_add(kept, node_ref(rows)));
        TRY(packing_scatter(field, upload->stock.memory, upload->cells[0] + done, rows, plan));
    }
    return TENSORD_OK;
}

tensord_status writer_upload(tensord_writer *writer, const tensord_array *leaves, int ndim,
                             int64_t first, int64_t count) {
    tensord_store *store = writer->replay->store;
    const struct packing *packing = writer->packer.packing;
    CLEANUP(upload_free) struct upload upload = {writer, count};
    AUTO_LIST struct node_list kept = {0};
    AUTO_PLAN struct plan plan = local_plan(store);
    TRY(reserve_cells(&upload));
    for (int at = 0; at < packing->field_count; at++)
        if (!packing->fields[at].depth)
            TRY(plan_field(&upload, &packing->fields[at], &leaves[at], ndim, first, &kept, &plan));
    TRY(local_place(store, &plan, true));
    TRY(local_run(store, &plan, false));
    upload.stream = runtime_stream(upload.stock.memory.device);
    void *paused = runtime_pause();
    tensord_status status = send_frames(&upload);
    tensord_status finished = gpu_finish_stream(upload.stock.memory.device, upload.stream);
    runtime_resume(paused);
    return status ? status : finished;
}
