// Strides, key tables and versions of a tree.
#include <stdio.h>
#include <string.h>

#include "tensor/edit.h"
#include "tests/c/harness.h"

static int64_t offset_of(const struct layout *layout, int64_t position) {
    int64_t offset = 0;
    for (int dim = layout->ndim - 1; dim >= 0; position /= layout->shape[dim--])
        offset += position % layout->shape[dim] * layout->strides[dim];
    return offset;
}

static bool same_offsets(const struct layout *a, const struct layout *b) {
    for (int64_t at = 0; at < shape_numel(a->ndim, a->shape); at++)
        if (offset_of(a, at) != offset_of(b, at)) return false;
    return true;
}

static void a_reshape_is_a_view_exactly_when_strides_allow(void **state) {
    (void)state;
    int views = 0;
    enum { ROUNDS = 20000 };
    for (int round = 0; round < ROUNDS; round++) {
        struct layout old = {.ndim = 4};
        for (int64_t dim = 3, stride = 1; dim >= 0; stride *= old.shape[dim--]) {
            old.shape[dim] = 1 + random_below(4);
            stride += !random_below(4);
            old.strides[dim] = random_below(10) ? stride : 0;
        }
        // The only strides that could work are the offsets of the first step in each dimension.
        struct layout only = {.ndim = 3};
        int64_t numel = shape_numel(old.ndim, old.shape);
        for (int64_t dim = 2, inner = 1; dim >= 0; inner *= only.shape[dim--]) {
            do only.shape[dim] = dim ? 1 + random_below(numel / inner) : numel / inner;
            while (numel / inner % only.shape[dim]);
            only.strides[dim] = offset_of(&old, inner);
        }
        struct layout new = old;
        tensord_status status =
            layout_view(&new, &(struct view){VIEW_RESHAPE, 0, 4, 3, .values = only.shape});
        assert_int_equal(status, same_offsets(&old, &only) ? TENSORD_OK : STATUS_DEFER);
        assert_true(same_offsets(&old, &new));
        views += !status;
    }
    assert_in_range(views, ROUNDS / 10, ROUNDS - ROUNDS / 10);
}

static void key_tables_keep_order_and_leave_shared_ones_alone(void **state) {
    (void)state;
    enum { NAMES = 200 };
    int order[NAMES];
    int count = 0;
    AUTO_KEYS struct keys *keys = NULL;
    for (int round = 0; round < 5000; round++) {
        char name[16];
        int number = (int)random_below(NAMES);
        size_t length = (size_t)sprintf(name, "key%d", number);
        int expected = count - 1;
        while (expected >= 0 && order[expected] != number) expected--;
        assert_int_equal(keys_find(keys, name, length), expected);

        AUTO_KEYS struct keys *shared = round % 3 ? NULL : keys_ref(keys);
        assert_ok(expected < 0 ? keys_append(&keys, name, length) : keys_remove(&keys, expected));
        if (expected < 0) order[count++] = number;
        else
            memmove(order + expected, order + expected + 1,
                    (size_t)(--count - expected) * sizeof *order);
        assert_int_equal(keys_count(keys), count);
        if (shared) assert_int_equal(keys_find(shared, name, length), expected);
    }
}

static void an_edit_never_shows_in_an_earlier_version(void **state) {
    (void)state;
    const char *inner[] = {"a", "b", NULL};
    const char *other[] = {"a", "c", NULL};
    AUTO_NODE struct node *tree = NULL;
    AUTO_NODE struct node *leaf = NULL;
    assert_ok(dict_new(1, (int64_t[]){2}, NULL, &tree));
    assert_ok(leaf_zeros(TENSORD_INT8, TENSORD_CPU, &(struct shape){2, {2, 3}}, &leaf));
    assert_ok(tree_set(&tree, inner, leaf));

    AUTO_NODE struct node *earlier = node_ref(tree);
    assert_ok(tree_rename(&tree, inner, other));
    assert_ok(tree_set(&tree, inner, tree)); // which holds its old self, and so no cycle
    assert_ptr_equal(tree_peek(earlier, inner), leaf);
    assert_null(tree_peek(earlier, other));
    assert_ptr_equal(tree_peek(tree, (const char *[]){"a", "b", "a", "c", NULL}), leaf);
    assert_int_equal(node_weight(tree).leaves, 2);
    assert_ok(tree_delete(&tree, inner));
    assert_int_equal(node_weight(tree).depth, 2);
}

static struct weight checked_weight(const struct node *node) {
    if (is_leaf(node)) return node_weight(node);
    struct weight sum = {.entries = 1};
    for (int at = 0; at < node->count; at++) {
        assert_ptr_equal(dict_find(node, branch_key(node, at)), node->children[at]);
        struct weight child = checked_weight(node->children[at]);
        sum.leaves += child.leaves;
        sum.entries += child.entries;
        sum.devices |= child.devices;
        if (child.depth >= sum.depth) sum.depth = child.depth + 1;
    }
    struct weight kept = node_weight(node);
    assert_int_equal(kept.leaves, sum.leaves);
    assert_int_equal(kept.entries, sum.entries);
    assert_int_equal(kept.depth, sum.depth);
    assert_int_equal(kept.devices, sum.devices);
    return sum;
}

static void edits_in_place_keep_the_weights_true(void **state) {
    (void)state;
    static const char *const names[] = {"a", "b", "c", "d", "e"};
    AUTO_NODE struct node *tree = NULL;
    assert_ok(dict_new(0, NULL, NULL, &tree));
    for (int round = 0; round < 20000; round++) {
        const char *key[5] = {0};
        for (int64_t at = random_below(4); at >= 0; at--) key[at] = names[random_below(5)];
        AUTO_NODE struct node *leaf = NULL;
        assert_ok(leaf_zeros(TENSORD_INT8, (int)random_below(3), &(struct shape){0}, &leaf));
        AUTO_NODE struct node *earlier = round % 5 ? NULL : node_ref(tree);
        const char *const renamed[] = {names[random_below(5)], NULL};
        tensord_status status = random_below(2)   ? tree_set(&tree, key, leaf)
                                : random_below(4) ? tree_delete(&tree, key)
                                                  : tree_rename(&tree, key, renamed);
        assert_true(!status || status == TENSORD_E_KEY);
        checked_weight(tree);
        if (earlier) checked_weight(earlier);
    }
}

static void messages_escape_control_characters_and_stay_whole(void **state) {
    (void)state;
    assert_string_equal(QUOTED("a\n\x1b\"\xc2\x9b\xc3\xa9"), "\"a\\x0a\\x1b\\x22\\x9b\xc3\xa9\"");
    char long_key[1001] = {0};
    for (size_t at = 0; at < 1000; at++) long_key[at] = "\xc3\xa9"[at % 2];
    assert_non_null(strstr(QUOTED(long_key), "\xc3\xa9...\""));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_reshape_is_a_view_exactly_when_strides_allow),
        TEST(key_tables_keep_order_and_leave_shared_ones_alone),
        TEST(an_edit_never_shows_in_an_earlier_version),
        TEST(edits_in_place_keep_the_weights_true),
        TEST(messages_escape_control_characters_and_stay_whole),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
