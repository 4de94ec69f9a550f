// Each C call that reshapes, splits or rekeys a value. The Python tests compare the planners with
// tensordict at large; these pin down what the C arguments mean.
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <tensord.h>

#include "tests/c/harness.h"

static tensord_store *store;
static tensord_value *grid; // batch size [2, 3]: "id" counts from 0, and ("next", "id") from 10
#define ID TENSORD_KEY("id")
#define NEXT TENSORD_KEY("next")
#define NEXT_ID TENSORD_KEY("next", "id")
#define LIST(...) (int64_t[]){__VA_ARGS__}, sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)

static int set_up(void **state) {
    int64_t ids[2][6] = {{0, 1, 2, 3, 4, 5}, {10, 11, 12, 13, 14, 15}};
    int64_t shape[] = {2, 3};
    tensord_value *data = NULL;
    remember_resources(state);
    assert_ok(tensord_launch(NULL, &store));
    assert_ok(tensord_new(2, shape, &data));
    assert_ok(tensord_set_array(data, ID, &(tensord_array){ids[0], TENSORD_INT64, 2, shape}));
    assert_ok(tensord_set_array(data, NEXT_ID, &(tensord_array){ids[1], TENSORD_INT64, 2, shape}));
    assert_ok(tensord_copy_in(store, data, &grid));
    tensord_free(data);
    return 0;
}

static int tear_down(void **state) {
    tensord_free(grid);
    await_empty(store);
    tensord_close(store);
    return compare_resources(state);
}

static void print_elements(FILE *out, const tensord_array *leaf, int dim, const int64_t *first) {
    if (dim == leaf->ndim) fprintf(out, " %" PRId64, *first);
    for (int64_t at = 0; dim < leaf->ndim && at < leaf->shape[dim]; at++)
        print_elements(out, leaf, dim + 1, first + at * leaf->strides[dim]);
}

// Whether it lies in the grid's own "id", the batch size, and the elements of "id".
static void print_value(FILE *out, tensord_value *value) {
    tensord_info info;
    tensord_array ids;
    tensord_array source;
    assert_ok(tensord_describe(value, NULL, &info));
    assert_ok(tensord_leaf(value, ID, &ids));
    assert_ok(tensord_leaf(grid, ID, &source));
    bool is_view = (uintptr_t)ids.data - (uintptr_t)source.data < 6 * sizeof(int64_t);
    fprintf(out, "%s %s", is_view ? "view" : "apart", SHAPE(info.ndim, info.shape));
    print_elements(out, &ids, 0, ids.data);
    tensord_array_release(&ids);
    tensord_array_release(&source);
}

static void print_keys(FILE *out, tensord_value *value) {
    tensord_entries entries;
    assert_ok(tensord_entries_open(value, &entries));
    for (int at = 0; at < entries.count; at++) {
        const char *key = tensord_entries_key(&entries, at);
        fprintf(out, "%s%s", at ? " " : "", key);
        if (tensord_entries_kind(&entries, at) == TENSORD_LEAF) continue;
        tensord_value *nested = NULL;
        assert_ok(tensord_entry(value, TENSORD_KEY(key), &nested));
        fputs("{", out);
        print_keys(out, nested);
        fputs("}", out);
        tensord_free(nested);
    }
    tensord_entries_close(&entries);
}

// Valid until the next call.
static const char *printed(void (*print)(FILE *, tensord_value *), tensord_value *const *values,
                           size_t count) {
    static char text[256];
    FILE *out = fmemopen(text, sizeof text, "w");
    assert_non_null(out);
    for (size_t at = 0; at < count; at++) {
        fputs(at ? " | " : "", out);
        print(out, values[at]);
    }
    fclose(out);
    return text;
}

#define assert_prints(print, value, expected)                                                      \
    assert_string_equal(printed(print, &(value), 1), expected)

#define assert_gives(print, expected, function, ...)                                               \
    do {                                                                                           \
        tensord_value *result = NULL;                                                              \
        assert_ok(function(__VA_ARGS__, &result));                                                 \
        assert_prints(print, result, expected);                                                    \
        tensord_free(result);                                                                      \
    } while (0)
#define assert_value(...) assert_gives(print_value, __VA_ARGS__)
#define assert_keys(...) assert_gives(print_keys, __VA_ARGS__)

#define assert_parts(expected, function, ...)                                                      \
    do {                                                                                           \
        tensord_parts parts;                                                                       \
        assert_ok(function(__VA_ARGS__, &parts));                                                  \
        assert_string_equal(printed(print_value, parts.values, parts.count), expected);            \
        tensord_parts_free(&parts);                                                                \
    } while (0)

