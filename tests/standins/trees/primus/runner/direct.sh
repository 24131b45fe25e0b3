#!/bin/bash
set -eu -o pipefail
[ "${1:-}" = direct ] || { echo "Unknown mode: ${1:-}" >&2; exit 2; }
[ -d "${ROCM_HOME:-/opt/rocm}/lib" ] || exit 1
root=$(dirname "$(dirname "$(realpath "$0")")")
for tool in python python3 pip rocm-smi; do
    command -v "$tool" >/dev/null || { echo "$tool: command not found" >&2; exit 127; }
done
if [ ! -d "${MAXTEXT_PATH:-$root/third_party/maxtext}" ]; then
    echo "Backend path not found for 'maxtext'" >&2
    exit 1
fi
# The real one would download what is missing; here that is a failure.
pip install --quiet --no-index -r "$root/requirements-jax.txt"
python -c 'import loguru, yaml'
echo "stand-in Primus: $*"
[[ " $* " == *" --config "* ]] || exit 0

shift
final=() script=primus/cli/main.py
while [ "$1" != -- ]; do
    case $1 in
    --env) final+=("$2") && export "${2?}" ;;
    --script) script=$2 ;;
    *) echo "Unknown option: $1" >&2 && exit 2 ;;
    esac
    shift 2
done
shift

mkdir -p logs
export PYTHONPATH=$root:${PYTHONPATH:-}
HIP_VISIBLE_DEVICES=$(seq -s, 0 $((${GPUS_PER_NODE:-8} - 1)))
export HIP_VISIBLE_DEVICES JAX_COORDINATOR_IP=${MASTER_ADDR:-localhost} JAX_COORDINATOR_PORT=${MASTER_PORT:-1234}
[ "${USING_AINIC:-0}" != 1 ] || export NCCL_IB_TC=${NCCL_IB_TC:-104}
bash "$root/runner/prepare.sh" "$@"
if [ "$(cat "$root/RELEASE")" = v26.5 ]; then
    export XLA_FLAGS="--xla_gpu_enable_triton_gemm=false --xla_gpu_autotune_level=0" NVTE_CK_IS_V3_ATOMIC_FP32=0
fi
for assignment in "${final[@]}"; do
    export "${assignment?}"
done
python3 "$script" "$@" 2>&1 | tee logs/log.txt
