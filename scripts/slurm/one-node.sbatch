#!/usr/bin/env bash
# tinkerd on one node.
#
#     sbatch scripts/slurm/one-node.sbatch --model NAME_OR_DIR [options]
#
# Each task is a worker; the head needs none. Change the sizes here, or give them to sbatch.
# Two minutes before its time limit the job snapshots its runs and goes back in the queue.
# The state directory must be on a shared file system. Set TINKERD if the program is not on the PATH.
#
#SBATCH --job-name=tinkerd
#SBATCH --output=tinkerd-%j.out
#SBATCH --open-mode=append
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=4

# With exec, Slurm's warning reaches tinkerd and not this shell.
exec "${TINKERD:-tinkerd}" launch --host 0.0.0.0 --requeue "$@"
