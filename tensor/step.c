#include "tensor/step.h"

#include "tensor/gather.h"

#define STEP_INFO(NAME, name, arity, arguments) {#name, arguments},
const struct step_info step_infos[STEP_COUNT] = {STEPS(STEP_INFO)};

#define STEP_PLANNER(NAME, name, arity, arguments) {.arity = step_##name},
static const struct {
    __typeof__(step_index) *EACH;
    __typeof__(step_split) *SPLITS;
    __typeof__(step_stack) *JOINS;
} planners[STEP_COUNT] = {STEPS(STEP_PLANNER)};

tensord_status step_index(struct node *source, const struct step *step, struct plan *plan,
                          struct node **result) {
    AUTO_SELECTION struct selection selection;
    TRY(index_resolve(source, &step->index, true, plan, &selection));
    return selection_read(&selection, plan, result);
}

tensord_status step_gather(struct node *source, const struct step *step, struct plan *plan,
                           struct node **result) {
    if (step->index.count != 1 || step->index.items[0].kind != TENSORD_INDEX_ARRAY)
        return FAIL(TENSORD_E_TYPE, "gather takes one array of indices");
    AUTO_SELECTION struct selection selection = {0};
    TRY(index_resolve_along(source, step->dim, step->index.items[0].array, plan, &selection));
    return selection_read(&selection, plan, result);
}

tensord_status step_clone(struct node *source, const struct step *step, struct plan *plan,
                          struct node **result) {
    (void)step;
    return tree_map(source, plan_clone_in_order, plan, result);
}

tensord_status step_copy(struct node *source, const struct step *step, struct plan *plan,
                         struct node **result) {
    (void)step;
    return tree_map(source, plan_clone, plan, result);
}

static bool takes_leaf(const struct step *step) {
    return step->kind == STEP_CLONE || step->kind == STEP_COPY || step->kind == STEP_CONTIGUOUS;
}

tensord_status step_apply(const struct step *step, const struct node_list *sources,
                          struct plan *plan, struct node_list *results) {
    struct node *result = NULL;
    if (planners[step->kind].JOINS) {
        TRY(planners[step->kind].JOINS(sources, step, plan, &result));
        return node_list_add(results, result);
    }
    for (int at = 0; at < sources->count; at++) {
        struct node *source = sources->nodes[at];
        if (is_leaf(source) && !takes_leaf(step))
            return FAIL(TENSORD_E_TYPE, "%s takes a TensorDict, not a leaf",
                        step_infos[step->kind].name);
        if (planners[step->kind].SPLITS) {
            TRY(planners[step->kind].SPLITS(source, step, plan, results));
        } else {
            TRY(planners[step->kind].EACH(source, step, plan, &result));
            TRY(node_list_add(results, result));
        }
    }
    return TENSORD_OK;
}
