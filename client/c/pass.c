// One pass of a loader, as a stream. The rows are chosen here, and the daemon gathers most.
#include "client/c/blocks.h"
#include "client/c/derive.h"
#include "client/c/intake.h"
#include "client/c/loader.h"
#include "shm/parallel.h"
#include "tensor/edit.h"

struct pass {
    tensord_stream stream;
    tensord_loader *loader;
    uint64_t number;
    tensord_position position; // after the batches that have been taken
    tensord_value *source;
    struct moment tree; // the source's, kept by the daemon
    tensord_maker maker;
    bool has_unbatched; // entries, which a gather shares with its source
    int word_count;
    uint16_t words[BOARD_WORDS]; // of the board, which count the writes to the source
};

static void advance(const struct pass *pass, tensord_position *position) {
    position->rows +=
        sharing_next(&pass->loader->sharing, position->length, position->rows, position->step);
    position->step++;
}

static tensord_status choose_rows(const struct pass *pass, const tensord_position *position,
                                  struct node **extras, struct node **ids) {
    const tensord_loader *loader = pass->loader;
    int64_t rows = sharing_next(&loader->sharing, position->length, position->rows, position->step);
    int64_t start = sharing_start(&loader->sharing, rows, loader->rank);
    int64_t count = sharing_start(&loader->sharing, rows, loader->rank + 1) - start;
    TRY(extras_add(extras, "ids", TENSORD_INT64, &(struct shape){1, {count}}, ids));
    loader_rows(loader, position, position->rows + start, count, (int64_t *)(*ids)->data);
    return TENSORD_OK;
}

static tensord_status order_batch(tensord_stream *stream, int ahead, struct order *order) {
    struct pass *pass = (struct pass *)stream;
    tensord_position position = pass->position;
    while (ahead--) advance(pass, &position);
    struct node *ids = NULL;
    TRY(choose_rows(pass, &position, &order->extras, &ids));
    tensord_array rows = array_of(ids);
    if (pass->maker.order)
        return pass->maker.order(pass->maker.context, order->serial, pass->source, &rows,
                                 &position);
    if (order->is_own || on_gpu(pass->tree.node)) return TENSORD_OK;
    AUTO_INDEX struct own_index own;
    TRY(own_index_init(&own, &(tensord_index){TENSORD_INDEX_ARRAY, .array = rows}, 1));
    TRY(index_ready(stream->store, &own.index));
    TRY(derive_request(stream->store, &pass->tree, 1,
                       &(struct step){STEP_INDEX, .index = own.index}, order->staging,
                       &order->call));
    return call_start(order->call);
}

// A batch is a root of its own, whatever the maker's value is part of.
static tensord_status collect_made(struct pass *pass, const struct order *order, bool waits,
                                   tensord_value **batch) {
    AUTO_VALUE tensord_value *made = NULL;
    AUTO_MOMENT struct moment tree = {0};
    TRY(pass->maker.collect(pass->maker.context, order->serial, waits, &made));
    if (!made) return waits ? FAIL(TENSORD_E_VALUE, "the maker gave no batch") : TENSORD_OK;
    enum intake how = pass->maker.hands_over ? INTAKE_SHARE : INTAKE_PASS;
    TRY(intake_value(pass->stream.store, how, made, &tree));
    TRY(check_branch(tree.node));
    return value_new(pass->stream.store, node_take(&tree.node), batch);
}

static tensord_status collect_rows(struct pass *pass, struct order *order, bool waits,
                                   tensord_value **batch) {
    if (!order->call) {
        tensord_index rows = {TENSORD_INDEX_ARRAY, .array = array_of(order->extras->children[0])};
        return tensord_take(pass->source, &rows, 1, batch);
    }
    bool is_there = false;
    TRY(order_finish(order, waits, &is_there));
    return is_there ? derive_result(order->call, pass->tree.node, batch) : TENSORD_OK;
}

static bool picks_unbatched(struct node *leaf, const void *context) {
    (void)context;
    return is_unbatched(leaf);
}

static tensord_status collect_batch(tensord_stream *stream, struct order *order, bool waits,
                                    tensord_value **batch) {
    struct pass *pass = (struct pass *)stream;
    if (pass->maker.collect) return collect_made(pass, order, waits, batch);
    if (!pass->has_unbatched) return collect_rows(pass, order, waits, batch);
    AUTO_VALUE tensord_value *rows = NULL;
    TRY(collect_rows(pass, order, waits, &rows));
    if (!rows) return TENSORD_OK;
    AUTO_NODE struct node *tree = node_ref(rows->node);
    TRY(tree_edit_leaves(&tree, picks_unbatched, clone_leaves, stream->store));
    return value_new(stream->store, node_take(&tree), batch);
}

static uint64_t count_writes(tensord_stream *stream) {
    const struct pass *pass = (struct pass *)stream;
    const _Atomic uint64_t *board = stream->store->board;
    uint64_t writes = 0;
    for (int at = 0; at < pass->word_count; at++) writes += board[pass->words[at]];
    return writes;
}

static void report(struct pass *pass, tensord_position position, bool has_begun) {
    tensord_loader *loader = pass->loader;
    values_lock();
    if (loader->current == pass->number) {
        loader->position = position;
        loader->has_begun = has_begun;
    }
    values_unlock();
}

