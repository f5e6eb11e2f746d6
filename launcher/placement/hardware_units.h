/* A host's cores, or its GPUs: like things that lie at various distances from each other, and can be had in part. */
#pragma once

#include "launcher/placement/host.h"

struct hardware_unit {
    struct locality locality;
    int free; /* up to AMOUNT_ONE */
};

/* Neighbours are next to each other. */
struct hardware_units {
    struct hardware_unit *items;
    int count;
};

/* Some whole units, and perhaps part of one more. */
struct unit_share {
    struct bitmask whole;
    int partial, fraction;
};

static inline bool unit_share_has(const struct unit_share *share, int unit)
{
    return bitmask_has(&share->whole, unit) || (share->fraction > 0 && share->partial == unit);
}

/* From 0, for different sockets, to LEVEL_COUNT. */
int locality_closeness(const struct locality *a, const struct locality *b);

/* Whole units that are at least so close to a place. */
int hardware_units_count_free(const struct hardware_units *units, const struct locality *target, int closeness);

/* Where to take `amount` from: the innermost domain that has it all, and among those the fullest. With `near`, domains
 * on its socket come first. If none has it all, the socket that has most. */
struct locality hardware_units_choose(const struct hardware_units *units, int64_t amount, const struct locality *near);

/* Takes those nearest to a place, or nothing. */
bool hardware_units_take(struct hardware_units *units, int64_t amount, const struct locality *target,
                         struct unit_share *out);
void hardware_units_release(struct hardware_units *units, const struct unit_share *share);
