/* Which group a run or sampler goes to, and when a run may start there. */
#pragma once

#include "engine/head/state.h"

struct group_constraints {
    const char *model;     /* a name that the group must serve, or NULL */
    uint64_t fingerprint;  /* of the weights that it must have, or 0; */
    const char *owner;     /* then, for the message, what belongs to those weights */
    const char *made_for;  /* and what they were called */
    const char *resources; /* as JSON; NULL or empty for none */
    const char *group;     /* to prefer, or NULL */
};

/* Among the groups that could ever grant the wish, the first that could at once, or else the first. */
struct group *admission_choose_group(struct engine *engine, const struct group_constraints *constraints,
                                     struct error *err);

/* Claims the run's resources, if it has not yet. */
bool admission_claim_resources(struct run *run, struct error *err);
void admission_release_all(struct run *run);

/* The same, and then room for its adapter, which other runs are asked to make. Tells whether it may use the workers. If
 * not, its task is poked when it may. */
bool admission_request(struct run *run, bool *admitted, struct error *err);
void admission_release_memory(struct run *run);

/* From its next admission on, the run claims a room that keeps all adapters within the shortage's limit. Returns false
 * if its present room does that already. */
bool admission_enlarge_claim(struct run *run, struct memory_shortage shortage);

/* With the engine's lock held, after a group's budget has changed. */
void admission_notify(struct group *group);
