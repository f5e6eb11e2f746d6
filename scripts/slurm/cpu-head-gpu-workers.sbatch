#!/usr/bin/env bash
# tinkerd with its head alone on a CPU node, and a worker for each GPU.
#
#     sbatch scripts/slurm/cpu-head-gpu-workers.sbatch --model NAME_OR_DIR [options]
#
# This is a heterogeneous job. Give each part its partition, and the second its sizes.
# Two minutes before its time limit the job snapshots its runs and goes back in the queue.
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

# mpirun would start only the first part. With exec, Slurm's warning reaches srun, which passes it on.
exec srun --mpi=pmix --het-group=0,1 "${TINKERD:-tinkerd}" --host 0.0.0.0 --requeue "$@"
