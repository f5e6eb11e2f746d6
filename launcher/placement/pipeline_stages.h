/* Decides how many pipeline stages the replicas of each group have.
 *
 * The size of a stage decides how its sums are rounded, so all replicas of a group have the same stages. Unless their
 * number is fixed, they get the fewest that keep every stage on one host, as far as the model and the memory allow. */
#pragma once

#include "launcher/placement/rank_placement.h"

/* Returns the group's number of stages if --pipeline-stages gives it, or if tinkerd launch has kept it from an earlier
 * job. Otherwise returns 0. */
int pipeline_stages_fixed(const struct options *options, int group);

/* Returns the most stages, up to `limit`, into which a replica of `ranks` ranks divides. `limit` is at least 1. */
int pipeline_stages_at_most(int ranks, int limit);

/* Returns the fewest stages with which every stage of a placed group is on one host. */
int pipeline_stages_for_hosts(const struct rank_placement *placement, int group);

/* Gives a placed group that many stages, and each of its ranks its stage. With a `config`, which must allow that many,
 * the ranks also get their layers. */
void pipeline_stages_set(struct rank_placement *placement, int group, int stages, const struct model_config *config);

/* Calls memory_budgets_assign, after lowering each number of stages that is not fixed to what its model allows. If the
 * models do not fit, it tries fewer stages, since those divide the weights more evenly. `configs` is by group. */
bool pipeline_stages_fit(struct rank_placement *placement, const struct options *options,
                         const struct model_config *configs, struct error *err);
