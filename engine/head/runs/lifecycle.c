#include "engine/head/runs/lifecycle.h"

#define IN(state) (1U << (state))

static const struct {
    unsigned from; /* a set of states, as bits */
    enum run_state to;
} moves[RUN_EVENT_COUNT] = {
    [EVENT_RESOURCES_QUEUED] = {IN(RUN_UNLOADED) | IN(RUN_WAITING_FOR_RESOURCES), RUN_WAITING_FOR_RESOURCES},
    [EVENT_RESOURCES_GRANTED] = {IN(RUN_UNLOADED) | IN(RUN_WAITING_FOR_RESOURCES), RUN_UNLOADED},
    [EVENT_MEMORY_QUEUED] = {IN(RUN_UNLOADED) | IN(RUN_WAITING_FOR_MEMORY), RUN_WAITING_FOR_MEMORY},
    [EVENT_MEMORY_GRANTED] = {IN(RUN_UNLOADED) | IN(RUN_WAITING_FOR_MEMORY), RUN_LOADED},
    [EVENT_EVICTION_REQUESTED] = {IN(RUN_LOADED) | IN(RUN_EVICTING), RUN_EVICTING},
    [EVENT_CLAIM_RELEASED] = {~(IN(RUN_UNSERVED) | IN(RUN_ENDED)), RUN_UNLOADED},
    [EVENT_JOURNAL_DELETED] = {IN(RUN_UNSERVED) | IN(RUN_UNLOADED), RUN_ENDED},
};

bool lifecycle_move(enum run_state *state, enum run_event event)
{
    if (!(moves[event].from & IN(*state)))
        return false;
    *state = moves[event].to;
    return true;
}

static enum run_action action_when_unloaded(struct run_conditions now)
{
    /* A snapshot in progress is about to trim the journal entries that a restore would start from. */
    if (now.snapshotting)
        return ACTION_SLEEP;
    if (now.has_work)
        return ACTION_LOAD;
    if (now.session_finished)
        return ACTION_END;
    return now.session_inactive && now.claims_resources ? ACTION_RELEASE_RESOURCES : ACTION_SLEEP;
}

static enum run_action action_when_loaded(bool evicting, struct run_conditions now)
{
    /* A run that always has work gives way between two steps, so that runs which take turns each make progress. */
    if (now.has_work && !(evicting && now.between_steps))
        return ACTION_TAKE_ENTRY;
    if (now.snapshotting)
        return ACTION_SLEEP;
    if (now.session_finished && !now.has_work)
        return ACTION_END;
    if (evicting || now.session_inactive || now.no_active_replica)
        return ACTION_EVICT;
    return now.replica_draining ? ACTION_MOVE_GRADIENT : ACTION_SLEEP;
}

enum run_action lifecycle_next_action(enum run_state state, struct run_conditions now)
{
    if (now.server_stopping)
        return lifecycle_is_loaded(state) ? ACTION_SNAPSHOT : ACTION_SLEEP;
    if (state == RUN_UNSERVED)
        return now.session_finished ? ACTION_END : ACTION_SLEEP;
    if (state == RUN_ENDED)
        return now.has_work ? ACTION_REJECT : ACTION_SLEEP;
    return lifecycle_is_loaded(state) ? action_when_loaded(state == RUN_EVICTING, now) : action_when_unloaded(now);
}
