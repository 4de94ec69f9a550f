// Gets cells that a writer fills itself, so that its rows are copied once.
#include "client/c/replay/writer.h"

enum {
    LEAST_CALL_BYTES = 16 << 10, // less is cheaper through the ring
    // A round trip also puts the helper threads to sleep, so several calls share one.
    CALLS_ASKED_FOR = 8,
    LEAST_ASKED_BYTES = 4 << 20,
    MOST_ASKED_BYTES = 16 << 20,
    SHY_CALLS = 64,
};

void stock_free(struct stock *stock) {
    node_drop(&stock->extras);
    *stock = (struct stock){0};
}

tensord_status stock_ask(const tensord_writer *writer, const int64_t *counts, struct stock *stock) {
    AUTO_CALL struct call *call = NULL;
    AUTO_NODE struct node *extras = NULL;
    TRY(call_new(writer->replay->store, OP_CELLS, 2, &call));
    write_uint(&call->writer, writer->lease->id);
    write_ints(&call->writer, (size_t)writer->packer.packing->group_count, counts);
    TRY(call_run(&call));
    if (skip_nil(&call->value)) return TENSORD_OK;
    TRY(read_extras(&call->value, &call->blocks, &extras));
    TRY(extras_expect(extras, "addresses", -1));
    const struct node *addresses = dict_find(extras, "addresses");
    struct cell_memory memory;
    TRY(replay_translate(extras, addresses->shape[0], (int64_t *)addresses->data, &memory));
    *stock =
        (struct stock){node_take(&extras), memory, (int64_t *)addresses->data, addresses->shape[0]};
    return TENSORD_OK;
}

bool stock_pays(tensord_writer *writer, int64_t rows) {
    const struct packing *packing = writer->packer.packing;
    if (rows <= (LEAST_CALL_BYTES - 1) / packing->widths[0] || writer->packer.on_gpu ||
        packing->frame_count)
        return false;
    if (!writer->shy_calls) return true;
    writer->shy_calls--;
    return false;
}

static int64_t cells_to_ask(int64_t rows, int64_t width) {
    int64_t count = CALLS_ASKED_FOR * least(rows, MAX_LENT_AT_ONCE);
    if (count < LEAST_ASKED_BYTES / width) count = LEAST_ASKED_BYTES / width;
    count = least(least(count, MOST_ASKED_BYTES / width), MAX_LENT_AT_ONCE);
    return count ? count : 1;
}

// The ring needs nothing more, so a lack of anything is no failure.
tensord_status stock_refill(tensord_writer *writer, int64_t rows) {
    struct stock *stock = &writer->stock;
    if (stock->count) return TENSORD_OK;
    struct stock fresh = {0};
    int64_t count = cells_to_ask(rows, writer->packer.packing->widths[0]);
    tensord_status status = stock_ask(writer, &count, &fresh);
    if (!status) writer_note_heard(writer);
    stock_free(stock); // only now, so that the blocks stay mapped
    *stock = fresh;
    if (stock->count) { // the first is the cell that pads
        stock->addresses++;
        stock->count--;
    }
    if (!stock->count) writer->shy_calls = SHY_CALLS;
    bool is_lack = status == TENSORD_E_FULL || status == TENSORD_E_NOMEM ||
                   status == TENSORD_E_LIMIT || status == TENSORD_E_SYSTEM;
    return is_lack ? TENSORD_OK : status;
}
