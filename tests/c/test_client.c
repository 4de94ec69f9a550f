// libtensord against a real daemon.
#include <pthread.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <tensord.h>
#include <unistd.h>

#include "proto/channel.h"
#include "tests/c/harness.h"

enum { ROWS = 1000, THREADS = 4 };

static tensord_store *store;
static tensord_value *stored; // {"id": [ROWS], "next": {"pair": [ROWS, 2]}}
#define ID TENSORD_KEY("id")
#define PAIR TENSORD_KEY("next", "pair")

static int set_up(void **state) {
    static int64_t ids[ROWS];
    static float pairs[ROWS][2];
    for (int row = 0; row < ROWS; row++) pairs[row][1] = (float)(ids[row] = row);
    remember_resources(state);
    tensord_value *data = NULL;
    assert_ok(tensord_launch(&(tensord_options){.memory = "256MiB"}, &store));
    assert_ok(tensord_new(1, (int64_t[]){ROWS}, &data));
    assert_ok(
        tensord_set_array(data, ID, &(tensord_array){ids, TENSORD_INT64, 1, (int64_t[]){ROWS}}));
    assert_ok(tensord_set_array(data, PAIR,
                                &(tensord_array){pairs, TENSORD_FLOAT32, 2, (int64_t[]){ROWS, 2}}));
    assert_ok(tensord_put(store, "data", data, &stored));
    tensord_free(data);
    return 0;
}

static int64_t used_bytes(void) {
    AUTO_FREE tensord_stats *stats = NULL;
    assert_ok(tensord_get_stats(store, &stats));
    return stats->used_bytes;
}

static int tear_down(void **state) {
    tensord_free(stored);
    assert_ok(tensord_delete(store, "data"));
    assert_int_equal(used_bytes(), 0);
    tensord_close(store);
    return compare_resources(state);
}

// Frees `value`, and returns whether both of its leaves hold these rows.
static bool holds_rows(tensord_value *value, const int64_t *rows, int64_t count) {
    tensord_value *flat = NULL;
    tensord_array ids = {0};
    tensord_array pairs = {0};
    bool same = !tensord_flatten(value, 0, -1, &flat) && !tensord_leaf(flat, ID, &ids) &&
                !tensord_leaf(flat, PAIR, &pairs) && ids.shape[0] == count;
    tensord_free(value);
    tensord_free(flat);
    for (int64_t at = 0; same && at < count; at++)
        same = ((int64_t *)ids.data)[at * ids.strides[0]] == rows[at] &&
               ((float *)pairs.data)[at * pairs.strides[0] + 1] == (float)rows[at];
    tensord_array_release(&ids);
    tensord_array_release(&pairs);
    return same;
}

#define assert_rows(value, ...)                                                                    \
    assert_true(holds_rows(value, (int64_t[]){__VA_ARGS__},                                        \
                           sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)))

static tensord_value *take(tensord_value *value, tensord_index index) {
    tensord_value *result = NULL;
    assert_ok(tensord_take(value, &index, 1, &result));
    return result;
}

static void index_mask_split_and_stack(void **state) {
    (void)state;
    int64_t rows[] = {7, -1, 7};
    bool mask[ROWS] = {[3] = true, [900] = true};
    assert_rows(take(stored, TENSORD_ROWS(rows, 3)), 7, 999, 7);
    assert_rows(take(stored, TENSORD_MASK(mask, ROWS)), 3, 900);
    assert_rows(take(stored, TENSORD_SLICE(-5, TENSORD_END, 2)), 995, 997, 999);
    assert_rows(take(stored, TENSORD_AT(4)), 4);

    tensord_value *head = take(stored, TENSORD_SLICE(0, 6, 1));
    tensord_value *joined = NULL;
    tensord_parts parts;
    assert_ok(tensord_split(head, 3, 0, &parts));
    assert_ok(tensord_stack(parts.values, parts.count, 1, &joined));
    assert_rows(joined, 0, 3, 1, 4, 2, 5);
    assert_ok(tensord_cat((tensord_value *[]){parts.values[1], parts.values[0]}, 2, 0, &joined));
    assert_rows(joined, 3, 4, 5, 0, 1, 2);
    assert_ok(tensord_lazy_stack(parts.values, parts.count, 0, &joined));
    assert_int_equal(tensord_kind_of(joined), TENSORD_LAZY_STACK);
    assert_rows(joined, 0, 1, 2, 3, 4, 5);
    tensord_parts_free(&parts);
    tensord_free(head);
}

