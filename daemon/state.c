// When names are saved: in rounds, and once more at the end.
#include "daemon/state.h"

#include <inttypes.h>
#include <unistd.h>

#include "daemon/state_files.h"

static void report(struct server *server, const struct record *record, const char *message) {
    server->state.failed_saves++;
    log_error("cannot save %s in %s: %s", QUOTED(record->name), QUOTED(server->state.path),
              message);
}

// A file that stays would bring a deleted name back at the next start.
static void report_folder(struct state *state) {
    state->failed_saves++;
    log_error("cannot bring %s up to date: %s", QUOTED(state->path), error_message());
}

static void end_round(struct state *state) {
    for (int at = 0; at < state->unnamed.count && state->failed_saves == state->failed_before; at++)
        if (unlinkat(state->folder, state->unnamed.entries[at]->d_name, 0) && errno != ENOENT) {
            error_set_errno("cannot remove %s", state->unnamed.entries[at]->d_name);
            report_folder(state);
        }
    state->last_round_failed = state->failed_saves != state->failed_before;
    state->rounds_ended = state->rounds_begun;
}

// A round saves one record at a time, each in two tasks, so that writers do not wait for the disk.

static void continue_round(struct server *server);

static tensord_status run_write(struct task *task, int64_t allowance, struct runner *runner) {
    (void)allowance;
    return keeping_write(task->server, task->work, runner);
}

static tensord_status run_commit(struct task *task, int64_t allowance, struct runner *runner) {
    (void)allowance, (void)runner;
    return keeping_commit(task->work);
}

static tensord_status finish_commit(struct task *task, struct request *request) {
    (void)request;
    keeping_succeeded(task->work);
    return TENSORD_OK;
}

static void release_keeping(struct task *task) {
    struct keeping *keeping = task->work;
    bool goes_on = keeping->record; // or else a second task has taken it over
    if (task->status) report(task->server, keeping->record, task_failure(task));
    keeping_free(keeping);
    if (goes_on) continue_round(task->server);
}

static tensord_status finish_write(struct task *task, struct request *request) {
    (void)request;
    static const struct task_kind kind = {run_commit, finish_commit, release_keeping,
                                          .uses_files = true};
    struct keeping *keeping = task->work;
    struct task *second = task_new(task->server, &kind, sizeof *keeping);
    if (!second) {
        report(task->server, keeping->record, "out of heap memory");
        return TENSORD_OK;
    }
    if (keeping->file.fd >= 0) keeping->record->kept_digest = 0; // unknown until it is committed
    frozen_release(&keeping->frozen, NULL);
    *(struct keeping *)second->work = *keeping;
    *keeping = (struct keeping){.file = NO_REPLACEMENT};
    task_submit(second, TENSORD_OK);
    return TENSORD_OK;
}

static void save_next(uv_timer_t *timer);

static void continue_round(struct server *server) {
    uv_timer_start(&server->state.timer, save_next, 0, 0);
}

static void add_to_round(struct record *record, void *context) {
    struct state *state = context;
    state->round[state->round_left++] = record_ref(record);
}

static void begin_round(struct server *server) {
    struct state *state = &server->state;
    while (state->round_left) record_unref(state->round[--state->round_left]);
    state->rounds_begun++;
    state->failed_before = state->failed_saves;
    if (state_files_list_unnamed(server, &state->unnamed)) report_folder(state);
    free(state->round);
    if ((state->round = calloc((size_t)server->catalog.count + 1, sizeof(struct record *)))) {
        catalog_each(&server->catalog, add_to_round, state);
    } else {
        error_set("out of heap memory");
        report_folder(state);
    }
}

static void start_round(uv_timer_t *timer) {
    begin_round(timer->loop->data);
    save_next(timer);
}

static void await_round(struct server *server) {
    struct state *state = &server->state;
    uint64_t seconds =
        state->wanted_round > state->rounds_ended ? 0 : (uint64_t)server->options.save_seconds;
    uv_timer_start(&state->timer, start_round, 1000 * seconds, 0);
}

uint64_t state_hurry(struct server *server) {
    struct state *state = &server->state;
    state->wanted_round = state->rounds_begun + 1;
    if (state->rounds_ended == state->rounds_begun) await_round(server);
    return state->wanted_round;
}

// A name that has gone since the round began is saved all the same, since it may have been renamed.
static void save_next(uv_timer_t *timer) {
    static const struct task_kind kind = {run_write, finish_write, release_keeping,
                                          .uses_files = true};
    struct server *server = timer->loop->data;
    struct state *state = &server->state;
    struct task *task = state->round_left ? task_new(server, &kind, sizeof(struct keeping)) : NULL;
    if (!task) {
        if (state->round_left)
            report(server, state->round[state->round_left - 1], "out of heap memory");
        end_round(state);
        waitlist_stir(server, &state->waiting);
        await_round(server);
        return;
    }
    struct record *listed = state->round[--state->round_left];
    struct record *current = catalog_find(&server->catalog, listed->name);
    struct keeping *keeping = task->work;
    tensord_status status = keeping_begin(server, current ? current : listed, keeping);
    if (!status) status = task_read_image(task, &keeping->frozen.image);
    if (status && status != STATUS_DEFER) report(server, listed, error_message());
    record_unref(listed);
    task_submit(task, status);
}

static tensord_status keep_now(struct server *server, struct record *record) {
    CLEANUP(keeping_free) struct keeping keeping;
    tensord_status status = keeping_begin(server, record, &keeping);
    if (status == STATUS_DEFER)
        log_warning("%s is on a GPU, and so is not saved", QUOTED(record->name));
    if (status) return status == STATUS_DEFER ? TENSORD_OK : status;
    TRY(keeping_write(server, &keeping, &transient_threads));
    return keeping_commit(&keeping);
}

static tensord_status save_all(struct server *server) {
    struct state *state = &server->state;
    int64_t failures = 0;
    begin_round(server);
    while (state->round_left) {
        struct record *record = state->round[--state->round_left];
        tensord_status status = keep_now(server, record);
        if (status) report(server, record, error_message());
        failures += status != TENSORD_OK;
        record_unref(record);
    }
    end_round(state);
    if (!state->last_round_failed) return TENSORD_OK;
    if (!failures) return FAIL(TENSORD_E_SYSTEM, "its state folder is not up to date");
    return FAIL(TENSORD_E_SYSTEM, "%" PRId64 " of %" PRId64 " names could not be saved", failures,
                server->catalog.count);
}

tensord_status state_close(struct server *server) {
    struct state *state = &server->state;
    tensord_status status = state->path ? save_all(server) : TENSORD_OK;
    free(state->round);
    listing_free(&state->unnamed);
    if (state->folder >= 0) close(state->folder);
    return status;
}

tensord_status state_open(struct server *server) {
    const char *path = server->options.state_dir;
    if (!path) return TENSORD_OK;
    tensord_status status = state_files_load(server, path);
    if (status) return FAIL(status, "the state folder %s: %s", QUOTED(path), error_message());
    server->state.path = path;
    uv_timer_init(&server->loop, &server->state.timer);
    await_round(server);
    return TENSORD_OK;
}
