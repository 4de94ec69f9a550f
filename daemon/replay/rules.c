#include "daemon/replay/rules.h"

#include <inttypes.h>

#include "proto/key.h"
#include "tensor/edit.h"

#define KEY(...) ((const char *const[]){__VA_ARGS__, NULL})

tensord_status read_rules(struct reader *reader, struct rules *rules) {
    struct reader list = read_list(reader);
    if (list.left > MAX_FRAMES) return FAIL(TENSORD_E_LIMIT, "more than %d rules", MAX_FRAMES);
    rules->items = arena_take(&rules->arena, list.left, sizeof *rules->items);
    if (!rules->items) return FAIL_NOMEM();
    while (list.left) {
        struct reader fields = read_list(&list);
        tensord_key_rule *rule = &rules->items[rules->count++];
        uint64_t kind = read_uint(&fields);
        fields.failed |= kind > TENSORD_RULE_TRUNCATED;
        rule->kind = (tensord_rule_kind)kind;
        TRY(read_key(&fields, &rules->arena, &rule->key));
        TRY(read_key(&fields, &rules->arena, &rule->base));
        rule->frames = read_int(&fields);
        TRY(read_end(&fields, "rule"));
        if (rule->kind == TENSORD_RULE_STACK && (rule->frames < 1 || rule->frames > MAX_FRAMES))
            return FAIL(TENSORD_E_VALUE, "frame_stack takes 1 to %d frames, not %" PRId64,
                        MAX_FRAMES, rule->frames);
        rules->has_done_keys |= rule->kind == TENSORD_RULE_DONE;
    }
    return read_check(&list, "rules");
}

bool rules_equal(const struct rules *a, const struct rules *b) {
    size_t same = 0;
    for (const tensord_key_rule *own = a->items; own < a->items + a->count; own++)
        for (const tensord_key_rule *other = b->items; other < b->items + b->count; other++)
            if (own->kind == other->kind && own->frames == other->frames &&
                key_equals(own->key, other->key) && key_equals(own->base, other->base)) {
                same++;
                break;
            }
    return same == a->count && same == b->count;
}

// The fields under a key are consecutive. Gives how many there are, which is 0 if it is missing.
static int fields_at(struct packing *packing, tensord_key key, struct field **first) {
    struct node *node = packing->model;
    *first = packing->fields;
    for (; *key; key++) {
        int found = is_leaf(node) ? -1 : keys_find(node->keys, *key, strlen(*key));
        if (found < 0) return 0;
        for (int at = 0; at < found; at++) *first += node_weight(node->children[at]).leaves;
        node = node->children[found];
    }
    return node_weight(node).leaves;
}

static bool mark(struct packing *packing, tensord_key key, unsigned roles) {
    struct field *first = NULL;
    int count = fields_at(packing, key, &first);
    for (int at = 0; at < count; at++) first[at].roles |= roles;
    return count;
}

static tensord_status named_fields(struct packing *packing, const char *option, tensord_key key,
                                   struct field **first, int *count) {
    *count = *key ? fields_at(packing, key, first) : 0;
    if (*count) return TENSORD_OK;
    return FAIL(TENSORD_E_KEY, "%s names key %s, which the rows do not have", option,
                KEY_TEXT(key));
}

static int new_group(const struct packing *packing) {
    int last = 0;
    for (int at = 0; at < packing->field_count; at++)
        if (packing->fields[at].group > last) last = packing->fields[at].group;
    return last + 1;
}

static tensord_status apply_stack(struct packing *packing, const tensord_key_rule *rule) {
    struct field *field = NULL;
    int count = 0;
    TRY(named_fields(packing, "frame_stack", rule->key, &field, &count));
    for (; count--; field++) {
        const struct node *model = field->model;
        if (rule->frames > 1 && (model->ndim < 2 || model->shape[1] % rule->frames))
            return FAIL(TENSORD_E_MISMATCH,
                        "frame_stack: key %s has shape %s, whose first size is no multiple of "
                        "%" PRId64 " frames",
                        KEY_TEXT(rule->key), SHAPE(model->ndim - 1, model->shape + 1),
                        rule->frames);
        if (!field->group) field->group = new_group(packing);
        field->depth = (int)rule->frames;
    }
    return TENSORD_OK;
}

static void join_groups(struct packing *packing, struct field *next, struct field *base) {
    int depth = base->depth ? base->depth : next->depth ? next->depth : 1;
    int group = base->group ? base->group : next->group ? next->group : new_group(packing);
    int given_up = next->group == group ? 0 : next->group;
    for (struct field *field = packing->fields; field < packing->fields + packing->field_count;
         field++)
        if (field == next || field == base || (given_up && field->group == given_up)) {
            field->group = group;
            field->depth = depth;
        }
    for (int at = 0; at < packing->field_count && given_up; at++) // numbers have no gaps
        packing->fields[at].group -= packing->fields[at].group > given_up;
}

static struct field *field_for(struct packing *packing, const struct node *model) {
    struct field *field = packing->fields;
    while (field->model != model) field++;
    return field;
}

