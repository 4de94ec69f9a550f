#include "client/c/loader.h"

#include <inttypes.h>
#include <math.h>

#include "client/c/intake.h"
#include "tensor/random.h"

void tensord_loader_free(tensord_loader *loader) {
    if (!loader || --loader->refs) return;
    for (size_t at = 0; at < loader->key_count; at++) free((void *)loader->keys[at]);
    free(loader->keys);
    free(loader->name);
    pyramid_free(&loader->weights);
    tensord_free(loader->value);
    store_unref(loader->store);
    free(loader);
}

static void loader_drop(tensord_loader **loader) { tensord_loader_free(*loader); }

tensord_status loader_source(tensord_loader *loader, tensord_value **source) {
    AUTO_VALUE tensord_value *whole = loader->value ? value_ref(loader->value) : NULL;
    AUTO_MOMENT struct moment tree = {0};
    if (!whole) TRY(tensord_get(loader->store, loader->name, NULL, &whole));
    TRY(intake_value(loader->store, INTAKE_SHARE, whole, &tree));
    TRY(check_branch(tree.node));
    if (!tree.node->ndim)
        return FAIL(TENSORD_E_VALUE, "the source has no batch dimension to take rows from; store "
                                     "it with batch_size=[rows]");
    if (loader->keys) TRY(tree_keep(&tree.node, loader->keys, loader->key_count, true));
    return value_new(loader->store, node_take(&tree.node), source);
}

static tensord_status source_length(tensord_loader *loader, int64_t *length) {
    AUTO_VALUE tensord_value *source = NULL;
    TRY(loader_source(loader, &source));
    *length = source->node->shape[0];
    return TENSORD_OK;
}

// A run that resumes on more ranks than there are rows left takes them into the next epoch.
static bool must_carry(const tensord_loader *loader, const tensord_position *position) {
    return position->rows > 0 && !loader->sharing.drops_last &&
           position->length - position->rows < loader->sharing.world_size;
}

tensord_status loader_steps(const tensord_loader *loader, const tensord_position *position,
                            int64_t length, int64_t *steps) {
    if (loader->weights.memory && loader->weights.count != length)
        return FAIL(TENSORD_E_MISMATCH, "there are %" PRId64 " weights for %" PRId64 " rows",
                    loader->weights.count, length);
    if (position->rows && position->length != length)
        return FAIL(TENSORD_E_MISMATCH,
                    "the position is in an epoch of %" PRId64 " rows, and the source has %" PRId64,
                    position->length, length);
    if (loader->sharing.pace) {
        *steps = loader->sharing.pace - position->step;
        return sharing_check_pace(&loader->sharing, length);
    }
    int64_t left = must_carry(loader, position) ? 0 : length - position->rows;
    TRY(sharing_check(&loader->sharing, left));
    *steps = sharing_steps(&loader->sharing, left);
    return TENSORD_OK;
}

tensord_position loader_next_epoch(const tensord_loader *loader, const tensord_position *position) {
    int64_t first = must_carry(loader, position) ? position->rows - position->length : 0;
    return (tensord_position){position->seed, position->epoch + 1, 0, first, position->length};
}

void loader_rows(const tensord_loader *loader, const tensord_position *epoch, int64_t first,
                 int64_t count, int64_t *rows) {
    if (first < 0) {
        int64_t carried = -first < count ? -first : count;
        tensord_position before = *epoch;
        before.epoch--;
        loader_rows(loader, &before, epoch->length + first, carried, rows);
        loader_rows(loader, epoch, 0, count - carried, rows + carried);
        return;
    }
    uint64_t key = random_at(random_at(epoch->seed, 0), (uint64_t)epoch->epoch);
    if (loader->weights.memory) pyramid_draw(&loader->weights, key, (uint64_t)first, count, rows);
    else if (loader->shuffles) shuffled_rows(key, epoch->length, first, count, rows);
    else
        for (int64_t at = 0; at < count; at++) rows[at] = first + at;
}

static tensord_status take_weights(tensord_loader *loader, const tensord_array *weights) {
    if (weights->ndim != 1 || weights->dtype >= TENSORD_COMPLEX64)
        return FAIL(TENSORD_E_VALUE, "weights must be one real number for each row, not %s of %s",
                    tensord_dtype_name(weights->dtype), SHAPE(weights->ndim, weights->shape));
    int64_t count = weights->shape[0];
    TRY(pyramid_init(&loader->weights, count, true));
    double *values = loader->weights.levels[0];
    TRY(local_read(loader->store, weights, TENSORD_FLOAT64, values));
    double largest = 0;
    for (int64_t at = 0; at < count; at++) {
        if (!(values[at] >= 0 && values[at] < INFINITY))
            return FAIL(TENSORD_E_VALUE,
                        "weights must be finite and not negative; row %" PRId64 " has %g", at,
                        values[at]);
        if (values[at] > largest) largest = values[at];
    }
    if (count && largest == 0) return FAIL(TENSORD_E_VALUE, "the weights are all zero");
    for (int64_t at = 0; at < count; at++) values[at] /= largest; // so that no sum overflows
    pyramid_rebuild(&loader->weights);
    return TENSORD_OK;
}

static tensord_status take_keys(tensord_loader *loader, const tensord_key *keys, size_t count) {
    loader->keys = calloc(count + 1, sizeof *loader->keys);
    if (!loader->keys) return FAIL_NOMEM();
    for (; loader->key_count < count; loader->key_count++)
        if (!(loader->keys[loader->key_count] = key_copy(keys[loader->key_count])))
            return FAIL_NOMEM();
    return TENSORD_OK;
}