static void failures_name_their_cause_and_set_nothing(void **state) {
    (void)state;
    int64_t before = used_bytes();
    int64_t rows[] = {ROWS};
    tensord_value *result = NULL;
    assert_fails(tensord_take(stored, &TENSORD_ROWS(rows, 1), 1, &result), TENSORD_E_INDEX,
                 "index 1000");
    assert_fails(tensord_get(store, "other", NULL, &result), TENSORD_E_KEY, "\"other\"");
    assert_fails(tensord_zeros(store, stored, 1, (int64_t[]){1 << 20}, TENSORD_CPU, &result),
                 TENSORD_E_FULL, "256.0 MiB");
    assert_fails(tensord_wrap(&(tensord_array){rows, 99}, &result), TENSORD_E_TYPE, "dtype 99");
    double timeout = tensord_set_timeout(0.01);
    assert_fails(tensord_get(store, "other", &(tensord_get_options){.wait = true}, &result),
                 TENSORD_E_TIMEOUT, "\"other\"");
    tensord_set_timeout(timeout);
    assert_null(result);
    assert_int_equal(used_bytes(), before);
}

static void assignment_and_key_edits_reach_other_connections(void **state) {
    (void)state;
    tensord_store *other = NULL;
    tensord_value *theirs = NULL;
    tensord_value *nested = NULL;
    assert_ok(tensord_connect(&(tensord_options){tensord_store_socket(store)}, &other));
    assert_ok(tensord_get(other, "data", NULL, &theirs));
    assert_ok(tensord_entry(theirs, TENSORD_KEY("next"), &nested));

    tensord_value *shifted = take(stored, TENSORD_SLICE(0, -1, 1));
    assert_ok(tensord_assign(stored, &TENSORD_SLICE(1, TENSORD_END, 1), 1, shifted));
    assert_rows(take(theirs, TENSORD_SLICE(0, 4, 1)), 0, 0, 1, 2);

    bool found = false;
    assert_ok(tensord_rename(stored, ID, TENSORD_KEY("next", "id"), true));
    assert_ok(tensord_has(nested, ID, &found));
    assert_true(found);
    assert_ok(tensord_remove(nested, ID));
    assert_ok(tensord_has(stored, TENSORD_KEY("next", "id"), &found));
    assert_false(found);

    AUTO_FREE void *ticket = NULL;
    size_t length = 0;
    tensord_value *arrived = NULL;
    assert_ok(tensord_ticket(shifted, &ticket, &length));
    tensord_free(shifted);
    assert_ok(tensord_redeem(other, ticket, length, &arrived));
    assert_rows(take(arrived, TENSORD_AT(5)), 4);
    tensord_free(arrived);
    tensord_free(nested);
    tensord_free(theirs);
    AUTO_FREE char **names = NULL;
    assert_ok(tensord_names(other, &names)); // which its releases come before
    assert_string_equal(names[0], "data");
    assert_null(names[1]);
    tensord_close(other);
}

static bool gathers_right(int64_t count) {
    AUTO_FREE int64_t *rows = malloc((size_t)count * sizeof *rows);
    for (int64_t at = 0; at < count; at++) rows[at] = random_below(ROWS);
    tensord_value *batch = NULL;
    return !tensord_take(stored, &TENSORD_ROWS(rows, count), 1, &batch) &&
           holds_rows(batch, rows, count);
}

