#include "model/train/micro_batch_plan.h"

#include <stdlib.h>

static int compare_inputs(const void *left, const void *right, void *datums)
{
    int i = *(const int *)left, j = *(const int *)right, order;
    const struct datum *all = datums;
    (void)input_compare(datum_input(&all[i]), datum_input(&all[j]), &order);
    return order != 0 ? order : i - j;
}

/* Returns the length of the prefix that the datum at `index` of the sorted order shares with the one before it. */
static int shared_prefix_at(const struct micro_batch_plan *plan, const struct datum *datums, int index)
{
    return index > 0 ? datum_shared_prefix(&datums[plan->order[index - 1]], &datums[plan->order[index]]) : 0;
}

/* Fills micro-batches with the sorted datums. A datum joins the current micro-batch if that stays within the budget and
 * brings its size nearer to the ideal. A datum of which at least half is a shared prefix may join even beyond the
 * budget, since a new micro-batch would have to compute that prefix again. No datum joins beyond MAX_PASS_CELLS. */
static void split_into_micro_batches(struct micro_batch_plan *plan, const struct datum *datums, int count,
                                     const struct micro_batch_limits *limits)
{
    int64_t total = 0, budget = limits->token_budget;
    for (int index = 0; index < count; index++)
        total += datums[plan->order[index]].length - shared_prefix_at(plan, datums, index);
    /* Aim for micro-batches of equal size, and for the same number on each replica. */
    int64_t per_replica = CEIL_DIV(total, limits->replicas),
            ideal = CEIL_DIV(per_replica, MAX(CEIL_DIV(per_replica, budget), 1));

    struct micro_batch *micro_batch = NULL;
    for (int index = 0; index < count; index++) {
        int length = datums[plan->order[index]].length, shared = shared_prefix_at(plan, datums, index),
            new_rows = length - shared;
        int64_t joined_rows = micro_batch ? micro_batch->rows + new_rows : 0;
        bool fits = joined_rows <= budget && joined_rows - new_rows / 2 <= ideal;
        bool stays_with_its_prefix =
            shared >= new_rows && joined_rows <= MIN(2 * MAX(budget, shared), per_replica + shared);
        size_t cells = datum_cell_count(&datums[plan->order[index]]);
        if (micro_batch && (fits || stays_with_its_prefix) && micro_batch->cells + cells <= MAX_PASS_CELLS) {
            micro_batch->cells += cells;
            micro_batch->rows += new_rows;
            micro_batch->count++;
        } else {
            micro_batch = &plan->micro_batches[plan->micro_batch_count++];
            *micro_batch = (struct micro_batch){.first = index, .count = 1, .rows = length, .cells = cells};
        }
    }
}

static int compare_sizes(const void *left, const void *right)
{
    const struct micro_batch *a = left, *b = right;
    return a->rows != b->rows ? b->rows - a->rows : a->first - b->first;
}

/* Assigns the micro-batches, largest first, each to the replica that has the fewest rows so far. */
static void assign_replicas(struct micro_batch_plan *plan, const struct micro_batch_limits *limits, int64_t *loads)
{
    qsort(plan->micro_batches, (size_t)plan->micro_batch_count, sizeof *plan->micro_batches, compare_sizes);
    for (struct micro_batch *micro_batch = plan->micro_batches;
         micro_batch < plan->micro_batches + plan->micro_batch_count; micro_batch++) {
        int lightest = 0;
        for (int i = 1; i < limits->replicas; i++)
            lightest = loads[i] < loads[lightest] ? i : lightest;
        loads[lightest] += micro_batch->rows;
        micro_batch->replica = (limits->largest_goes_to + lightest) % limits->replicas;
    }
}

bool micro_batch_plan_make(const struct datum *datums, int count, const struct micro_batch_limits *limits,
                           struct arena *arena, struct micro_batch_plan *out, struct error *err)
{
    *out = (struct micro_batch_plan){
        .order = arena_new(arena, (size_t)count, sizeof *out->order, err),
        .micro_batches = arena_new(arena, (size_t)count, sizeof *out->micro_batches, err),
    };
    int64_t *loads = arena_new(arena, (size_t)limits->replicas, sizeof *loads, err);
    if (!out->order || !out->micro_batches || !loads)
        return false;
    for (int i = 0; i < count; i++)
        out->order[i] = i;
    qsort_r(out->order, (size_t)count, sizeof *out->order, compare_inputs, (void *)datums);
    split_into_micro_batches(out, datums, count, limits);
    assign_replicas(out, limits, loads);
    return true;
}
