#!/usr/bin/env bash
# Train under Slurm. It requeues itself before the time limit and when a node is lost, and the next job resumes.
# Usage: sbatch --nodes 4 --gpus-per-node 8 --time 4:00:00 launch/slurm.sh RECIPE [key=value ...]
#SBATCH --job-name=ds-train
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail
[[ $# -gt 0 && -n ${SLURM_JOB_ID:-} ]] || { sed -n '2,3s/^# //p' "$0" >&2; exit 2; }
PATH=$PATH:$PWD/.venv/bin
STOPPED=75
RANK_LOST=70
NODE_LOST=69
MAX_LOSSES=3

# Of the stops, only the warning requeues. A stop file and scancel also end in a save, but mean to stop.
warned=
cancelled=
trap 'warned=1; kill -USR1 "$step"' USR1
trap 'warned= cancelled=1' TERM

# Each node's task starts a rank for every GPU that it was given. No task may be killed while it saves.
DS_TRAIN_NODE_LOST_STATUS=$NODE_LOST srun --whole --kill-on-bad-exit=0 --wait=300 ds-train train "$@" &
step=$!
# A signal ends `wait` early, and the second one gives the step's own status.
while kill -0 "$step" 2>/dev/null; do wait "$step"; done
wait "$step"
status=$?

# A task that was killed is a lost node too. This file counts the losses in a row, since one may have a lasting cause.
losses=.ds-train-$SLURM_JOB_ID.losses
if [[ ! $cancelled ]] && ((status == NODE_LOST || status > 128)); then
    if echo >>"$losses" && (($(wc -l <"$losses") <= MAX_LOSSES)); then
        echo "a node was lost; requeueing job $SLURM_JOB_ID"
        exec scontrol requeue "$SLURM_JOB_ID"
    fi
    status=$RANK_LOST
fi
rm -f "$losses"

if [[ $warned && $status == "$STOPPED" ]]; then
    echo "saved before the time limit; requeueing job $SLURM_JOB_ID"
    exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
