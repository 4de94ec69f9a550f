// The base of tensord.ReplayBuffer.
#include "native.h"

PyTypeObject *replay_type;

// Each is `(kind, key, base, frames)`, where a key may be None. `*rules` is one block.
static bool parse_rules(PyObject *tuple, void **rules, size_t *count) {
    *count = (size_t)PyTuple_Size(tuple);
    tensord_key_rule *list = *rules = PyMem_Calloc(*count, sizeof *list + 2 * sizeof(struct key));
    if (!list) return PyErr_NoMemory();
    struct key *keys = (struct key *)(list + *count);
    for (size_t at = 0; at < *count; at++, keys += 2) {
        int kind = 0;
        PyObject *names[2];
        if (!PyArg_ParseTuple(PyTuple_GetItem(tuple, (Py_ssize_t)at), "iOOL", &kind, &names[0],
                              &names[1], &list[at].frames) ||
            (names[0] != Py_None && !parse_key(names[0], &keys[0])) ||
            (names[1] != Py_None && !parse_key(names[1], &keys[1])))
            return false;
        list[at] = (tensord_key_rule){(tensord_rule_kind)kind, keys[0].parts, keys[1].parts,
                                      list[at].frames};
    }
    return true;
}

static bool parse_seed(PyObject *object, uint64_t *number, const uint64_t **seed) {
    if (object == Py_None) return true;
    *number = PyLong_AsUnsignedLongLongMask(object);
    *seed = number;
    return !PyErr_Occurred();
}

PyObject *store_replay(Store *self, PyObject *arguments) {
    PyObject *objects[4]; // the name, `like`, the rules and the seed
    int choices[3];
    tensord_replay_options options = {0};
    tensord_replay_settings *settings = &options.settings;
    if (!PyArg_ParseTuple(arguments, "O(LiiLLddd)(LdL)OO!Oip", &objects[0], &settings->capacity,
                          &choices[0], &choices[1], &settings->max_samples, &settings->n_step,
                          &settings->alpha, &settings->eps, &settings->gamma,
                          &options.limits.min_size, &options.limits.samples_per_insert,
                          &options.limits.lead, &objects[1], &PyTuple_Type, &objects[2],
                          &objects[3], &options.device, &choices[2]))
        return NULL;
    settings->sampler = (tensord_sampler)choices[0];
    settings->remover = (tensord_remover)choices[1];
    options.exist_ok = choices[2];
    const char *name = NULL;
    uint64_t seed = 0;
    AUTO_OBJECT Keeper keeper = NULL;
    AUTO_VALUE tensord_value *like = NULL;
    AUTO_BLOCK void *rules = NULL;
    if (!parse_optional_name(objects[0], &name) ||
        (objects[1] != Py_None &&
         !parse_data(objects[1], Py_None, self->framework, &keeper, &like)) ||
        !parse_rules(objects[2], &rules, &options.rule_count) ||
        !parse_seed(objects[3], &seed, &options.seed))
        return NULL;
    options.like = like;
    options.rules = rules;
    tensord_value *value = NULL;
    tensord_status status = tensord_replay_new(self->store, name, &options, &value);
    return handle_result(home_of(self), status, value);
}

struct sampling {
    tensord_sample_options options;
    uint64_t seed;
    double timeout;
};

static bool parse_sampling(PyObject *arguments, struct sampling *sampling) {
    tensord_sample_options *options = &sampling->options;
    PyObject *seed = NULL;
    int flags[3] = {0};
    *sampling = (struct sampling){0};
    if (!PyArg_ParseTuple(arguments, "LLpdO|ppid", &options->batch_size, &options->length,
                          &flags[0], &options->beta, &seed, &flags[1], &flags[2], &options->device,
                          &sampling->timeout))
        return false;
    options->pad = flags[0];
    options->moves = flags[1];
    options->pins = flags[2];
    return parse_seed(seed, &sampling->seed, &options->seed);
}

static PyObject *sampled(Service *self, PyObject *arguments, bool tells_odds) {
    struct sampling sampling;
    if (!parse_sampling(arguments, &sampling)) return NULL;
    sampling.options.tells_odds = tells_odds;
    tensord_value *batch = NULL;
    tensord_status status = tensord_replay_sample(self->replay, &sampling.options, &batch);
    return handle_result(self->home, status, batch);
}

static PyObject *sample_method(Service *self, PyObject *arguments) {
    return sampled(self, arguments, false);
}

