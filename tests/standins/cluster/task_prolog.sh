#!/bin/sh
# Slurm runs this before each task. It notes what the step was granted.
[ -n "${SLURM_STEP_ID-}" ] || exit 0
lab=${SLURM_CONF%/*}
echo "$SLURM_JOB_ID $SLURMD_NODENAME ${SLURM_STEP_GPUS-} $SLURM_CPUS_ON_NODE" >>"$lab/grants"
# As ConstrainDevices=yes does with cgroups, hide the GPUs from a step that was granted none.
if [ -e "$lab/gres.conf" ] && [ -z "${SLURM_STEP_GPUS-}" ]; then
    echo "export ROCR_VISIBLE_DEVICES=none"
fi
