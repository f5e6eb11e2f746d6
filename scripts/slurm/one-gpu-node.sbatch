#!/usr/bin/env bash
# Runs tinkerd on one node, with a worker for each GPU.
#
#     sbatch --gpus-per-node=4 scripts/slurm/one-gpu-node.sbatch --model Qwen/Qwen3-32B --ranks-per-replica 2
#
# This makes two copies of the model, each on two GPUs. tinkerd plan tells you how many GPUs a copy needs.
# Options before this script's name go to Slurm, and replace those below. Add your cluster's --partition or --account.
# The job's cores and memory grow with its GPUs. The memory holds clients' requests, and adapters that wait for a GPU.
# Two minutes before its time limit, the job saves its training runs and goes back in the queue.
# Submit it from a folder on a shared file system, which gets the state directory and the caches.
# Set TINKERD if the program is not on the PATH.
#
#SBATCH --job-name=tinkerd
#SBATCH --output=tinkerd-%j.out
#SBATCH --open-mode=append
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --nodes=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-gpu=8
#SBATCH --mem-per-gpu=96G

# A model takes up to a terabyte, which few home directories hold. It is downloaded once, for all nodes and later jobs.
# The hub's token stays where `hf auth login` put it.
[[ -n ${HF_HOME:-} ]] || export HF_HUB_CACHE=${HF_HUB_CACHE:-$PWD/cache/hub}

# --cache-dir keeps the model's fingerprint, which saves a requeued job from reading all the weights twice.
# exec replaces this shell, so that the signal that Slurm sends before the time limit reaches tinkerd.
exec "${TINKERD:-tinkerd}" launch --all-gpus --device cuda --cache-dir "$PWD/cache/tinkerd" --host 0.0.0.0 --requeue "$@"
