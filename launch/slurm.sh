#!/usr/bin/env bash
# Train under Slurm. Before the time limit it saves and requeues itself, and the next job resumes.
# Usage: sbatch --nodes 4 --gpus-per-node 8 --time 4:00:00 launch/slurm.sh RECIPE [key=value ...]
#SBATCH --job-name=ds-train
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail
[[ $# -gt 0 && -n ${SLURM_JOB_ID:-} ]] || { sed -n '2,3s/^# //p' "$0" >&2; exit 2; }
PATH=$PATH:$PWD/.venv/bin
STOPPED=75

# Only the warning requeues. A stop file and scancel also end in a save, but mean to stop.
warned=
trap 'warned=1; kill -USR1 "$step"' USR1
trap 'warned=' TERM

# Each node's task starts a rank for every GPU that it was given. No task may be killed while it saves.
srun --whole --kill-on-bad-exit=0 --wait=300 ds-train train "$@" &
step=$!
# A signal ends `wait` early, and the second one gives the step's own status.
while kill -0 "$step" 2>/dev/null; do wait "$step"; done
wait "$step"
status=$?

if [[ $warned && $status == "$STOPPED" ]]; then
    echo "saved before the time limit; requeueing job $SLURM_JOB_ID"
    exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
