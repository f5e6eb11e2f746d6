/* A resource manager that only counts what is granted against a total. It has no hosts, so it ignores a request's
 * strategy, and its grants hold no data. */
#pragma once

#include "engine/resources/manager.h"

struct budget {
    struct manager manager;
    struct bundle total; /* a request for more than this can never fit, and is refused */
    struct bundle limit; /* the part of the total that may be granted for now */
    struct bundle used;  /* the sum of what is granted */
};

/* Starts with nothing granted, and with the whole total open to requests. */
void budget_init(struct budget *budget, const struct bundle *total);

/* Changes how much may be granted, and grants the waiting claims that then fit. No grant is taken back. */
void budget_set_limit(struct budget *budget, const struct bundle *limit);

/* Returns what may still be granted. An amount is negative if the limit was lowered below what is in use. */
struct bundle budget_available(const struct budget *budget);
