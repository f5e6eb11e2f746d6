/* The last step of planning a job: dividing each host's memory among the workers that were placed on it. */
#pragma once

#include "launcher/placement/rank_placement.h"

/* Sets each worker's needed_memory and pool_size, and each group's lora_sizes. `configs` has each group's model.
 * Fails, with advice, if a model does not fit on its hosts, or is beyond a GPU's limits. */
bool memory_budgets_assign(struct rank_placement *placement, const struct options *options,
                           const struct model_config *configs, struct error *err);

/* Returns whether every worker of a placed group has a GPU. */
bool memory_budgets_has_gpus(const struct rank_placement *placement, int group);
