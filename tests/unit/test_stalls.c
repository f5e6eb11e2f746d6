/* Tests of which ranks are named for a hang. */
#include "engine/stalls.h"
#include "tests/unit/unit.h"

#define RANKS 4
#define LIMIT 20

static const struct progress idle = {.advanced = true, .command = PROGRESS_NO_COMMAND};

/* Has the ranks report the same progress at every tick. Returns the suspects as bits, or 0 if nothing hangs. */
static unsigned suspects_of(const struct progress progress[RANKS])
{
    struct stall ranks[RANKS] = {0};
    for (int tick = 0; tick < 10 * LIMIT; tick++) {
        for (int rank = 0; rank < RANKS; rank++)
            stalls_record(&ranks[rank], &progress[rank]);
        if (!stalls_tick(ranks, RANKS, LIMIT))
            continue;
        assert_in_range(tick, LIMIT, 2 * LIMIT);
        unsigned suspects = 0;
        for (int rank = 0; rank < RANKS; rank++)
            suspects |= (unsigned)ranks[rank].suspect << rank;
        return suspects;
    }
    return 0;
}

TEST(waiting_is_excused_by_progress_in_the_same_or_an_earlier_command_only)
{
    struct progress ranks[RANKS] = {
        idle, {.polled_peers = true, .command = 7}, {.command = 7, .blocking_collectives = 1}, {true, .command = 6}};
    assert_int_equal(suspects_of(ranks), 0);
    ranks[3].command = 7;
    assert_int_equal(suspects_of(ranks), 0);
    ranks[3].command = 8;
    assert_int_equal(suspects_of(ranks), 1 << 2);
}

TEST(a_rank_that_waits_for_nobody_has_no_excuse)
{
    struct progress ranks[RANKS] = {idle, {.polled_peers = true, .command = 7}, {.command = 7}, {true, .command = 6}};
    assert_int_equal(suspects_of(ranks), 1 << 2);
}

TEST(of_blocked_gpus_those_that_are_furthest_behind_are_named)
{
    struct progress ranks[RANKS] = {idle,
                                    {.command = 7, .blocking_collectives = 40},
                                    {.command = 7, .blocking_collectives = 39},
                                    {.command = 8, .blocking_collectives = 1}};
    assert_int_equal(suspects_of(ranks), 1 << 2);
    ranks[2].blocking_collectives = 40;
    assert_int_equal(suspects_of(ranks), 1 << 1 | 1 << 2);
}

TEST(gpus_of_different_stages_are_not_compared_by_their_collectives)
{
    struct progress ranks[RANKS] = {{.command = 7, .blocking_collectives = 40},
                                    {.command = 7, .blocking_collectives = 39},
                                    {.command = 7, .blocking_collectives = 2, .stage = 1},
                                    {.command = 7, .blocking_collectives = 2, .stage = 1}};
    assert_int_equal(suspects_of(ranks), 1 << 1 | 1 << 2 | 1 << 3);
    ranks[2].polled_peers = ranks[3].polled_peers = true;
    assert_int_equal(suspects_of(ranks), 1 << 1);
}

SUITE(stalls, CASE(waiting_is_excused_by_progress_in_the_same_or_an_earlier_command_only),
      CASE(a_rank_that_waits_for_nobody_has_no_excuse), CASE(of_blocked_gpus_those_that_are_furthest_behind_are_named),
      CASE(gpus_of_different_stages_are_not_compared_by_their_collectives))
