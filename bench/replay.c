// Adding to a full replay buffer, and sampling from one. Rows go in in order, round after round, so
// an id says which one a row is.
#include "bench/bench_c.h"

struct buffer {
    tensord_value *value;
    tensord_replay *replay;
    tensord_writer *writer;
    bool is_prioritized;
};

static const tensord_sample_options sampling = {GATHER_ROWS, .beta = 0.4};

static void add_row(const struct workload *w, tensord_writer *writer, int64_t row) {
    tensord_array leaves[MAX_LEAVES];
    for (size_t leaf = 0; leaf < w->leaves; leaf++) {
        const struct column *c = &w->columns[leaf];
        leaves[leaf] = (tensord_array){c->data + (size_t)row * c->row_bytes, c->dtype, c->ndim - 1,
                                       c->shape + 1};
    }
    check(tensord_writer_add_leaves(writer, leaves, w->leaves, NULL, NULL));
}

static void use_sample(const struct epochs *e, bool verifies, struct output *out) {
    const struct buffer *buffer = e->context;
    int64_t rows[GATHER_ROWS];
    double priorities[GATHER_ROWS];
    tensord_array ids;
    check(tensord_extra(out->one, "ids", &ids));
    for (int i = 0; verifies && i < GATHER_ROWS; i++)
        rows[i] = ((const int64_t *)ids.data)[i] % (e->steps * GATHER_ROWS);
    use(e->w, verifies ? &(struct input){rows, GATHER_ROWS, 1} : NULL, out);
    if (buffer->is_prioritized) {
        for (int i = 0; i < GATHER_ROWS; i++) priorities[i] = (double)(random_bits() >> 54) / 1024;
        tensord_array values = {priorities, TENSORD_FLOAT64, 1, ids.shape};
        check(tensord_replay_prioritize(buffer->replay, &ids, &values));
    }
    tensord_array_release(&ids);
}

static void sample_epoch(const struct epochs *e, bool verifies) {
    const struct buffer *buffer = e->context;
    struct output out;
    for (int64_t step = 0; step < e->steps; step++) {
        check(tensord_replay_sample(buffer->replay, &sampling, &out.one));
        use_sample(e, verifies, &out);
    }
}

static void stream_epoch(const struct epochs *e, bool verifies) {
    const struct buffer *buffer = e->context;
    tensord_stream *stream = NULL;
    struct output out;
    check(tensord_replay_batches(buffer->replay, &sampling, &stream));
    for (int64_t step = 0; step < e->steps; step++) {
        check(tensord_next(stream, &out.one));
        use_sample(e, verifies, &out);
    }
    tensord_stream_free(stream);
}

// The daemon answers only once it has taken every row in.
static void add_epoch(const struct epochs *e, bool verifies) {
    const struct buffer *buffer = e->context;
    tensord_replay_stats stats;
    for (int64_t row = 0; row < e->steps * GATHER_ROWS; row++) add_row(e->w, buffer->writer, row);
    check(tensord_replay_get_stats(buffer->replay, &stats));
    if (verifies) sample_epoch(e, true);
}

static void open_full(const struct epochs *e, tensord_sampler sampler, struct buffer *buffer) {
    tensord_replay_options options = TENSORD_REPLAY_OPTIONS;
    options.settings.capacity = e->steps * GATHER_ROWS;
    options.settings.sampler = sampler;
    buffer->is_prioritized = sampler == TENSORD_SAMPLE_PRIORITIZED;
    check(tensord_take(e->w->stored, &TENSORD_AT(0), 1, &options.like));
    check(tensord_replay_new(e->w->store, NULL, &options, &buffer->value));
    tensord_free(options.like);
    check(tensord_replay_open(buffer->value, &buffer->replay));
    check(tensord_writer_open(buffer->replay, 0, &buffer->writer));
    add_epoch(e, false);
}

static void close_buffer(const struct buffer *buffer) {
    tensord_writer_close(buffer->writer);
    tensord_replay_close(buffer->replay);
    tensord_free(buffer->value);
}

void measure_replay(const struct workload *w, struct input *in) {
    struct buffer buffer;
    struct epochs e = {w, w->rows / GATHER_ROWS, in->starts, &buffer};
    open_full(&e, TENSORD_SAMPLE_UNIFORM, &buffer);
    for (int64_t row = 0; row < w->rows; row++) in->starts[row] = row;
    measure_epochs("replay: add 256 rows, one at a time", &e, add_epoch);
    draw_runs(w, in, w->rows, 1);
    measure_epochs("replay: sample 256 rows", &e, sample_epoch);
    measure_epochs("replay: batches of 256", &e, stream_epoch);
    close_buffer(&buffer);

    open_full(&e, TENSORD_SAMPLE_PRIORITIZED, &buffer);
    measure_epochs("replay: prioritized sample and update, 256", &e, sample_epoch);
    close_buffer(&buffer);
}
