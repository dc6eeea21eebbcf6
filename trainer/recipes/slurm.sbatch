#!/usr/bin/env bash
# A job on SLURM, with one torchrun per node. It takes the same arguments as `moescope train`:
#
#   sbatch --nodes 4 slurm.sbatch qwen3-30b-a3b --out /shared/runs/first --set data.path=/shared/shards
#
# Five minutes before the time limit, SIGTERM makes the job stop with a checkpoint. Submit it again to continue.
#SBATCH --job-name=moescope
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

export NODES="$SLURM_JOB_NUM_NODES"
export MASTER_ADDR="${MASTER_ADDR:-$(hostname)}"  # This script runs on the job's first node.
export MASTER_PORT="${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}"

# sbatch runs a copy of this file, so its neighbour is found through the package.
recipes="$(python -c 'import moescope.trainer as t; print(t.__path__[0])')/recipes"

# When the job is cancelled or pre-empted this shell gets SIGTERM too, and must outlive the checkpoint.
trap : TERM
srun --kill-on-bad-exit=1 bash "$recipes/torchrun.sh" "$@"
