// Serves samples. Memory comes first and the draw last, so that a failure takes no rows.
#include <inttypes.h>

#include "daemon/replay/copying.h"
#include "daemon/replay/extras.h"
#include "tensor/random.h"

enum { MAX_ROWS = 1 << 30 };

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
    if (!table) return FAIL_EMPTY();
    if (table->length < replay->limits.min_size &&
        table_stays_below(table, replay->limits.min_size))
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
    TRY(copying_prepare(request->server, copying));
    if (!copying->may_go_ahead) TRY(copying_rehearse(request, task));
    if (rarities) drawing->rarities = (double *)rarities->data;
    uint64_t own_drawn = 0;
    if (sample->has_seed) {
        drawing->key = random_at(sample->seed, 0);
        drawing->drawn = &own_drawn;
    }
    draw(drawing, copying->scratch);
    drawing->drawn = NULL;
    copying_hand_over(copying);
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
    struct task *task = copying_task(sample->replay, drawing);
    if (!task) return FAIL_NOMEM();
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
