/* Allocates a host's cores, or its GPUs, by locality. A unit is one core or one GPU, and may be allocated in
 * fractions. */
#pragma once

#include "launcher/placement/host.h"

struct hardware_unit {
    struct locality locality;
    int free; /* the unallocated part, from 0 to AMOUNT_ONE */
};

/* The units are in topology order, so that neighbours in the hardware are adjacent. */
struct hardware_units {
    struct hardware_unit *items;
    int count;
};

/* The units that one bundle holds: some whole units, and perhaps a fraction of one more. */
struct unit_share {
    struct bitmask whole;
    int partial, fraction; /* the index of the partly held unit, and the amount of it, which is 0 for none */
};

static inline bool unit_share_has(const struct unit_share *share, int unit)
{
    return bitmask_has(&share->whole, unit) || (share->fraction > 0 && share->partial == unit);
}

/* Returns how many levels two localities share: from 0, for different sockets, to LEVEL_COUNT. */
int locality_closeness(const struct locality *a, const struct locality *b);

/* Counts the wholly free units whose closeness to `target` is at least `closeness`. */
int hardware_units_count_free(const struct hardware_units *units, const struct locality *target, int closeness);

/* Chooses where to take `amount` from: the innermost topology domain that has the whole amount free, and among those
 * the fullest. If `near` is not NULL, domains on its socket come first. If no domain has the whole amount, chooses
 * the socket that has the most. */
struct locality hardware_units_choose(const struct hardware_units *units, int64_t amount, const struct locality *near);

/* Allocates `amount` from the units nearest to `target`. Returns false, and allocates nothing, if too little is
 * free. */
bool hardware_units_take(struct hardware_units *units, int64_t amount, const struct locality *target,
                         struct unit_share *out);
void hardware_units_release(struct hardware_units *units, const struct unit_share *share);
