/* The hosts that `tinkerd plan` assumes, since no job is running that could report its own. They all have the hardware
 * of --topology, or of this machine. With --gpu-memory or --gpus-per-host and no topology, they are imaginary: nothing
 * is known of them but their GPUs and --host-memory, and they have enough of everything else. */
#pragma once

#include "launcher/placement/rank_placement.h"

struct planned_hardware {
    struct host host;
    uint64_t visible_gpus;
    int gpus_per_host; /* what to assume when cutting replicas into stages; at least 1 */
    bool is_imaginary;
};

bool planned_hosts_describe(const struct options *options, struct planned_hardware *out, struct error *err);

/* Lists the hosts of --hosts, or else those that the configuration file names. The list may be empty. */
bool planned_hosts_list(const struct options *options, struct hostlist *hosts, struct error *err);

/* Fills an empty list with the hosts for a job of `ranks` ranks, and gives each its ranks. That is one host, unless
 * `one_gpu_each` asks for as many as give every worker a GPU. */
bool planned_hosts_add(const struct options *options, const struct planned_hardware *hardware, int ranks,
                       bool one_gpu_each, struct hostlist *hosts, struct error *err);

/* Places the job on the hosts. Call rank_placement_free even if this fails. */
bool planned_hosts_place(const struct options *options, const struct planned_hardware *hardware,
                         const struct hostlist *hosts, int ranks, struct rank_placement *out, struct error *err);
