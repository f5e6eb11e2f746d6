/* Decides which group a run or sampler goes to, and when a run may be loaded there.
 *
 * A run makes two claims on its group, one after the other: for the custom resources that its client asked for, and
 * for memory for its adapter. A claim that cannot be granted waits in a queue. These functions cause the moves
 * between a run's states that runs/lifecycle.h lists. */
#pragma once

#include "engine/head/state.h"

/* What a run, sampler or checkpoint needs of a group. */
struct group_constraints {
    const char *model;     /* a name that the group must serve, or NULL */
    uint64_t fingerprint;  /* the base weights that the group must have, or 0 */
    const char *owner;     /* with a fingerprint, for the error message: what needs those weights */
    const char *made_for;  /* likewise: the name that those weights had */
    const char *resources; /* custom resources as JSON; NULL or empty for none */
    const char *group;     /* the name of a group to prefer, or NULL */
};

/* Returns a group that can meet the constraints: the preferred one, or else the first that has the resources free,
 * or else the first. Fails if no group ever could. */
struct group *admission_choose_group(struct engine *engine, const struct group_constraints *constraints,
                                     struct error *err);

/* Claims only the run's resources. At start, this puts the stored runs back in their queue. */
bool admission_claim_resources(struct run *run, struct error *err);

/* Claims the run's resources and then its memory, asking another run to unload if need be. `admitted` tells whether
 * both are granted. If not, the run's task is woken when it should call this again. */
bool admission_request(struct run *run, bool *admitted, struct error *err);

/* These give up the run's memory claim, or both its claims, whether granted or queued. */
void admission_release_memory(struct run *run);
void admission_release_all(struct run *run);

/* Enlarges the memory claim of the run's next admission, so that all adapters together stay within the shortage's
 * limit. Returns false if the run's claim is that large already. */
bool admission_enlarge_claim(struct run *run, struct memory_shortage shortage);

/* Wakes the runs whose claims can now be granted. Call with the engine's lock held, after a budget has changed. */
void admission_notify(struct group *group);
