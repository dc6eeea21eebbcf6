#!/usr/bin/env bash
# One node's share of a job. Run it on every node, with the same arguments as `moescope train`:
#
#   NODES=4 NODE_RANK=0 MASTER_ADDR=node0 bash torchrun.sh qwen3-30b-a3b --out /shared/runs/first --set data.path=...
#
# It always resumes, so the same command starts a run and continues it. The run's folder must be on a shared disk.
# SIGTERM or Ctrl-C stops the job with a checkpoint, however long that takes. A second Ctrl-C does not wait.
set -euo pipefail

# torchrun kills its ranks 30 seconds after it gets SIGTERM or SIGINT, too soon for a step and a checkpoint. So it is
# made to ignore both, and this shell tells the ranks through a file, which they look for in every step.
scratch="$(mktemp -d)"
export MOESCOPE_STOP_FILE="$scratch/stop"
trap 'rm -rf "$scratch"' EXIT
trap 'touch "$MOESCOPE_STOP_FILE"' TERM
trap 'if [[ -e $MOESCOPE_STOP_FILE ]]; then kill -HUP "$agent"; else touch "$MOESCOPE_STOP_FILE"; fi' INT

(
    trap '' TERM INT
    exec torchrun --signals-to-handle SIGHUP,SIGQUIT \
        --nnodes "${NODES:-1}" --node-rank "${NODE_RANK:-${SLURM_NODEID:-0}}" \
        --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
        --master-addr "${MASTER_ADDR:-127.0.0.1}" --master-port "${MASTER_PORT:-29500}" \
        -m moescope.cli train "$@" --resume
) &
agent=$!

# A trapped signal ends `wait` early, with torchrun still running.
until wait "$agent"; do
    status=$?
    kill -0 "$agent" 2>/dev/null || exit "$status"
done
# Ranks that stopped before the last step say so in the file.
if [[ -s $MOESCOPE_STOP_FILE ]]; then exit 143; fi
