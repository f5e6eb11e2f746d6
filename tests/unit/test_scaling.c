#include "engine/head/groups/scaling.h"
#include "tests/unit/unit.h"

#include <sys/param.h>

#define REPLICAS 4

static bool apply_action(struct scaling *scaling, double now)
{
    struct scaling_action action = scaling_next(scaling, now);
    struct replica *replica = &scaling->replicas[action.replica];
    int active = scaling_count(scaling, REPLICA_ACTIVE);
    if (action.kind == SCALING_NONE)
        return false;
    if (action.kind == SCALING_PARK)
        assert_true(replica->state == REPLICA_DRAINING && !replica->busy && !replica->runs &&
                    (active > 0 || !scaling->adapters));
    if (action.kind == SCALING_DRAIN)
        assert_true(active > MAX(MIN(scaling->min_active, scaling->max_active), scaling->needed_for_claims) &&
                    (!replica->busy || active > scaling->max_active));
    replica->state = action.kind == SCALING_PARK    ? REPLICA_PARKED
                     : action.kind == SCALING_DRAIN ? REPLICA_DRAINING
                                                    : REPLICA_ACTIVE;
    replica->since = now;
    return true;
}

TEST(nothing_in_use_parks_and_the_replicas_settle_at_what_is_needed)
{
    struct replica replicas[REPLICAS] = {0};
    struct scaling scaling = {replicas, REPLICAS, .idle_timeout = 10};
    for (int now = 0; now < 20000; now += 5) {
        bool quiet = now % 100 >= 70;
        scaling.min_active = quiet ? scaling.min_active : unit_between(0, 2);
        scaling.max_active = quiet ? scaling.max_active : unit_between(1, REPLICAS);
        scaling.needed_for_claims = quiet ? scaling.needed_for_claims : unit_between(0, 1) * unit_between(0, REPLICAS);
        scaling.wanted = quiet ? 0 : unit_between(0, 1) * unit_between(0, REPLICAS + 1);
        scaling.adapters = !quiet && scaling_count(&scaling, REPLICA_PARKED) < REPLICAS && unit_between(0, 1);
        for (struct replica *replica = replicas; replica < replicas + REPLICAS; replica++) {
            replica->busy = !quiet && replica->state != REPLICA_PARKED && unit_between(0, 2) == 0;
            replica->runs = !quiet && replica->state != REPLICA_PARKED && unit_between(0, 2) == 0;
        }
        for (int actions = 0; apply_action(&scaling, now); actions++)
            assert_true(actions < 3 * REPLICAS);
        assert_true(scaling_count(&scaling, REPLICA_ACTIVE) > 0 || scaling.wanted == 0);
        if (now % 100 == 95) {
            assert_int_equal(scaling_count(&scaling, REPLICA_ACTIVE),
                             MAX(MIN(scaling.min_active, scaling.max_active), scaling.needed_for_claims));
            assert_int_equal(scaling_count(&scaling, REPLICA_DRAINING), 0);
        }
    }
}

SUITE(scaling, CASE(nothing_in_use_parks_and_the_replicas_settle_at_what_is_needed))
