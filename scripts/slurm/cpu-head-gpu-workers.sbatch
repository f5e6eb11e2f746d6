#!/usr/bin/env bash
# Runs tinkerd with its head (the process that answers clients) alone on a CPU node, and one worker for each GPU.
#
#     sbatch scripts/slurm/cpu-head-gpu-workers.sbatch --model NAME_OR_DIR [options]
#
# This is a heterogeneous job with two parts: the head above the hetjob line, and the workers below it.
# Add a --partition to each part. In the second part, set the numbers of nodes, GPUs and tasks (one for each GPU).
# Two minutes before its time limit, the job saves its training runs and goes back in the queue.
# The state directory must be on a shared file system. Set TINKERD if the program is not on the PATH.
#
#SBATCH --job-name=tinkerd
#SBATCH --output=tinkerd-%j.out
#SBATCH --open-mode=append
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=2
#SBATCH hetjob
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=2
#SBATCH --gres=gpu:2
#SBATCH --cpus-per-task=2

# This uses srun because mpirun would start only the first part of the job. exec replaces this shell, so that the
# signal that Slurm sends before the time limit reaches srun, which passes it on to tinkerd.
exec srun --mpi=pmix --het-group=0,1 "${TINKERD:-tinkerd}" --host 0.0.0.0 --requeue "$@"