// Leaves pair up by their keys. Returns false unless all do, with one shape and dtype.
static bool pair_leaves(struct packing *packing, const struct node *next, const struct node *base) {
    if (!base || next == base || next->kind != base->kind) return false;
    if (is_leaf(next)) {
        if (next->dtype != base->dtype || !has_shape(base, next->ndim, next->shape)) return false;
        field_for(packing, next)->roles |= ROLE_NEXT;
        join_groups(packing, field_for(packing, next), field_for(packing, base));
        return true;
    }
    for (int at = 0; at < next->count; at++)
        if (!pair_leaves(packing, next->children[at], dict_find(base, branch_key(next, at))))
            return false;
    return next->count == base->count;
}

static tensord_status apply_next(struct packing *packing, const tensord_key_rule *rule) {
    struct field *first = NULL;
    int count = 0;
    TRY(named_fields(packing, "next_keys", rule->key, &first, &count));
    TRY(named_fields(packing, "next_keys", rule->base, &first, &count));
    if (pair_leaves(packing, tree_peek(packing->model, rule->key),
                    tree_peek(packing->model, rule->base)))
        return TENSORD_OK;
    return FAIL(TENSORD_E_MISMATCH,
                "next_keys: %s and %s must be two keys with one shape and dtype",
                KEY_TEXT(rule->key), KEY_TEXT(rule->base));
}

static tensord_status apply(struct packing *packing, const tensord_key_rule *rule, bool sums) {
    struct field *first = NULL;
    int count = 0;
    switch (rule->kind) {
    case TENSORD_RULE_STACK: return apply_stack(packing, rule);
    case TENSORD_RULE_NEXT: return apply_next(packing, rule);
    case TENSORD_RULE_DONE:
        if (!*rule->key) return TENSORD_OK;
        TRY(named_fields(packing, "done_keys", rule->key, &first, &count));
        mark(packing, rule->key, ROLE_DONE | ROLE_NEXT);
        break;
    case TENSORD_RULE_TRUNCATED:
        TRY(named_fields(packing, "truncated_key", rule->key, &first, &count));
        mark(packing, rule->key, ROLE_DONE | ROLE_TRUNCATED | ROLE_NEXT);
        break;
    case TENSORD_RULE_REWARD:
        TRY(named_fields(packing, "reward_key", rule->key, &first, &count));
        if (sums) mark(packing, rule->key, ROLE_REWARD);
        break;
    }
    return TENSORD_OK;
}

// TorchRL has a step's outcome under "next", and flags of the same names that are not.
static void mark_usual_keys(struct packing *packing, bool marks_done) {
    static const char *const names[] = {"done", "terminated", "truncated"};
    static const unsigned roles[] = {0, ROLE_TERMINATED, ROLE_TRUNCATED};
    unsigned common = ROLE_NEXT | (marks_done ? ROLE_DONE : 0);
    bool is_nested = false;
    for (int at = 0; at < 3; at++)
        is_nested |= mark(packing, KEY("next", names[at]), common | roles[at]);
    for (int at = 0; at < 3 && !is_nested; at++) mark(packing, KEY(names[at]), common | roles[at]);
    for (int at = 0; at < packing->model->count; at++) {
        const char *key = branch_key(packing->model, at);
        if (strcmp(key, "next") == 0 || strncmp(key, "next_", 5) == 0)
            mark(packing, KEY(key), ROLE_NEXT);
    }
}

static tensord_status check_n_step(struct packing *packing) {
    unsigned roles = 0;
    for (int at = 0; at < packing->field_count; at++) roles |= packing->fields[at].roles;
    if (!(roles & ROLE_REWARD) && !mark(packing, KEY("next", "reward"), ROLE_REWARD) &&
        !mark(packing, KEY("reward"), ROLE_REWARD))
        return FAIL(TENSORD_E_KEY, "n_step needs a \"reward\" key, or reward_key to name another");
    int rewards = 0;
    for (int at = 0; at < packing->field_count; at++) {
        const struct field *field = &packing->fields[at];
        if (!(field->roles & ROLE_REWARD)) continue;
        if (rewards++ || dtypes[field->model->dtype].family != FAMILY_FLOAT)
            return FAIL(TENSORD_E_TYPE, "n_step needs the reward to be one leaf of floats, not %s",
                        rewards > 1 ? "several" : dtypes[field->model->dtype].name);
    }
    if (dict_find(packing->model, "discount"))
        return FAIL(TENSORD_E_KEY, "n_step adds the key \"discount\", which the rows have already");
    return TENSORD_OK;
}

tensord_status rules_apply(const struct rules *rules, bool sums, struct packing *packing) {
    mark_usual_keys(packing, !rules->has_done_keys);
    for (tensord_rule_kind kind = 0; kind <= TENSORD_RULE_TRUNCATED;
         kind++) // stacks before their next
        for (size_t at = 0; at < rules->count; at++)
            if (rules->items[at].kind == kind) TRY(apply(packing, &rules->items[at], sums));
    return sums ? check_n_step(packing) : TENSORD_OK;
}
