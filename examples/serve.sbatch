#!/bin/bash
# sbatch --nodes=N --gpus-per-node=N examples/serve.sbatch MODEL YAML [FLAG ...]
#
# It starts a rank on each GPU. ENGINE is trtllm or embedded. The default is trtllm, unless the file
# has pipeline stages, which only the embedded host runs. SRUN_FLAGS holds anything more for srun,
# such as a container. Rank 0 serves on the first node; pass --host 0.0.0.0 to reach it from others.
#SBATCH --job-name=kimi-k3
#SBATCH --nodes=4
#SBATCH --gpus-per-node=4
#SBATCH --exclusive
set -euo pipefail

if (($# < 2)); then
    echo "usage: sbatch --nodes=N --gpus-per-node=N serve.sbatch MODEL YAML [FLAG ...]" >&2
    exit 2
fi
if grep -Eqs 'pipeline_parallel_size: *([2-9]|[1-9][0-9])' <(sed 's/#.*//' "$2" 2> /dev/null); then
    : "${ENGINE:=embedded}"
fi
case ${ENGINE:=trtllm} in
    trtllm) start=(trtllm launch trtllm-llmapi-launch trtllm-serve) ;;
    embedded) start=(serve) ;;
    *) echo "ENGINE is $ENGINE; set it to trtllm or embedded" >&2; exit 2 ;;
esac
read -ra srun_flags <<< "${SRUN_FLAGS:-}"
export TRTLLM_MODELING_V2=${TRTLLM_MODELING_V2:-require}
gpus=${SLURM_GPUS_PER_NODE:-4}  # It may name a type, as in h200:8.

exec srun --mpi=pmix --kill-on-bad-exit=1 --distribution=block \
    --ntasks-per-node="${SLURM_NTASKS_PER_NODE:-${gpus##*:}}" "${srun_flags[@]}" \
    kimi-k3 "${start[@]}" "$1" --config "$2" "${@:3}"
