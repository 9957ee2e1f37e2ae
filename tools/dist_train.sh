#!/usr/bin/env bash
# Trains on several processes: one per GPU, or on the CPU where there is none.
# NNODES, NODE_RANK, MASTER_ADDR and PORT are read as in mmpretrain.
set -euo pipefail
if [ $# -lt 2 ]; then
    echo "usage: $0 CONFIG PROCESSES [flags of tools/train.py]" >&2
    exit 2
fi
root=$(cd "$(dirname "$0")/.." && pwd)
export PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}"
exec "${PYTHON:-python}" -m torch.distributed.run \
    --nnodes "${NNODES:-1}" --node-rank "${NODE_RANK:-0}" --nproc-per-node "$2" \
    --master-addr "${MASTER_ADDR:-127.0.0.1}" --master-port "${PORT:-29500}" \
    -- "$root/tools/train.py" "$1" --launcher pytorch "${@:3}"