static void shapes_change_by_views(void **state) {
    (void)state;
    assert_value("view [3, 2] 0 1 2 3 4 5", tensord_reshape, grid, LIST(3, -1));
    assert_value("view [6] 0 1 2 3 4 5", tensord_view, grid, LIST(6));
    assert_value("view [3, 2] 0 3 1 4 2 5", tensord_permute, grid, LIST(1, 0));
    assert_value("view [3, 2] 0 3 1 4 2 5", tensord_transpose, grid, -1, 0);
    assert_value("view [2, 1, 3] 0 1 2 3 4 5", tensord_unsqueeze, grid, 1);
    assert_value("view [2, 3, 1] 0 1 2 3 4 5", tensord_unflatten, grid, 1, LIST(3, 1));
    assert_value("view [2, 3] 0 1 2 3 4 5", tensord_contiguous, grid);

    tensord_value *padded = NULL;
    assert_ok(tensord_view(grid, LIST(1, 6, 1), &padded));
    assert_value("view [6] 0 1 2 3 4 5", tensord_squeeze, padded, NULL, 0);
    assert_value("view [1, 6] 0 1 2 3 4 5", tensord_squeeze, padded, LIST(-1));
    assert_value("view [1, 6] 0 1 2 3 4 5", tensord_flatten, padded, 1, 2);
    assert_value("view [1, 6, 2] 0 0 1 1 2 2 3 3 4 4 5 5", tensord_expand, padded, LIST(1, -1, 2));
    tensord_free(padded);
}

static void what_strides_cannot_express_is_copied_or_refused(void **state) {
    (void)state;
    tensord_value *turned = NULL;
    tensord_value *unset = NULL;
    tensord_array columns = {(int64_t[]){2, 0}, TENSORD_INT64, 2, (int64_t[]){2, 1}};
    assert_ok(tensord_transpose(grid, 0, 1, &turned));
    assert_value("apart [6] 0 3 1 4 2 5", tensord_reshape, turned, LIST(-1));
    assert_value("apart [3, 2] 0 3 1 4 2 5", tensord_contiguous, turned);
    assert_value("apart [2, 1] 2 3", tensord_gather, grid, 1, &columns);
    assert_value("apart [2, 2, 3] 0 1 2 0 1 2 3 4 5 3 4 5", tensord_maybe_dense_stack,
                 ((tensord_value *[]){grid, grid}), 2, 1);
    assert_fails(tensord_view(turned, LIST(6), &unset), TENSORD_E_MISMATCH, "use reshape");
    assert_fails(tensord_reshape(grid, LIST(4), &unset), TENSORD_E_MISMATCH, "[4]");
    assert_fails(tensord_permute(grid, LIST(0, 0), &unset), TENSORD_E_VALUE, "no permutation");
    assert_fails(tensord_expand(grid, LIST(4, 3), &unset), TENSORD_E_MISMATCH, "[4, 3]");
    assert_null(unset);
    tensord_free(turned);
}

static void splits_give_views(void **state) {
    (void)state;
    tensord_value *flat = NULL;
    tensord_parts unset = {0};
    assert_ok(tensord_flatten(grid, 0, -1, &flat));
    assert_parts("view [2] 0 1 | view [2] 2 3 | view [2] 4 5", tensord_chunk, flat, 4, 0);
    assert_parts("view [2] 0 1 | view [2] 2 3 | view [1] 4 | view [1] 5", tensord_tensor_split,
                 flat, 4, 0);
    assert_parts("view [2, 1] 0 3 | view [2, 2] 1 2 4 5", tensord_split_with_sizes, grid,
                 LIST(1, 2), 1);
    assert_parts("view [2, 2] 0 1 3 4 | view [2, 1] 2 5", tensord_tensor_split_at, grid, LIST(2),
                 -1);
    assert_parts("view [2] 0 3 | view [2] 1 4 | view [2] 2 5", tensord_unbind, grid, 1);
    assert_fails(tensord_chunk(grid, 0, 0, &unset), TENSORD_E_VALUE, "must be positive");
    assert_fails(tensord_split_with_sizes(grid, LIST(1, 1), 1, &unset), TENSORD_E_MISMATCH,
                 "add up to 3");
    assert_null(unset.values);
    tensord_free(flat);
}

