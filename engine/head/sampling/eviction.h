/* Which samplers the workers hold.
 *
 * A group's runs and samplers share its adapter memory. Runs are admitted against each other alone, and the samplers
 * make do with the rest: when there is too little, idle ones get a file and leave, the least recently used first. Those
 * in use stay even beyond the budget. So does the one that was used last, until something else needs its place. */
#pragma once

#include "engine/head/state.h"

/* Makes room for a sampler, and then its adapter as group_create_adapter does. `size` is from group_adapter_memory. */
uint64_t eviction_create_adapter(struct group *group, struct command command, size_t size, struct error *err);
void eviction_drop_adapter(struct group *group, uint64_t adapter, size_t size);

/* For a run that has been admitted, before its adapter is made, and before a pass that is short of memory. */
void eviction_free_memory(struct group *group);

/* Takes samplers off the workers that are surplus, or whose session is away. It does not wait for the disk. */
void eviction_sweep(struct engine *engine);

/* A group's task, which a sweep pokes while the group is over its budget. The argument is the group. */
void eviction_trim(void *argument);

/* Gives a file to an unnamed sampler that the workers hold and nobody is saving. With the engine's lock held, which it
 * gives up for a while. */
bool eviction_save(struct sampler *sampler, struct error *err);
