#include "launcher/placement/hardware_units.h"

#include <sys/param.h>

int locality_closeness(const struct locality *a, const struct locality *b)
{
    int level = 0;
    while (level < LEVEL_COUNT && a->path[level] == b->path[level])
        level++;
    return level;
}

int hardware_units_count_free(const struct hardware_units *units, const struct locality *target, int closeness)
{
    int count = 0;
    for (const struct hardware_unit *unit = units->items; unit < units->items + units->count; unit++)
        count += unit->free == AMOUNT_ONE && locality_closeness(&unit->locality, target) >= closeness;
    return count;
}

struct locality hardware_units_choose(const struct hardware_units *units, int64_t amount, const struct locality *near)
{
    struct locality best = {0};
    int64_t best_score = INT64_MIN;
    for (int depth = 1; depth <= LEVEL_COUNT; depth++) {
        for (int first = 0, end; first < units->count; first = end) {
            const struct locality *target = NULL;
            int64_t available = 0;
            for (end = first; end < units->count &&
                              locality_closeness(&units->items[first].locality, &units->items[end].locality) >= depth;
                 end++) {
                int usable = units->items[end].free >= MIN(amount, AMOUNT_ONE) ? units->items[end].free : 0;
                available += usable;
                if (!target && usable > 0)
                    target = &units->items[end].locality;
            }
            if (!target)
                continue;
            int64_t priority = depth + (near ? LEVEL_COUNT * MIN(locality_closeness(target, near), 1) : 0);
            int64_t score = available >= amount ? (priority << 40) - available : available;
            if (score > best_score) {
                best_score = score;
                best = *target;
            }
        }
    }
    return best;
}

/* Returns the unit nearest to `target` that has `fraction` free and is not in `taken`, or -1. Ties go to the
 * fullest. */
static int find_partial(const struct hardware_units *units, int fraction, const struct locality *target,
                        const struct bitmask *taken)
{
    int best = -1;
    int64_t best_score = INT64_MIN;
    for (int i = 0; i < units->count; i++) {
        int64_t score = 2 * AMOUNT_ONE * MIN(locality_closeness(&units->items[i].locality, target), LEVEL_OUTER) -
                        units->items[i].free;
        if (units->items[i].free >= fraction && !bitmask_has(taken, i) && score > best_score) {
            best = i;
            best_score = score;
        }
    }
    return best;
}

bool hardware_units_take(struct hardware_units *units, int64_t amount, const struct locality *target,
                         struct unit_share *out)
{
    *out = (struct unit_share){.fraction = (int)(amount % AMOUNT_ONE)};
    int64_t missing = amount / AMOUNT_ONE;
    for (int closeness = LEVEL_COUNT; closeness >= 0; closeness--) {
        for (int i = 0; i < units->count && missing > 0; i++) {
            if (units->items[i].free == AMOUNT_ONE &&
                locality_closeness(&units->items[i].locality, target) == closeness) {
                bitmask_add(&out->whole, i);
                missing--;
            }
        }
    }
    out->partial = out->fraction > 0 ? find_partial(units, out->fraction, target, &out->whole) : 0;
    if (missing > 0 || out->partial < 0) {
        *out = (struct unit_share){0};
        return false;
    }
    for (int i = 0; i < units->count; i++)
        units->items[i].free -= bitmask_has(&out->whole, i) ? (int)AMOUNT_ONE : i == out->partial ? out->fraction : 0;
    return true;
}

void hardware_units_release(struct hardware_units *units, const struct unit_share *share)
{
    for (int i = 0; i < units->count; i++)
        units->items[i].free += bitmask_has(&share->whole, i) ? (int)AMOUNT_ONE
                                : i == share->partial         ? share->fraction
                                                              : 0;
}
