#include "model/train/plan.h"

#include <stdlib.h>

static int compare_tokens(const void *left, const void *right, void *datums)
{
    int i = *(const int *)left, j = *(const int *)right;
    const struct datum *a = (const struct datum *)datums + i, *b = (const struct datum *)datums + j;
    for (int position = 0; position < a->length && position < b->length; position++)
        if (a->tokens[position] != b->tokens[position])
            return a->tokens[position] < b->tokens[position] ? -1 : 1;
    return a->length != b->length ? a->length - b->length : i - j;
}

static int shared_at(const struct plan *plan, const struct datum *datums, int place)
{
    return place > 0 ? datum_shared_prefix(&datums[plan->order[place - 1]], &datums[plan->order[place]]) : 0;
}

static void cut(struct plan *plan, const struct datum *datums, int count, const struct plan_limits *limits)
{
    int64_t total = 0, budget = limits->token_budget;
    for (int place = 0; place < count; place++)
        total += datums[plan->order[place]].length - shared_at(plan, datums, place);
    /* Aim for equal pieces, and equally many for each replica. */
    int64_t share = CEIL_DIV(total, limits->replicas), ideal = CEIL_DIV(share, MAX(CEIL_DIV(share, budget), 1));

    struct piece *piece = NULL;
    for (int place = 0; place < count; place++) {
        int length = datums[plan->order[place]].length, shared = shared_at(plan, datums, place),
            fresh = length - shared;
        int64_t joined = piece ? piece->rows + fresh : 0;
        bool fits = joined <= budget && joined - fresh / 2 <= ideal;
        bool stays_with_its_prefix = shared >= fresh && joined <= MIN(2 * MAX(budget, shared), share + shared);
        if (piece && (fits || stays_with_its_prefix)) {
            piece->rows += fresh;
            piece->count++;
        } else {
            piece = &plan->pieces[plan->piece_count++];
            *piece = (struct piece){.first = place, .count = 1, .rows = length};
        }
    }
}

static int compare_sizes(const void *left, const void *right)
{
    const struct piece *a = left, *b = right;
    return a->rows != b->rows ? b->rows - a->rows : a->first - b->first;
}

/* The largest piece first, each to the replica that has the least so far. */
static void deal(struct plan *plan, const struct plan_limits *limits, int64_t *loads)
{
    qsort(plan->pieces, (size_t)plan->piece_count, sizeof *plan->pieces, compare_sizes);
    for (struct piece *piece = plan->pieces; piece < plan->pieces + plan->piece_count; piece++) {
        int least = 0;
        for (int i = 1; i < limits->replicas; i++)
            least = loads[i] < loads[least] ? i : least;
        loads[least] += piece->rows;
        piece->replica = (limits->first_replica + least) % limits->replicas;
    }
}

bool plan_make(const struct datum *datums, int count, const struct plan_limits *limits, struct arena *arena,
               struct plan *out, struct error *err)
{
    *out = (struct plan){
        .order = arena_new(arena, (size_t)count, sizeof *out->order, err),
        .pieces = arena_new(arena, (size_t)count, sizeof *out->pieces, err),
    };
    int64_t *loads = arena_new(arena, (size_t)limits->replicas, sizeof *loads, err);
    if (!out->order || !out->pieces || !loads)
        return false;
    for (int i = 0; i < count; i++)
        out->order[i] = i;
    qsort_r(out->order, (size_t)count, sizeof *out->order, compare_tokens, (void *)datums);
    cut(out, datums, count, limits);
    deal(out, limits, loads);
    return true;
}