static void *work(void *name) {
    tensord_value *ids = NULL;
    bool right = !tensord_entry(stored, ID, &ids);
    for (int round = 0; round < 200 && right; round++) {
        tensord_value *own = NULL;
        right = gathers_right(round % 40 ? 10 : 100000) &&
                !tensord_set(stored, TENSORD_KEY(name), ids, TENSORD_SET_REPLACE) &&
                !tensord_remove(stored, TENSORD_KEY(name)) && !tensord_clone(stored, &own) &&
                !tensord_assign_entry(own, ID, ids);
        tensord_free(own);
    }
    tensord_free(ids);
    return right ? name : NULL;
}

static void threads_share_a_store_and_a_handle(void **state) {
    (void)state;
    static char names[THREADS][2] = {"a", "b", "c", "d"};
    pthread_t threads[THREADS];
    for (int at = 0; at < THREADS; at++)
        assert_int_equal(pthread_create(&threads[at], NULL, work, names[at]), 0);
    for (int at = 0; at < THREADS; at++) {
        void *result = NULL;
        pthread_join(threads[at], &result);
        assert_ptr_equal(result, names[at]);
    }
}

static void a_forked_child_keeps_what_its_parent_frees(void **state) {
    (void)state;
    int64_t rows[] = {5, 6};
    tensord_value *batch = take(stored, TENSORD_ROWS(rows, 2));
    int go[2];
    assert_int_equal(pipe(go), 0);
    pid_t child = fork();
    close(go[child ? 0 : 1]);
    if (!child)
        _exit(
            !(read(go[0], &(char){0}, 1) == 0 && holds_rows(batch, rows, 2) && gathers_right(10)));
    tensord_free(batch);
    assert_true(gathers_right(2));
    close(go[1]);
    int status = 0;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    for (int clients = 2; clients > 1;) {
        AUTO_FREE tensord_stats *stats = NULL;
        assert_ok(tensord_get_stats(store, &stats));
        clients = (int)stats->client_count;
    }
}

static void arrays_outlive_the_store(void **state) {
    (void)state;
    tensord_store *brief = NULL;
    tensord_value *copy = NULL;
    tensord_value *clone = NULL;
    tensord_array ids;
    assert_ok(tensord_launch(NULL, &brief));
    assert_ok(tensord_copy_in(brief, stored, &copy));
    assert_ok(tensord_leaf(copy, ID, &ids));
    tensord_close(brief);
    assert_fails(tensord_clone(copy, &clone), TENSORD_E_DISCONNECTED, "closed");
    tensord_free(copy);
    assert_int_equal(((int64_t *)ids.data)[ROWS - 1], ROWS - 1);
    tensord_array_release(&ids);
}

static tensord_status load_head(void *loads, tensord_value **data) {
    ++*(int *)loads;
    return tensord_take(stored, &TENSORD_SLICE(0, 2, 1), 1, data);
}

static void a_name_is_loaded_once_for_each_tag(void **state) {
    (void)state;
    const char *tags[] = {"first", "first", "second"};
    uint64_t versions[3];
    int loads = 0;
    for (int at = 0; at < 3; at++) {
        tensord_value *head = NULL;
        assert_ok(tensord_get_or_create(store, "head", tags[at], load_head, &loads, &head));
        versions[at] = tensord_version(head);
        assert_rows(head, 0, 1);
    }
    assert_int_equal(loads, 2);
    assert_true(versions[0] == versions[1] && versions[1] < versions[2]);

    AUTO_FREE tensord_name_stats *listed = NULL;
    size_t count = 0;
    assert_ok(tensord_list(store, "data", &listed, &count));
    assert_int_equal(count, 1);
    assert_string_equal(listed->name, "head");
    assert_int_equal(listed->length, 2);
    assert_ok(tensord_delete(store, "head"));
}

static void writes_to_an_isolated_array_stay_private(void **state) {
    (void)state;
    tensord_value *readonly = NULL;
    tensord_array ids;
    assert_ok(tensord_get(store, "data", &(tensord_get_options){.readonly = true}, &readonly));
    assert_ok(tensord_leaf(readonly, ID, &ids));
    assert_ok(tensord_array_isolate(&ids));
    assert_int_equal(((int64_t *)ids.data)[7]++, 7);
    assert_rows(take(readonly, TENSORD_AT(7)), 7);
    tensord_array_release(&ids);
    tensord_free(readonly);
}

