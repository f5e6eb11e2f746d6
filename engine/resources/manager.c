#include "engine/resources/manager.h"

#include "base/memory.h"

#include <stdlib.h>
#include <string.h>

const char *const strategy_names[STRATEGY_COUNT] = {"pack", "spread", "strict_pack", "strict_spread"};

struct claim {
    struct manager *manager;
    enum { CLAIM_WAITING, CLAIM_READY, CLAIM_ACQUIRED } state;
    TAILQ_ENTRY(claim) link;
    struct resource_request request;
    void *grant;
    struct bundle bundles[];
};

void manager_init(struct manager *manager, const struct manager_ops *ops)
{
    *manager = (struct manager){.ops = ops};
    TAILQ_INIT(&manager->waiting);
}

struct claim *manager_request(struct manager *manager, const struct resource_request *request, struct error *err)
{
    const struct manager_ops *ops = manager->ops;
    size_t count = (size_t)request->count;
    struct claim *claim = memory_new(1, sizeof *claim + count * (sizeof(struct bundle) + ops->grant_size), err);
    if (!claim)
        return NULL;
    memcpy(claim->bundles, request->bundles, count * sizeof(struct bundle));
    claim->manager = manager;
    claim->request = (struct resource_request){claim->bundles, request->count, request->strategy, request->together};
    claim->grant = claim->bundles + count;
    bool must_queue = manager->first_in_first_out && !TAILQ_EMPTY(&manager->waiting);
    if (!must_queue && ops->reserve(manager, &claim->request, claim->grant)) {
        claim->state = CLAIM_READY;
    } else if (ops->could_fit(manager, &claim->request, claim->grant, err)) {
        TAILQ_INSERT_TAIL(&manager->waiting, claim, link);
    } else {
        free(claim);
        return NULL;
    }
    return claim;
}

bool manager_claim_is_ready(const struct claim *claim)
{
    return claim->state != CLAIM_WAITING;
}

const void *manager_acquire(struct claim *claim)
{
    if (!manager_claim_is_ready(claim))
        return NULL;
    claim->state = CLAIM_ACQUIRED;
    return claim->grant;
}

bool manager_cancel(struct claim *claim)
{
    if (claim->state == CLAIM_ACQUIRED)
        return false;
    manager_free_claim(claim);
    return true;
}

void manager_free_claim(struct claim *claim)
{
    if (!claim)
        return;
    struct manager *manager = claim->manager;
    if (manager_claim_is_ready(claim))
        manager->ops->release(manager, &claim->request, claim->grant);
    else
        TAILQ_REMOVE(&manager->waiting, claim, link);
    free(claim);
    manager_retry_waiting(manager);
}

void manager_retry_waiting(struct manager *manager)
{
    for (struct claim *claim = TAILQ_FIRST(&manager->waiting), *next; claim; claim = next) {
        next = TAILQ_NEXT(claim, link);
        if (manager->ops->reserve(manager, &claim->request, claim->grant)) {
            TAILQ_REMOVE(&manager->waiting, claim, link);
            claim->state = CLAIM_READY;
        } else if (manager->first_in_first_out) {
            break;
        }
    }
}

bool resource_request_total(const struct resource_request *request, struct bundle *out)
{
    *out = (struct bundle){0};
    for (int i = 0; i < request->count; i++)
        if (!bundle_add(out, &request->bundles[i], 1))
            return false;
    return true;
}
