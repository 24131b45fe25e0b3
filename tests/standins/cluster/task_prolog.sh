#!/bin/sh
# Slurm runs this before each task. It notes what the step was granted.
# A batch script has no step id, or in a current Slurm one that is no step's.
case ${SLURM_STEP_ID-} in "" | *[!0-9]* | 42949*) exit 0 ;; esac
lab=${SLURM_CONF%/*}
echo "$SLURM_JOB_ID $SLURMD_NODENAME ${SLURM_STEP_GPUS-} $SLURM_CPUS_ON_NODE" >>"$lab/grants"
# As ConstrainDevices=yes does with cgroups, hide the GPUs from a step that was granted none.
if [ -e "$lab/gres.conf" ] && [ -z "${SLURM_STEP_GPUS-}" ]; then
    echo "export ROCR_VISIBLE_DEVICES=none"
fi