static PyObject *sample_with_odds_method(Service *self, PyObject *arguments) {
    return sampled(self, arguments, true);
}

static PyObject *batches_method(Service *self, PyObject *arguments) {
    struct sampling sampling;
    if (!parse_sampling(arguments, &sampling)) return NULL;
    AUTO_OBJECT PyObject *made = (PyObject *)stream_blank(self->home, sampling.timeout);
    Stream *stream = (Stream *)made;
    if (!stream) return NULL;
    stream->beta = sampling.options.beta;
    return succeeded(tensord_replay_batches(self->replay, &sampling.options, &stream->stream))
               ? Py_NewRef(made)
               : NULL;
}

static PyObject *prioritize_method(Service *self, PyObject *arguments) {
    PyObject *objects[2];
    AUTO_OBJECT Keeper keeper = NULL;
    struct borrowed ids;
    struct borrowed priorities;
    if (!PyArg_ParseTuple(arguments, "OO", &objects[0], &objects[1]) ||
        !parse_array(objects[0], &keeper, &ids) || !parse_array(objects[1], &keeper, &priorities))
        return NULL;
    return none_if(tensord_replay_prioritize(self->replay, &ids.array, &priorities.array));
}

static PyObject *take_method(Service *self, PyObject *object) {
    AUTO_OBJECT Keeper keeper = NULL;
    struct borrowed ids;
    if (!parse_array(object, &keeper, &ids)) return NULL;
    tensord_value *rows = NULL;
    tensord_status status = tensord_replay_take(self->replay, &ids.array, &rows);
    return handle_result(self->home, status, rows);
}

static PyObject *rows_method(Service *self, PyObject *arguments) {
    long long first_id = 0;
    long long most = 0;
    if (!PyArg_ParseTuple(arguments, "LL", &first_id, &most)) return NULL;
    tensord_value *rows = NULL;
    tensord_status status = tensord_replay_rows(self->replay, first_id, most, &rows);
    return handle_result(self->home, status, rows);
}

static PyObject *limit_method(Service *self, PyObject *arguments) {
    tensord_replay_limits limits;
    if (!PyArg_ParseTuple(arguments, "LdL", &limits.min_size, &limits.samples_per_insert,
                          &limits.lead))
        return NULL;
    return none_if(tensord_replay_set_limits(self->replay, &limits));
}

static PyObject *empty_method(Service *self, PyObject *unused) {
    (void)unused;
    return none_if(tensord_replay_empty(self->replay));
}

static PyObject *stats_method(Service *self, PyObject *unused) {
    (void)unused;
    tensord_replay_stats stats;
    if (!succeeded(tensord_replay_get_stats(self->replay, &stats))) return NULL;
#define FORMAT(name) "sL"
#define PAIR(name) #name, stats.name,
    return Py_BuildValue("{" TENSORD_REPLAY_STATS(FORMAT) "sLsdsL}",
                         TENSORD_REPLAY_STATS(PAIR) "min_size", stats.limits.min_size,
                         "samples_per_insert", stats.limits.samples_per_insert, "lead",
                         stats.limits.lead);
}

static PyObject *settings_method(Service *self, PyObject *unused) {
    (void)unused;
    tensord_replay_settings settings;
    int device = 0;
    if (!succeeded(tensord_replay_describe(self->replay, &settings, &device))) return NULL;
#define SETTING(name) #name, settings.name
    return Py_BuildValue("{sLsisisLsLsdsdsdsi}", SETTING(capacity), SETTING(sampler),
                         SETTING(remover), SETTING(max_samples), SETTING(n_step), SETTING(alpha),
                         SETTING(eps), SETTING(gamma), "device", device);
}

#define ENTRY(name, flags) {"_" #name, METHOD(name##_method), flags, NULL}
static PyMethodDef methods[] = {
    ENTRY(sample, METH_VARARGS),
    ENTRY(batches, METH_VARARGS),
    ENTRY(prioritize, METH_VARARGS),
    ENTRY(take, METH_O),
    ENTRY(rows, METH_VARARGS),
    ENTRY(limit, METH_VARARGS),
    ENTRY(empty, METH_NOARGS),
    ENTRY(stats, METH_NOARGS),
    ENTRY(settings, METH_NOARGS),
    ENTRY(sample_with_odds, METH_VARARGS),
    {0},
};

PyType_Spec replay_spec = {"tensord._native.Replay", sizeof(Service), 0, SERVICE_FLAGS,
                           (PyType_Slot[]){{Py_tp_methods, methods}, {0}}};
