/* The last step of a plan: each host's memory among the ranks that were seated there. */
#pragma once

#include "launcher/placement/rank_placement.h"

/* Shares out each host's memory, given each group's model, or says what does not fit. */
bool memory_budgets_assign(struct rank_placement *placement, const struct options *options,
                           const struct model_config *configs, struct error *err);
