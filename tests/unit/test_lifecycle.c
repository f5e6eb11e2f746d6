/* The state machine of a run, with no workers, disk or MPI. */
#include "engine/head/runs/lifecycle.h"
#include "tests/unit/unit.h"

#define CONDITION_COUNT 9

/* Bit i of `bits` is the i-th condition. A finished session is always inactive. */
static struct run_conditions conditions_from(unsigned bits)
{
    return (struct run_conditions){
        .has_work = bits & 1,
        .between_steps = bits & 2,
        .snapshotting = bits & 4,
        .claims_resources = bits & 8,
        .session_inactive = bits & (16 | 32),
        .session_finished = bits & 32,
        .replica_draining = bits & 64,
        .no_active_replica = bits & 128,
        .server_stopping = bits & 256,
    };
}

#define assert_action(state, action, ...) \
    assert_int_equal(lifecycle_next_action(state, (struct run_conditions){__VA_ARGS__}), action)

#define assert_move(state, event, result)             \
    do {                                              \
        assert_true(lifecycle_move(&(state), event)); \
        assert_int_equal(state, result);              \
    } while (0)

TEST(a_run_waits_for_resources_and_then_memory_before_it_executes)
{
    enum run_state run = RUN_UNLOADED;
    assert_action(run, ACTION_SLEEP, .has_work = false);
    assert_action(run, ACTION_LOAD, .has_work = true);
    assert_move(run, EVENT_RESOURCES_QUEUED, RUN_WAITING_FOR_RESOURCES);
    assert_false(lifecycle_move(&run, EVENT_MEMORY_GRANTED));
    assert_action(run, ACTION_LOAD, .has_work = true, .claims_resources = true);
    assert_move(run, EVENT_RESOURCES_GRANTED, RUN_UNLOADED);
    assert_move(run, EVENT_MEMORY_QUEUED, RUN_WAITING_FOR_MEMORY);
    assert_false(lifecycle_move(&run, EVENT_EVICTION_REQUESTED));
    assert_action(run, ACTION_LOAD, .has_work = true, .claims_resources = true);
    assert_move(run, EVENT_MEMORY_GRANTED, RUN_LOADED);
    assert_action(run, ACTION_TAKE_ENTRY, .has_work = true, .between_steps = true);
    assert_action(run, ACTION_SLEEP, .has_work = false);
}

TEST(a_busy_run_gives_up_its_memory_only_between_steps)
{
    enum run_state run = RUN_LOADED;
    assert_move(run, EVENT_EVICTION_REQUESTED, RUN_EVICTING);
    assert_action(run, ACTION_TAKE_ENTRY, .has_work = true);
    assert_action(run, ACTION_EVICT, .has_work = false);
    assert_action(run, ACTION_EVICT, .has_work = true, .between_steps = true);
    assert_action(run, ACTION_SLEEP, .has_work = true, .between_steps = true, .snapshotting = true);
    assert_move(run, EVENT_CLAIM_RELEASED, RUN_UNLOADED);
    assert_action(run, ACTION_LOAD, .has_work = true);
}

TEST(a_silent_client_loses_its_memory_and_then_its_resources_but_not_its_run)
{
    assert_action(RUN_LOADED, ACTION_EVICT, .session_inactive = true, .claims_resources = true);
    assert_action(RUN_UNLOADED, ACTION_RELEASE_RESOURCES, .session_inactive = true, .claims_resources = true);
    assert_action(RUN_WAITING_FOR_RESOURCES, ACTION_RELEASE_RESOURCES, .session_inactive = true,
                  .claims_resources = true);
    assert_action(RUN_UNLOADED, ACTION_SLEEP, .session_inactive = true);
    assert_action(RUN_UNLOADED, ACTION_SLEEP, .claims_resources = true);
}

TEST(an_idle_run_lets_replicas_park)
{
    assert_action(RUN_LOADED, ACTION_MOVE_GRADIENT, .replica_draining = true);
    assert_action(RUN_LOADED, ACTION_EVICT, .replica_draining = true, .no_active_replica = true);
}

TEST(only_a_run_that_holds_nothing_can_end_and_nothing_follows_the_end)
{
    for (enum run_state before = 0; before < RUN_STATE_COUNT; before++) {
        for (enum run_event event = 0; event < RUN_EVENT_COUNT; event++) {
            enum run_state after = before;
            if (!lifecycle_move(&after, event)) {
                assert_int_equal(after, before);
                continue;
            }
            assert_int_not_equal(before, RUN_ENDED);
            assert_int_not_equal(after, RUN_UNSERVED);
            assert_true(before != RUN_UNSERVED || after == RUN_ENDED);
            assert_true(after != RUN_ENDED || before == RUN_UNSERVED || before == RUN_UNLOADED);
            if (lifecycle_is_loaded(after) != lifecycle_is_loaded(before))
                assert_int_equal(event, lifecycle_is_loaded(after) ? EVENT_MEMORY_GRANTED : EVENT_CLAIM_RELEASED);
        }
    }
}

/* What must hold for no step to be lost, and no request to be left unanswered. */
static void check_action(enum run_state run, struct run_conditions now)
{
    enum run_action action = lifecycle_next_action(run, now);
    bool needs_adapter = action == ACTION_TAKE_ENTRY || action == ACTION_MOVE_GRADIENT || action == ACTION_SNAPSHOT ||
                         action == ACTION_EVICT;
    assert_true(!needs_adapter || lifecycle_is_loaded(run));
    if (now.server_stopping) {
        assert_int_equal(action, lifecycle_is_loaded(run) ? ACTION_SNAPSHOT : ACTION_SLEEP);
        return;
    }
    if (action == ACTION_LOAD || action == ACTION_RELEASE_RESOURCES)
        assert_true(run == RUN_UNLOADED || lifecycle_is_waiting(run));
    if (action == ACTION_END)
        assert_true(now.session_finished && run != RUN_ENDED && (!now.has_work || run == RUN_UNSERVED));
    if (now.snapshotting && run != RUN_UNSERVED && run != RUN_ENDED)
        assert_true(action == ACTION_SLEEP || action == ACTION_TAKE_ENTRY);
    /* The end of a snapshot wakes the run, so only then may it sleep with something left to do. */
    if (action == ACTION_SLEEP && !now.snapshotting) {
        assert_true(!now.has_work || run == RUN_UNSERVED);
        assert_true(!now.session_finished || run == RUN_ENDED);
        assert_int_not_equal(run, RUN_EVICTING);
    }
}

TEST(every_action_is_safe_in_every_state_under_all_conditions)
{
    assert_int_equal(sizeof(struct run_conditions), CONDITION_COUNT * sizeof(bool));
    for (enum run_state run = 0; run < RUN_STATE_COUNT; run++)
        for (unsigned bits = 0; bits < 1U << CONDITION_COUNT; bits++)
            check_action(run, conditions_from(bits));
}

SUITE(lifecycle, CASE(a_run_waits_for_resources_and_then_memory_before_it_executes),
      CASE(a_busy_run_gives_up_its_memory_only_between_steps),
      CASE(a_silent_client_loses_its_memory_and_then_its_resources_but_not_its_run),
      CASE(an_idle_run_lets_replicas_park), CASE(only_a_run_that_holds_nothing_can_end_and_nothing_follows_the_end),
      CASE(every_action_is_safe_in_every_state_under_all_conditions))
