/* Gives samplers their turns at a group's adapter memory.
 *
 * A sampler with samples to compute claims its memory in the same queue as runs do (groups/admission.h), and keeps it
 * until those samples have finished. An idle sampler claims nothing, and stays loaded only while there is room: see
 * eviction.h.
 *
 * - One tenant's samplers claim at most half of the memory, unless there is only one. So others find room at once.
 * - One sampler of the group may have a turn without a claim. If no sampler has a turn, that is the next to ask, so a
 *   run that fills the memory need not unload for its own sampler at every step.
 * - A claim that waits makes runs unload. If no run is loaded, the largest sampler becomes the one without a claim, so
 *   nobody waits for a single sampler's samples. If that is not enough, the sampler whose turn has been longest gives
 *   way.
 *
 * Nothing that holds memory waits for more of it, so there is no deadlock. */
#pragma once

#include <stdbool.h>

struct group;
struct sampler;

enum turn_state {
    TURN_NONE,
    TURN_OVER_SHARE, /* it waits for its tenant's other samplers */
    TURN_CLAIMING,   /* it waits in the group's queue */
    TURN_GRANTED,
    TURN_ENDING, /* it gives way: its samples go on, and new ones wait for its next turn */
};

/* The function of a group's `samplers.turns` task. The argument is the group. */
void turns_task(void *argument);

/* Call the functions below with the engine's lock held. */

/* Asks for a turn, unless the sampler has one or waits for one. Its size must be known, and it must be loaded or have a
 * file. samplers_begin_turn is called when the turn comes, which may be at once. */
void turns_request(struct sampler *sampler);

/* Ends the sampler's turn, or its wait for one, if nothing needs that any more. It starts no sample by itself. */
void turns_release(struct sampler *sampler);

/* Has the task look at the group's samplers again. Call after a claim on its memory is made or freed. */
void turns_wake(struct group *group);

static inline bool turn_is_held(enum turn_state state)
{
    return state == TURN_GRANTED || state == TURN_ENDING;
}
