#include "tensor/lookup.h"

#include <stdio.h>
#include <string.h>

struct text text_key(tensord_key key) {
    if (key[0] && !key[1]) return text_quote(key[0]);
    struct text text = {"("};
    for (tensord_key part = key; *part; part++) {
        size_t used = strlen(text.chars);
        size_t room = sizeof text.chars - used - 1;
        if (snprintf(text.chars + used, room, "%s%s", part == key ? "" : ", ", QUOTED(*part)) >=
            (int)room)
            break;
    }
    text.chars[strlen(text.chars)] = ')';
    return text;
}

bool key_equals(tensord_key a, tensord_key b) {
    for (; *a && *b; a++, b++)
        if (strcmp(*a, *b) != 0) return false;
    return !*a && !*b;
}

struct node *tree_peek(struct node *tree, tensord_key key) {
    for (; tree && *key && tree->kind == TENSORD_DICT; key++) tree = dict_find(tree, *key);
    if (!tree || !*key) return tree;
    if (is_leaf(tree)) return NULL;
    struct node *entry = NULL;
    for (int at = tree->count - 1; at >= 0; at--) {
        entry = tree_peek(tree->children[at], key);
        if (!entry) break;
    }
    return entry;
}

tensord_status branch_keys(const struct node *branch, struct keys **keys) {
    const struct node *first = branch;
    while (is_lazy(first) && first->count) first = first->children[0];
    if (first == branch) {
        *keys = keys_ref(branch->keys);
        return TENSORD_OK;
    }
    *keys = NULL;
    for (int at = 0; at < first->count; at++) {
        const char *key[] = {branch_key(first, at), NULL};
        if (!tree_peek((struct node *)branch, key)) continue;
        tensord_status status = keys_append(keys, key[0], strlen(key[0]));
        if (status) {
            keys_unref(*keys);
            *keys = NULL;
            return status;
        }
    }
    return TENSORD_OK;
}

bool has_exclusive_keys(const struct node *branch, const struct keys *common) {
    if (!is_lazy(branch)) return branch->count != keys_count(common);
    for (int at = 0; at < branch->count; at++)
        if (has_exclusive_keys(branch->children[at], common)) return true;
    return false;
}

static tensord_status merge_info(tensord_info *info, const tensord_info *other) {
    if ((info->kind == TENSORD_LEAF) != (other->kind == TENSORD_LEAF) ||
        (info->flags ^ other->flags) & TENSORD_UNBATCHED)
        return FAIL(TENSORD_E_MISMATCH, "the members hold different kinds of entry");
    if (info->ndim != other->ndim)
        return FAIL(TENSORD_E_MISMATCH, "the members' shapes %s and %s cannot be stacked",
                    SHAPE(info->ndim, info->shape), SHAPE(other->ndim, other->shape));
    for (int dim = 0; dim < info->ndim; dim++)
        if (info->shape[dim] != other->shape[dim]) info->shape[dim] = -1;
    if (info->device != other->device) info->device = TENSORD_ANY_DEVICE;
    return dtype_promote(info->dtype, other->dtype, &info->dtype);
}

// The key is known to be there.
static tensord_status describe(const struct node *tree, tensord_key key, tensord_info *info) {
    if (!*key) {
        info->kind = tree->kind;
        info->device = sole_device(node_devices(tree));
        info->ndim = tree->ndim;
        for (int dim = 0; dim < tree->ndim; dim++) info->shape[dim] = tree->shape[dim];
        info->dtype = is_leaf(tree) ? tree->dtype : TENSORD_BOOL;
        info->flags = is_leaf(tree) ? tree->flags : 0;
        info->stack_dim = is_lazy(tree) ? tree->stack_dim : 0;
        return TENSORD_OK;
    }
    if (!is_lazy(tree)) {
        TRY_UNDER(*key, describe(dict_find(tree, *key), key + 1, info));
        return TENSORD_OK;
    }
    TRY(describe(tree->children[0], key, info));
    for (int at = 1; at < tree->count; at++) {
        tensord_info other;
        TRY(describe(tree->children[at], key, &other));
        TRY_UNDER(*key, merge_info(info, &other));
    }
    if (info->kind != TENSORD_LEAF) info->kind = TENSORD_LAZY_STACK;
    if (info->flags & TENSORD_UNBATCHED) return TENSORD_OK;
    TRY_UNDER(*key, check_ndim(info->ndim + 1));
    int64_t *sizes = info->shape;
    for (int dim = info->ndim++; dim > tree->stack_dim; dim--) sizes[dim] = sizes[dim - 1];
    sizes[tree->stack_dim] = tree->count;
    info->stack_dim = tree->stack_dim;
    return TENSORD_OK;
}

tensord_status tree_describe(struct node *tree, tensord_key key, tensord_info *info) {
    return tree_peek(tree, key) ? describe(tree, key, info) : FAIL_NO_KEY(key);
}

static tensord_status get(struct node *tree, tensord_key key, struct node **entry);

static tensord_status stack_entries(struct node *lazy, tensord_key key, struct node **entry) {
    AUTO_NODE struct node *stack = NULL;
    for (int at = 0; at < lazy->count; at++) {
        AUTO_NODE struct node *member = NULL;
        TRY(get(lazy->children[at], key, &member));
        if (is_leaf(member)) return STATUS_DEFER;
        if (!stack) {
            struct shape shape;
            TRY(shape_splice(member->ndim, member->shape, lazy->stack_dim, 0,
                             &(struct shape){1, {lazy->count}}, &shape));
            TRY(lazy_new(shape.ndim, shape.sizes, lazy->stack_dim, &stack));
            stack->identity = member->identity;
        }
        TRY_UNDER(*key, branch_add(stack, node_take(&member)));
    }
    *entry = node_take(&stack);
    return TENSORD_OK;
}

static tensord_status get(struct node *tree, tensord_key key, struct node **entry) {
    for (; *key && !is_lazy(tree); key++) tree = dict_find(tree, *key);
    if (*key) return stack_entries(tree, key, entry);
    *entry = node_ref(tree);
    return TENSORD_OK;
}

tensord_status tree_get(struct node *tree, tensord_key key, struct node **entry) {
    return tree_peek(tree, key) ? get(tree, key, entry) : FAIL_NO_KEY(key);
}
