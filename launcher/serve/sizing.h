/* How many replicas the ranks make, and how a host's memory is shared out. These are functions of plain data. */
#pragma once

#include "engine/command.h"

/* Refuses ranks that do not make whole replicas, and names the nearest numbers that do. */
bool sizing_layout(int ranks, int ranks_per_replica, struct layout *out, struct error *err);

struct host_load {
    const char *name;
    size_t memory;
    int workers;
};

/* Refuses a model that cannot be cut into that many slices, or that cannot fit on the host; then it names the smallest
 * replica with which it would. */
bool sizing_check(const struct model_config *config, const struct host_load *host, int ranks_per_replica,
                  int token_budget, struct error *err);

/* What is left for each of the host's workers once the weights are in. */
size_t sizing_spare_memory(const struct model_config *config, const struct host_load *host, int ranks_per_replica);
