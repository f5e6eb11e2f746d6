#include "engine/head/result_budget.h"

#include "base/memory.h"

#define KEEP_SECONDS 1800
#define POLL_LASTS_SECONDS 60 /* a client that still waits polls again within this time */
#define ABANDONED_SECONDS 30  /* the SDK's longest pause between two polls */
#define MAX_KEPT 4096         /* the SDK has up to 2,000 polls of a sampler open, and all their responses may be lost */
#define MAX_JOURNALLED 256
#define KEPT_SHARE 16 /* kept results may take this fraction of the limit, even when the others leave no room */

static struct holding *oldest(const struct result_budget *budget, enum holding_state state)
{
    return TAILQ_FIRST(&budget->in[state].list);
}

static bool has_older_than(const struct result_budget *budget, enum holding_state state, double time)
{
    return oldest(budget, state) && oldest(budget, state)->since < time;
}

/* The bytes that cannot be freed without a loss. */
static size_t needed_bytes(const struct result_budget *budget)
{
    return budget->in[HOLDING_RESERVED].bytes + budget->in[HOLDING_UNREAD].bytes + budget->in[HOLDING_SENDING].bytes;
}

void result_budget_init(struct result_budget *budget, size_t limit)
{
    *budget = (struct result_budget){.limit = limit};
    for (int state = 0; state < HOLDING_STATES; state++)
        TAILQ_INIT(&budget->in[state].list);
}

void result_budget_move(struct result_budget *budget, struct holding *holding, enum holding_state state, size_t size,
                        double now)
{
    if (holding->state != HOLDING_NONE) {
        TAILQ_REMOVE(&budget->in[holding->state].list, holding, link);
        budget->in[holding->state].count--;
        budget->in[holding->state].bytes -= holding->size;
    }
    holding->state = state;
    holding->size = size;
    holding->since = now;
    if (state != HOLDING_NONE) {
        TAILQ_INSERT_TAIL(&budget->in[state].list, holding, link);
        budget->in[state].count++;
        budget->in[state].bytes += size;
    }
}

bool result_budget_has_spare(const struct result_budget *budget, size_t size)
{
    return needed_bytes(budget) + size <= budget->limit / 2;
}

bool result_budget_is_congested(const struct result_budget *budget)
{
    return budget->in[HOLDING_SENDING].bytes > budget->limit / 2;
}

/* A result that is larger than the half for polled samples may start once that half is empty. */
static bool fits_when_polled(const struct result_budget *budget, const struct holding *holding)
{
    return needed_bytes(budget) + holding->size <= budget->limit || result_budget_has_spare(budget, 0);
}

struct holding *result_budget_next_to_start(struct result_budget *budget, double now)
{
    struct holding *first;
    while ((first = oldest(budget, HOLDING_POLLED)) && now - first->polled_at > POLL_LASTS_SECONDS)
        result_budget_move(budget, first, HOLDING_QUEUED, first->size, now);
    if (first)
        return fits_when_polled(budget, first) ? first : NULL;
    first = oldest(budget, HOLDING_QUEUED);
    return first && result_budget_has_spare(budget, first->size) ? first : NULL;
}

struct holding *result_budget_next_to_drop(const struct result_budget *budget, double now)
{
    size_t cached = budget->in[HOLDING_KEPT].bytes + budget->in[HOLDING_JOURNALLED].bytes;
    bool is_full = needed_bytes(budget) + cached > budget->limit && cached > budget->limit / KEPT_SHARE;
    if (oldest(budget, HOLDING_JOURNALLED) && (is_full || budget->in[HOLDING_JOURNALLED].count > MAX_JOURNALLED ||
                                               has_older_than(budget, HOLDING_JOURNALLED, now - KEEP_SECONDS)))
        return oldest(budget, HOLDING_JOURNALLED);
    if (is_full || budget->in[HOLDING_KEPT].count > MAX_KEPT ||
        has_older_than(budget, HOLDING_KEPT, now - KEEP_SECONDS))
        return oldest(budget, HOLDING_KEPT);

    /* Unread results get past their half only if a client polled for them and then went away. */
    const struct holding *polled = oldest(budget, HOLDING_POLLED);
    bool in_the_way =
        polled && !fits_when_polled(budget, polled) && budget->in[HOLDING_UNREAD].bytes > budget->limit / 2;
    return has_older_than(budget, HOLDING_UNREAD, now - (in_the_way ? ABANDONED_SECONDS : KEEP_SECONDS))
               ? oldest(budget, HOLDING_UNREAD)
               : NULL;
}
