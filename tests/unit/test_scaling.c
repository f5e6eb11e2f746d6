#include "engine/head/groups/scaling.h"
#include "tests/unit/unit.h"

#include <sys/param.h>

#define REPLICAS 4

static bool make_move(struct scaling *scaling, double now)
{
    struct move move = scaling_next(scaling, now);
    struct replica *replica = &scaling->replicas[move.replica];
    int active = scaling_count(scaling, REPLICA_ACTIVE);
    if (move.kind == MOVE_NONE)
        return false;
    if (move.kind == MOVE_PARK)
        assert_true(replica->state == REPLICA_DRAINING && !replica->busy && !replica->holders &&
                    (active > 0 || !scaling->adapters));
    if (move.kind == MOVE_DRAIN)
        assert_true(active > MAX(MIN(scaling->least, scaling->most), scaling->admitted) &&
                    (!replica->busy || active > scaling->most));
    replica->state = move.kind == MOVE_PARK    ? REPLICA_PARKED
                     : move.kind == MOVE_DRAIN ? REPLICA_DRAINING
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
        scaling.least = quiet ? scaling.least : unit_between(0, 2);
        scaling.most = quiet ? scaling.most : unit_between(1, REPLICAS);
        scaling.admitted = quiet ? scaling.admitted : unit_between(0, 1) * unit_between(0, REPLICAS);
        scaling.wanted = quiet ? 0 : unit_between(0, 1) * unit_between(0, REPLICAS + 1);
        scaling.adapters = !quiet && scaling_count(&scaling, REPLICA_PARKED) < REPLICAS && unit_between(0, 1);
        for (struct replica *replica = replicas; replica < replicas + REPLICAS; replica++) {
            replica->busy = !quiet && replica->state != REPLICA_PARKED && unit_between(0, 2) == 0;
            replica->holders = !quiet && replica->state != REPLICA_PARKED && unit_between(0, 2) == 0;
        }
        for (int moves = 0; make_move(&scaling, now); moves++)
            assert_true(moves < 3 * REPLICAS);
        assert_true(scaling_count(&scaling, REPLICA_ACTIVE) > 0 || scaling.wanted == 0);
        if (now % 100 == 95) {
            assert_int_equal(scaling_count(&scaling, REPLICA_ACTIVE),
                             MAX(MIN(scaling.least, scaling.most), scaling.admitted));
            assert_int_equal(scaling_count(&scaling, REPLICA_DRAINING), 0);
        }
    }
}

SUITE(scaling, CASE(nothing_in_use_parks_and_the_replicas_settle_at_what_is_needed))