static void note_taken(tensord_stream *stream) {
    struct pass *pass = (struct pass *)stream;
    advance(pass, &pass->position);
    report(pass, pass->position, true);
}

static void note_ended(tensord_stream *stream) {
    struct pass *pass = (struct pass *)stream;
    report(pass, loader_next_epoch(pass->loader, &pass->position), false);
}

// One rank that looks at a first batch must not end up an epoch ahead of the others. A program that
// takes every batch that way must still get on, so two looks in a row do count.
static void note_left(const struct pass *pass) {
    tensord_loader *loader = pass->loader;
    values_lock();
    int64_t taken = pass->position.step - loader->start.step;
    bool has_peers = loader->sharing.world_size > 1 || loader->sharing.pace;
    if (pass->number && loader->current == pass->number && pass->stream.left)
        loader->was_peek = !taken || (taken == 1 && has_peers && !loader->follows_peek);
    values_unlock();
}

static void pass_destroy(tensord_stream *stream) {
    struct pass *pass = (struct pass *)stream;
    note_left(pass);
    moment_free(&pass->tree);
    tensord_free(pass->source);
    tensord_loader_free(pass->loader);
    free(pass);
}

static const struct stream_kind pass_kind = {order_batch, collect_batch, count_writes,
                                             note_taken,  note_ended,    pass_destroy};

struct survey {
    tensord_store *store;
    int64_t batch_bytes, share; // the source is `share` times as large as a batch
    bool is_watched[BOARD_WORDS];
};

static tensord_status survey_leaf(struct node *leaf, void *context) {
    struct survey *survey = context;
    const struct held_block *block = block_in(survey->store, leaf->storage);
    if (!block) return TENSORD_OK;
    survey->is_watched[block->board_word - BOARD_WORDS] = true;
    if (survey->batch_bytes < MAX_ELEMENTS)
        survey->batch_bytes += leaf_bytes(leaf) / (is_unbatched(leaf) ? 1 : survey->share);
    return TENSORD_OK;
}

static tensord_status note_unbatched(struct node *leaf, void *pass) {
    ((struct pass *)pass)->has_unbatched |= is_unbatched(leaf);
    return TENSORD_OK;
}

// Writes on a GPU are not counted, but gathers there are launched without waiting anyway.
static tensord_status prepare_to_work_ahead(struct pass *pass) {
    tensord_store *store = pass->stream.store;
    pass->tree.node = node_ref(pass->source->node);
    tree_visit(pass->tree.node, note_unbatched, pass);
    if (on_gpu(pass->tree.node)) return TENSORD_OK;
    TRY(board_ensure(store));
    TRY(blocks_publish(store, pass->tree.node)); // so that the daemon sees every write
    TRY(moment_keep(store, &pass->tree));
    int64_t share = pass->tree.node->shape[0] / pass->loader->sharing.batch_size;
    struct survey survey = {store, .share = share ? share : 1};
    tree_visit(pass->tree.node, survey_leaf, &survey);
    for (int at = 0; at < BOARD_WORDS; at++)
        if (survey.is_watched[at]) pass->words[pass->word_count++] = (uint16_t)(BOARD_WORDS + at);
    int ahead = pass->maker.order ? pass->maker.ahead : stream_depth(survey.batch_bytes);
    pass->stream.most_ahead = ahead < 0 ? 0 : ahead < MAX_AHEAD ? ahead : MAX_AHEAD;
    pass->stream.ahead = pass->stream.most_ahead;
    const struct destination *to = &pass->stream.destination;
    pass->stream.helps =
        !pass->maker.order && survey.batch_bytes < DAEMON_SHARES_FROM && !to->moves && !to->pins;
    pass->stream.reuses_staging = !pass->maker.order;
    return TENSORD_OK;
}

// With the values' lock held.
static tensord_status take_position(struct pass *pass) {
    tensord_loader *loader = pass->loader;
    int64_t length = pass->tree.node->shape[0];
    pass->position = loader->position;
    if (loader->was_peek) pass->position = loader->start;
    else if (loader->has_begun) pass->position = loader_next_epoch(loader, &loader->position);
    if (pass->position.rows < 0 && pass->position.length != length) pass->position.rows = 0;
    TRY(loader_steps(loader, &pass->position, length, &pass->stream.left));
    pass->position.length = length;
    pass->number = ++loader->current;
    loader->start = loader->position = pass->position;
    loader->follows_peek = loader->was_peek;
    loader->was_peek = false;
    loader->has_begun = true;
    return TENSORD_OK;
}

tensord_status tensord_loader_pass(tensord_loader *loader, const tensord_maker *maker,
                                   tensord_stream **stream) {
    struct pass *pass = calloc(1, sizeof *pass);
    if (!pass) return FAIL_NOMEM();
    pass->stream.kind = &pass_kind;
    pass->stream.store = store_use(loader->store);
    pass->stream.destination = loader->destination;
    pass->loader = loader;
    loader->refs++;
    if (maker) pass->maker = *maker;
    tensord_status status = loader_source(loader, &pass->source);
    if (!status) status = prepare_to_work_ahead(pass);
    values_lock();
    if (!status) status = take_position(pass);
    values_unlock();
    if (status) tensord_stream_free(&pass->stream);
    else *stream = &pass->stream;
    return status;
}
