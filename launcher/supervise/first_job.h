/* Decides the ranks and hosts of the first job that tinkerd launch starts. */
#pragma once

#include "launcher/supervise/mpirun.h"

/* Fills in the ranks and hosts of `spec`. With --all-gpus, every GPU gets a worker. Otherwise the size comes from the
 * first of these that gives one: -n or --hosts, the Slurm job's tasks, the groups' most replicas, and the GPUs.
 *
 * Counting GPUs may start threads, so block the signals that the launcher waits for first. */
bool first_job_size(struct options *options, const struct forwarded_args *forwarded, struct job_spec *spec,
                    struct error *err);