static void new_key_trees_leave_their_source_alone(void **state) {
    (void)state;
    tensord_key keys[] = {NEXT_ID, TENSORD_KEY("absent")};
    tensord_value *flat = NULL;
    assert_keys("next{id}", tensord_select, grid, keys, 2, false);
    assert_keys("id next{}", tensord_exclude, grid, keys, 2);
    assert_fails(tensord_select(grid, keys, 2, true, &flat), TENSORD_E_KEY, "\"absent\"");
    assert_ok(tensord_flatten_keys(grid, "::", &flat));
    assert_prints(print_keys, flat, "id next::id");
    assert_prints(print_value, flat, "view [2, 3] 0 1 2 3 4 5");
    assert_keys("id next{id}", tensord_unflatten_keys, flat, "::");
    assert_prints(print_keys, grid, "id next{id}");
    tensord_free(flat);
}

static void edits_change_the_value_itself(void **state) {
    (void)state;
    tensord_value *edited = NULL;
    tensord_value *next = NULL;
    assert_ok(tensord_exclude(grid, (tensord_key[]){NEXT}, 1, &edited));
    assert_ok(tensord_entry(grid, NEXT, &next));
    assert_true(tensord_follow_parent(next) && !tensord_follow_parent(edited));
    assert_ok(tensord_update(edited, next, TENSORD_SET_DEFAULT));
    assert_prints(print_value, edited, "view [2, 3] 0 1 2 3 4 5");
    assert_ok(tensord_update(edited, next, TENSORD_SET_REPLACE));
    assert_prints(print_value, edited, "apart [2, 3] 10 11 12 13 14 15");
    assert_ok(tensord_replace(edited, grid));
    assert_prints(print_keys, edited, "id next{id}");

    assert_fails(tensord_set_batch_size(edited, 1, (int64_t[]){3}), TENSORD_E_MISMATCH, "[3]");
    assert_ok(tensord_set_batch_size(edited, 0, NULL));
    assert_prints(print_value, edited, "view [] 0 1 2 3 4 5");
    assert_ok(tensord_auto_batch_size(edited, 1));
    assert_prints(print_value, edited, "view [2] 0 1 2 3 4 5");
    tensord_free(next);
    tensord_free(edited);
}

static void a_row_is_written_only_if_it_has_every_key(void **state) {
    (void)state;
    tensord_value *row = NULL;
    assert_ok(tensord_take(grid, &TENSORD_AT(1), 1, &row));
    assert_ok(tensord_write_row(grid, 0, row));
    assert_prints(print_value, grid, "view [2, 3] 3 4 5 3 4 5");
    assert_ok(tensord_remove(row, NEXT));
    assert_fails(tensord_write_row(grid, 0, row), TENSORD_E_KEY, "lacks key \"next\"");
    tensord_free(row);
}

static void entries_stay_as_they_were_opened(void **state) {
    (void)state;
    tensord_entries before;
    tensord_entries after;
    tensord_array ids;
    assert_ok(tensord_entries_open(grid, &before));
    assert_true(tensord_entries_are_current(&before, grid));
    assert_ok(tensord_remove(grid, ID));
    assert_false(tensord_entries_are_current(&before, grid));
    assert_ok(tensord_entries_open(grid, &after));
    assert_int_equal(tensord_entries_follow(&before, 0, &after), -1);
    assert_int_equal(tensord_entries_follow(&before, 1, &after), 0);
    tensord_entries_close(&after);

    tensord_entries whole = tensord_entries_share(&before);
    tensord_entries keys = tensord_entries_share_keys(&before);
    tensord_entries_close(&before);
    assert_false(tensord_entries_leaf(&whole, 1, &ids));
    assert_true(tensord_entries_leaf(&whole, 0, &ids));
    tensord_entries_close(&whole);
    assert_int_equal(tensord_entries_find(&keys, "next door", 4), 1);
    tensord_entries_close(&keys);

    tensord_array shared = tensord_array_share(&ids);
    tensord_array_release(&ids);
    assert_true(tensord_owns(store, &shared));
    assert_int_equal(((int64_t *)shared.data)[5], 5);
    assert_string_equal(tensord_dtype_name(shared.dtype), "int64");
    assert_int_equal(tensord_dtype_size(shared.dtype), 8);
    tensord_array_release(&shared);
}

#define WITH_GRID(function) cmocka_unit_test_setup_teardown(function, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        WITH_GRID(shapes_change_by_views),
        WITH_GRID(what_strides_cannot_express_is_copied_or_refused),
        WITH_GRID(splits_give_views),
        WITH_GRID(new_key_trees_leave_their_source_alone),
        WITH_GRID(edits_change_the_value_itself),
        WITH_GRID(a_row_is_written_only_if_it_has_every_key),
        WITH_GRID(entries_stay_as_they_were_opened),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
