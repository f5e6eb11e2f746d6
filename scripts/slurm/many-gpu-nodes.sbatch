#!/usr/bin/env bash
# Runs tinkerd on several whole nodes, with a worker for each GPU.
#
#     sbatch --nodes=4 scripts/slurm/many-gpu-nodes.sbatch --model Qwen/Qwen3.5-397B-A17B --ranks-per-replica 16
#
# This makes two copies of the model, each on two nodes and with a pipeline stage on each. tinkerd plan tells you how
# many GPUs a copy needs. If a node is lost, the job goes on without the copies that were on it.
# Options before this script's name go to Slurm, and replace those below. Add your cluster's --partition or --account.
# --exclusive and --mem=0 ask for all of each node's cores and memory.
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
#SBATCH --no-kill
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0

# A model takes up to a terabyte, which few home directories hold. It is downloaded once, for all nodes and later jobs.
# The hub's token stays where `hf auth login` put it.
[[ -n ${HF_HOME:-} ]] || export HF_HUB_CACHE=${HF_HUB_CACHE:-$PWD/cache/hub}

# --cache-dir keeps the model's fingerprint, which saves a requeued job from reading all the weights twice.
# exec replaces this shell, so that the signal that Slurm sends before the time limit reaches tinkerd.
exec "${TINKERD:-tinkerd}" launch --all-gpus --device cuda --cache-dir "$PWD/cache/tinkerd" --host 0.0.0.0 --requeue "$@"