static void stopping_takes_force_while_data_is_unsaved(void **state) {
    (void)state;
    tensord_store *brief = NULL;
    bool found = false;
    assert_ok(tensord_launch(NULL, &brief));
    assert_true(tensord_store_started(brief));
    assert_int_not_equal(tensord_store_pid(brief), tensord_store_pid(store));
    assert_ok(tensord_put(brief, "unsaved", stored, NULL));
    assert_fails(tensord_stop(brief, false), TENSORD_E_VALUE, "\"unsaved\"");
    assert_ok(tensord_stop(brief, true));
    assert_fails(tensord_contains(brief, "unsaved", &found), TENSORD_E_DISCONNECTED, "has gone");
    tensord_shutdown(brief);
    assert_fails(tensord_contains(brief, "unsaved", &found), TENSORD_E_DISCONNECTED, "closed");
    tensord_close(brief);
}

static bool always(void) { return true; }

// The item is ready, so the daemon answers before the client would go to sleep.
static void a_get_that_need_not_wait_notices_an_interrupt(void **state) {
    (void)state;
    tensord_value *named = NULL;
    tensord_value *item = NULL;
    tensord_queue *queue = NULL;
    assert_ok(tensord_queue_new(store, NULL, NULL, &named));
    assert_ok(tensord_queue_open(named, &queue));
    for (int round = 0; round < 20; round++) {
        assert_ok(tensord_queue_put(queue, stored));
        tensord_set_hooks(&(tensord_hooks){.interrupted = always});
        tensord_status status = tensord_queue_get(queue, &item);
        tensord_set_hooks(&(tensord_hooks){0});
        assert_int_equal(status, TENSORD_E_INTERRUPTED);
        int64_t waiting = 0;
        assert_ok(tensord_queue_length(queue, &waiting));
        assert_int_equal(waiting, 1);
        assert_ok(tensord_queue_get(queue, &item));
        tensord_free(item);
    }
    tensord_queue_close(queue);
    tensord_free(named);
}

// Or a peer that keeps sending could fill the daemon's buffer many times over before it is paused.
static void one_read_from_a_socket_is_bounded(void **state) {
    (void)state;
    static const char bytes[4096] = {1};
    enum { BOUND = 256 << 10 };
    int pair[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair), 0);
    assert_int_equal(setsockopt(pair[0], SOL_SOCKET, SO_SNDBUF, &(int){2 * BOUND}, sizeof(int)), 0);
    size_t sent = 0;
    while (write(pair[0], bytes, sizeof bytes) > 0) sent += sizeof bytes;
    struct channel channel = {.socket = pair[1]};
    bool got = false;
    assert_true(buffer_reserve(&channel.socket_in, sent));
    assert_ok(channel_read_socket(&channel, &got));
    size_t length = buffer_length(&channel.socket_in);
    channel_close(&channel);
    close(pair[0]);
    if (sent <= BOUND) skip(); // the system keeps sockets smaller than it does by default
    assert_int_equal(length, BOUND);
}

#define WITH_STORE(function) cmocka_unit_test_setup_teardown(function, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        WITH_STORE(index_mask_split_and_stack),
        WITH_STORE(failures_name_their_cause_and_set_nothing),
        WITH_STORE(assignment_and_key_edits_reach_other_connections),
        WITH_STORE(threads_share_a_store_and_a_handle),
        WITH_STORE(a_forked_child_keeps_what_its_parent_frees),
        WITH_STORE(arrays_outlive_the_store),
        WITH_STORE(a_name_is_loaded_once_for_each_tag),
        WITH_STORE(writes_to_an_isolated_array_stay_private),
        WITH_STORE(stopping_takes_force_while_data_is_unsaved),
        WITH_STORE(a_get_that_need_not_wait_notices_an_interrupt),
        cmocka_unit_test(one_read_from_a_socket_is_bounded),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
