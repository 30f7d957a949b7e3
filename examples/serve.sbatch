#!/bin/bash
# sbatch examples/serve.sbatch MODEL YAML [FLAG ...]
#
# ENGINE is trtllm (the default) or embedded. SRUN_FLAGS holds anything more for srun, such as a
# container. Rank 0 serves on the first node; pass --host 0.0.0.0 to reach it from others.
#SBATCH --job-name=kimi-k3
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --exclusive
set -euo pipefail

if (($# < 2)); then
    echo "usage: sbatch serve.sbatch MODEL YAML [FLAG ...]" >&2
    exit 2
fi
case ${ENGINE:=trtllm} in
    trtllm) start=(trtllm launch trtllm-llmapi-launch trtllm-serve) ;;
    embedded) start=(serve) ;;
    *) echo "ENGINE is $ENGINE; set it to trtllm or embedded" >&2; exit 2 ;;
esac
read -ra srun_flags <<< "${SRUN_FLAGS:-}"
export TRTLLM_MODELING_V2=${TRTLLM_MODELING_V2:-require}

exec srun --mpi=pmix --kill-on-bad-exit=1 "${srun_flags[@]}" \
    kimi-k3 "${start[@]}" "$1" --config "$2" "${@:3}"
