#!/usr/bin/env bash
# Runs tinkerd on the CPUs of one node. For GPUs, see one-gpu-node.sbatch.
#
#     sbatch scripts/slurm/one-node.sbatch --model NAME_OR_DIR [options]
#
# Each Slurm task becomes a worker, a process that computes. The head, which answers clients, needs no task.
# Change the numbers of nodes, tasks and CPUs below, or give them to sbatch before this script's name.
# Two minutes before its time limit, the job saves its training runs and goes back in the queue.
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

# exec replaces this shell, so that the signal that Slurm sends before the time limit reaches tinkerd.
exec "${TINKERD:-tinkerd}" launch --host 0.0.0.0 --requeue "$@"
