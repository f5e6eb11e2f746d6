/* What tinkerd asks of Slurm, through scontrol. Nothing here is needed to run under it, so failures are only logged. */
#pragma once

#include "launcher/placement/host.h"

/* NULL outside a job. */
const char *slurm_job(void);

/* Adds the job's GRES and each node's features to the hosts' custom resources, and keeps them to the processors and the
 * memory that the job was given, which Slurm does not always enforce. */
void slurm_describe_hosts(struct host *hosts, int count);

void slurm_requeue(void);

/* Gives up the job's other nodes, and brings this process's environment up to date. Returns whether it did. */
bool slurm_shrink(const struct hostlist *kept);

/* How to reach the port from a laptop. */
void slurm_log_tunnel(const char *host, int port);
