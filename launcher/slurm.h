/* Talks to Slurm through scontrol. A job runs under Slurm without any of these calls, so their failures are only
 * logged. Outside a Slurm job they do nothing. */
#pragma once

#include "launcher/placement/host.h"

/* Returns the id of the Slurm job, or NULL outside a job. */
const char *slurm_job(void);

/* Adds the job's GRES and each node's features to the hosts' custom resources. Also limits each host to the
 * processors and memory that the job was given, which Slurm does not always enforce. */
void slurm_describe_hosts(struct host *hosts, int count);

/* Lists the job's nodes in Slurm's order, each with the number of GPUs that the job has there as its `ranks`. Call it
 * only in a job, and free the list even if it fails. */
bool slurm_list_gpus(struct hostlist *nodes, struct error *err);

/* Makes all of the job's GPUs visible to the ranks of a later mpirun. If they were asked for in total or for each task,
 * that takes rewriting this process's SLURM_* variables, and fails unless every node has equally many. */
bool slurm_restate_gpus(void);

/* Puts the job back in Slurm's queue. */
void slurm_requeue(void);

/* Releases the job's nodes that are not in `kept`, and updates this process's SLURM_* variables to match. Returns
 * whether the job shrank. */
bool slurm_shrink(const struct hostlist *kept);

/* Logs the ssh command that forwards the server's port to a machine outside the cluster. */
void slurm_log_tunnel(const char *host, int port);
