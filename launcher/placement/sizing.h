/* How many replicas the ranks make, and how a host's memory is shared out. These are functions of plain data. */
#pragma once

#include "engine/command.h"
#include "launcher/options/options.h"
#include "launcher/placement/hostlist.h"

/* Each group gets its least, and then replicas are added in turn up to each one's most. Refuses ranks that do not come
 * out as whole replicas, and names the nearest numbers that do. */
bool sizing_replicas(const struct options *options, int ranks, int replicas[MAX_GROUPS], struct error *err);

/* For a job that is yet to be started: -n, or else what the hosts or the groups' sizes add up to. Hosts without a
 * number of ranks are given one. */
bool sizing_ranks(const struct options *options, struct hostlist *hosts, int *ranks, struct error *err);

/* A host and the workers of one group on it, or a GPU and its worker. */
struct host_load {
    const char *name;
    size_t memory;
    int workers;
    int threads;        /* of each, on a CPU */
    struct device *gpu; /* or NULL */
    int group_ranks;    /* with a GPU: in the whole group */
};

/* Refuses a model that cannot be cut into that many slices, or that cannot fit on the host; then it names the smallest
 * replica with which it would, and a token budget that would do instead. */
bool sizing_check(const struct model_config *config, const struct host_load *host, int ranks_per_replica,
                  int token_budget, struct error *err);

/* The least that the host's workers need together. */
size_t sizing_needed(const struct model_config *config, const struct host_load *host, int ranks_per_replica,
                     int token_budget);

/* What is left for each of the host's workers once the weights and the libraries are in. */
size_t sizing_spare_memory(const struct model_config *config, const struct host_load *host, int ranks_per_replica);
