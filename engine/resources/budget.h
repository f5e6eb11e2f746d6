/* The manager that only counts. It has no hosts, so strategies mean nothing to it. */
#pragma once

#include "engine/resources/manager.h"

struct budget {
    struct manager manager;
    struct bundle total; /* a request for more than this is refused */
    struct bundle open;  /* the part of it that may be granted for now */
    struct bundle used;
};

void budget_init(struct budget *budget, const struct bundle *total);
void budget_open(struct budget *budget, const struct bundle *open);
struct bundle budget_left(const struct budget *budget);
