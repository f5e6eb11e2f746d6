#include "engine/resources/budget.h"

struct bundle budget_available(const struct budget *budget)
{
    struct bundle left = budget->limit;
    (void)bundle_add(&left, &budget->used, -1);
    return left;
}

static bool could_fit(struct manager *manager, const struct resource_request *request, void *grant, struct error *err)
{
    (void)grant;
    const struct budget *budget = (const struct budget *)manager;
    struct bundle requested;
    return (resource_request_total(request, &requested) && bundle_fit_count(&budget->total, &requested) > 0) ||
           fail(err, ERROR_USER, "it asks for %s, and in all there is %s", bundle_text(&requested, NULL).text,
                bundle_text(&budget->total, &requested).text);
}

static bool reserve(struct manager *manager, const struct resource_request *request, void *grant)
{
    (void)grant;
    struct budget *budget = (struct budget *)manager;
    struct bundle requested, left = budget_available(budget);
    return resource_request_total(request, &requested) && bundle_fit_count(&left, &requested) > 0 &&
           bundle_add(&budget->used, &requested, 1);
}

static void release(struct manager *manager, const struct resource_request *request, const void *grant)
{
    (void)grant;
    for (int i = 0; i < request->count; i++)
        (void)bundle_add(&((struct budget *)manager)->used, &request->bundles[i], -1);
}

void budget_init(struct budget *budget, const struct bundle *total)
{
    static const struct manager_ops ops = {0, could_fit, reserve, release};
    *budget = (struct budget){.total = *total, .limit = *total};
    manager_init(&budget->manager, &ops);
}

void budget_set_limit(struct budget *budget, const struct bundle *limit)
{
    budget->limit = *limit;
    manager_retry_waiting(&budget->manager);
}
