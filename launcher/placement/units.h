/* A host's cores, or its GPUs: like things that lie at various distances from each other, and can be had in part. */
#pragma once

#include "launcher/placement/host.h"

struct unit {
    struct locality locality;
    int free; /* up to AMOUNT_ONE */
};

/* Neighbours are next to each other. */
struct units {
    struct unit *each;
    int count;
};

/* Some whole units, and perhaps part of one more. */
struct portion {
    struct mask whole;
    int partial, fraction;
};

static inline bool portion_has(const struct portion *portion, int unit)
{
    return mask_has(&portion->whole, unit) || (portion->fraction > 0 && portion->partial == unit);
}

/* From 0, for different sockets, to LEVEL_COUNT. */
int locality_closeness(const struct locality *a, const struct locality *b);

/* Whole units that are at least so close to a place. */
int units_free_near(const struct units *units, const struct locality *place, int closeness);

/* Where to take `amount` from: the innermost domain that has it all, and among those the fullest. With `near`, domains
 * on its socket come first. If none has it all, the socket that has most. */
struct locality units_choose(const struct units *units, int64_t amount, const struct locality *near);

/* Takes those nearest to a place, or nothing. */
bool units_take(struct units *units, int64_t amount, const struct locality *place, struct portion *out);
void units_give_back(struct units *units, const struct portion *portion);
