#include "launcher/placement/units.h"

#include <sys/param.h>

int locality_closeness(const struct locality *a, const struct locality *b)
{
    int level = 0;
    while (level < LEVEL_COUNT && a->path[level] == b->path[level])
        level++;
    return level;
}

int units_free_near(const struct units *units, const struct locality *place, int closeness)
{
    int count = 0;
    for (const struct unit *unit = units->each; unit < units->each + units->count; unit++)
        count += unit->free == AMOUNT_ONE && locality_closeness(&unit->locality, place) >= closeness;
    return count;
}

struct locality units_choose(const struct units *units, int64_t amount, const struct locality *near)
{
    struct locality best = {0};
    int64_t best_score = INT64_MIN;
    for (int depth = 1; depth <= LEVEL_COUNT; depth++) {
        for (int first = 0, end; first < units->count; first = end) {
            const struct locality *place = NULL;
            int64_t available = 0;
            for (end = first; end < units->count &&
                              locality_closeness(&units->each[first].locality, &units->each[end].locality) >= depth;
                 end++) {
                int usable = units->each[end].free >= MIN(amount, AMOUNT_ONE) ? units->each[end].free : 0;
                available += usable;
                if (!place && usable > 0)
                    place = &units->each[end].locality;
            }
            if (!place)
                continue;
            int64_t rank = depth + (near ? LEVEL_COUNT * MIN(locality_closeness(place, near), 1) : 0);
            int64_t score = available >= amount ? (rank << 40) - available : available;
            if (score > best_score) {
                best_score = score;
                best = *place;
            }
        }
    }
    return best;
}

/* The nearest that has room, and of those the fullest. */
static int find_partial(const struct units *units, int fraction, const struct locality *place, const struct mask *taken)
{
    int best = -1;
    int64_t best_score = INT64_MIN;
    for (int i = 0; i < units->count; i++) {
        int64_t score = 2 * AMOUNT_ONE * MIN(locality_closeness(&units->each[i].locality, place), LEVEL_OUTER) -
                        units->each[i].free;
        if (units->each[i].free >= fraction && !mask_has(taken, i) && score > best_score) {
            best = i;
            best_score = score;
        }
    }
    return best;
}

bool units_take(struct units *units, int64_t amount, const struct locality *place, struct portion *out)
{
    *out = (struct portion){.fraction = (int)(amount % AMOUNT_ONE)};
    int64_t missing = amount / AMOUNT_ONE;
    for (int closeness = LEVEL_COUNT; closeness >= 0; closeness--) {
        for (int i = 0; i < units->count && missing > 0; i++) {
            if (units->each[i].free == AMOUNT_ONE && locality_closeness(&units->each[i].locality, place) == closeness) {
                mask_add(&out->whole, i);
                missing--;
            }
        }
    }
    out->partial = out->fraction > 0 ? find_partial(units, out->fraction, place, &out->whole) : 0;
    if (missing > 0 || out->partial < 0) {
        *out = (struct portion){0};
        return false;
    }
    for (int i = 0; i < units->count; i++)
        units->each[i].free -= mask_has(&out->whole, i) ? (int)AMOUNT_ONE : i == out->partial ? out->fraction : 0;
    return true;
}

void units_give_back(struct units *units, const struct portion *portion)
{
    for (int i = 0; i < units->count; i++)
        units->each[i].free += mask_has(&portion->whole, i) ? (int)AMOUNT_ONE
                               : i == portion->partial      ? portion->fraction
                                                            : 0;
}