static tensord_status check_sharing(const struct sharing *sharing, int64_t rank) {
    if (sharing->world_size < 1 || rank < 0 || rank >= sharing->world_size)
        return FAIL(TENSORD_E_VALUE, "rank %" PRId64 " is outside a world of size %" PRId64, rank,
                    sharing->world_size);
    if (sharing->batch_size < 1 || sharing->batch_size > MAX_ELEMENTS / sharing->world_size)
        return FAIL(TENSORD_E_VALUE, "batch_size cannot be %" PRId64, sharing->batch_size);
    if (sharing->pace < 0) return FAIL(TENSORD_E_VALUE, "steps cannot be %" PRId64, sharing->pace);
    return TENSORD_OK;
}

tensord_status tensord_loader_new(tensord_store *store, const char *name, tensord_value *value,
                                  const tensord_loader_options *options, tensord_loader **loader) {
    if (!name && !(value && value->store))
        return FAIL(TENSORD_E_TYPE, "a loader's source is a name, or data that is in a store; "
                                    "from_dataset or put brings it there");
    CLEANUP(loader_drop) tensord_loader *made = malloc(sizeof *made);
    if (!made) return FAIL_NOMEM();
    *made = (tensord_loader){1,
                             store_ref(store),
                             name ? strdup(name) : NULL,
                             name ? NULL : value_ref(value),
                             .sharing = {options->batch_size,
                                         options->world_size ? options->world_size : 1,
                                         options->drop_last, options->steps},
                             .rank = options->rank,
                             .shuffles = options->shuffle,
                             .destination = {options->moves, options->pins, options->device},
                             .position = {options->seed}};
    if (name && !made->name) return FAIL_NOMEM();
    TRY(check_sharing(&made->sharing, made->rank));
    TRY(destination_check(&made->destination));
    if (options->keys) TRY(take_keys(made, options->keys, options->key_count));
    if (options->weights) TRY(take_weights(made, options->weights));
    int64_t steps = 0;
    TRY(tensord_loader_length(made, &steps));
    *loader = made;
    made = NULL;
    return TENSORD_OK;
}

tensord_status tensord_loader_length(tensord_loader *loader, int64_t *steps) {
    int64_t length = 0;
    TRY(source_length(loader, &length));
    return loader_steps(loader, &(tensord_position){0}, length, steps);
}

tensord_position tensord_loader_tell(tensord_loader *loader) {
    values_lock();
    tensord_position position = loader->position;
    values_unlock();
    return position;
}

// Shards differ in their rows, so only the step can be the same for all of them.
static tensord_status find_paced(tensord_loader *loader, tensord_position *position) {
    if (position->step < 0 || position->step > loader->sharing.pace)
        return FAIL(TENSORD_E_VALUE, "an epoch of %" PRId64 " steps has no step %" PRId64,
                    loader->sharing.pace, position->step);
    TRY(source_length(loader, &position->length));
    TRY(sharing_check_pace(&loader->sharing, position->length));
    position->rows = sharing_paced(&loader->sharing, position->length, position->step);
    return TENSORD_OK;
}

tensord_status tensord_loader_seek(tensord_loader *loader, const tensord_position *position) {
    tensord_position paced = *position;
    if (loader->sharing.pace) {
        TRY(find_paced(loader, &paced));
        position = &paced;
    }
    if (position->epoch < 0 || position->epoch > MAX_ELEMENTS || position->step < 0 ||
        position->step > MAX_ELEMENTS || position->length < 0 ||
        position->rows > position->length || position->rows < -position->length)
        return FAIL(TENSORD_E_VALUE,
                    "there is no row %" PRId64 " of %" PRId64 " at step %" PRId64
                    " of epoch %" PRId64,
                    position->rows, position->length, position->step, position->epoch);
    if (position->rows) {
        int64_t length = 0;
        int64_t steps = 0;
        TRY(source_length(loader, &length));
        TRY(loader_steps(loader, position, length, &steps));
    }
    values_lock();
    loader->position = *position;
    loader->has_begun = loader->was_peek = false;
    loader->current++;
    values_unlock();
    return TENSORD_OK;
}

tensord_status tensord_loader_set_epoch(tensord_loader *loader, int64_t epoch) {
    values_lock();
    bool is_there = (!loader->has_begun || loader->was_peek) && loader->position.epoch == epoch;
    tensord_position start = {loader->position.seed, epoch};
    values_unlock();
    return is_there ? TENSORD_OK : tensord_loader_seek(loader, &start);
}

tensord_status tensord_shuffle(uint64_t seed, bool undoes, int64_t length, int64_t count,
                               int64_t *numbers) {
    if (length > MAX_ELEMENTS)
        return FAIL(TENSORD_E_LIMIT, "%" PRId64 " rows are too many", length);
    for (int64_t at = 0; at < count; at++)
        if (numbers[at] < 0 || numbers[at] >= length)
            return FAIL(TENSORD_E_INDEX, "there is no row %" PRId64 " among %" PRId64, numbers[at],
                        length);
    if (count > 0)
        (undoes ? unshuffle_rows : shuffle_positions)(random_at(seed, 1), length, count, numbers);
    return TENSORD_OK;
}
