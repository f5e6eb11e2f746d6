#include "api/quota.h"

void quota_init(struct quota *quota, size_t capacity)
{
    *quota = (struct quota){.capacity = capacity, .queue = STAILQ_HEAD_INITIALIZER(quota->queue)};
}

static bool has_room(const struct quota *quota, size_t amount)
{
    return quota->used == 0 || quota->used + amount <= quota->capacity;
}

void quota_reserve(struct quota *quota, size_t amount, struct reservation *reservation)
{
    reservation->quota = quota;
    reservation->amount = amount;
    quota->used += amount;
}

bool quota_try_reserve(struct quota *quota, size_t amount, struct reservation *reservation)
{
    bool ok = quota->waiters == 0 && has_room(quota, amount);
    if (ok)
        quota_reserve(quota, amount, reservation);
    return ok;
}

void quota_enqueue(struct quota *quota, size_t amount, struct reservation *reservation)
{
    reservation->quota = quota;
    reservation->amount = amount;
    STAILQ_INSERT_TAIL(&quota->queue, reservation, link);
    quota->waiters++;
}

void *quota_grant_next(struct quota *quota, bool regardless)
{
    struct reservation *next = STAILQ_FIRST(&quota->queue);
    if (!next || !(regardless || has_room(quota, next->amount)))
        return NULL;
    STAILQ_REMOVE_HEAD(&quota->queue, link);
    quota->waiters--;
    quota->used += next->amount;
    return next->owner;
}

void quota_release(struct reservation *reservation)
{
    reservation->quota->used -= reservation->amount;
    reservation->quota = NULL;
}
