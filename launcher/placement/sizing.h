/* Computes how many replicas a job's ranks make, and whether a model fits in a host's or a GPU's memory. These
 * functions depend only on their arguments. */
#pragma once

#include "engine/command.h"
#include "launcher/options/options.h"
#include "launcher/placement/hostlist.h"

/* Computes each group's number of replicas. Each group gets its minimum, and then replicas are added round-robin up
 * to each group's maximum. Fails if the ranks do not make whole replicas, and names the nearest rank counts that do. */
bool sizing_replicas(const struct options *options, int ranks, int replicas[MAX_GROUPS], struct error *err);

/* Computes the number of ranks for a job that has not started: -n, or else the sum of the hosts' ranks, or else
 * enough for every group's maximum. If the hosts have no rank counts, distributes the ranks over them. */
bool sizing_ranks(const struct options *options, struct hostlist *hosts, int *ranks, struct error *err);

/* A host with the workers of one group on it, or a GPU with its worker. */
struct host_load {
    const char *name;
    size_t memory; /* bytes that these workers may use together */
    int workers;
    int threads;        /* per worker, on a CPU */
    struct device *gpu; /* NULL for a host */
    int group_ranks;    /* with a GPU: the number of ranks in the whole group */
};

/* Fails if the model cannot be split into `ranks_per_replica` shards, or does not fit on the host. In the second
 * case, `err` names the smallest replica size that would fit, and a token budget that would fit instead. */
bool sizing_check(const struct model_config *config, const struct host_load *host, int ranks_per_replica,
                  int token_budget, struct error *err);

/* Returns the minimum number of bytes that the host's workers need together. */
size_t sizing_needed(const struct model_config *config, const struct host_load *host, int ranks_per_replica,
                     int token_budget);

/* Returns the bytes that are left for each of the host's workers after the weights and the libraries. */
size_t sizing_pool_size(const struct model_config *config, const struct host_load *host, int ranks_per_replica);
