#!/usr/bin/env bash
# Start a job on every machine in a hostfile, over SSH. Each line is: HOST slots=GPUS
# Usage: launch/hostfile.sh HOSTFILE train RECIPE [key=value ...]
set -euo pipefail
(($# >= 2)) || { sed -n '2,3s/^# //p' "$0" >&2; exit 2; }
PATH=$PATH:$(dirname "${BASH_SOURCE[0]}")/../.venv/bin

fail() { echo "error: $1" >&2; exit 1; }
[[ -f $1 ]] || fail "$1: no such hostfile"
[[ $(stat -Lc %s "$1") -le 1048576 ]] || fail "$1: larger than the 1 MiB limit for a hostfile"
# Each host's first GPUs would take the place of those that a scheduler has chosen.
[[ -z ${SLURM_JOB_ID:-}${CUDA_VISIBLE_DEVICES:-} ]] ||
    fail "a hostfile ignores the GPUs that this job was given; use launch/slurm.sh or launch/no-ssh.sh"

clean=$(mktemp) && trap 'rm "$clean"' EXIT
sed -E '1s/^\xEF\xBB\xBF//; s/#.*//; s/\s*slots\s*=\s*/ slots=/I; s/^\s+|\s+$//g' "$1" >"$clean"
if wrong=$(grep -nvEm1 '^([[:alnum:]][[:alnum:]_.-]* slots=[1-9][0-9]*)?$' "$clean"); then
    fail "$1: line ${wrong%%:*} must be: HOST slots=GPUS"
fi
mapfile -t hosts < <(grep . "$clean")
((${#hosts[@]})) || fail "$1: lists no host"
program=$(command -v ds-train) || fail "ds-train is not on the PATH"
program=$(realpath -s "$program")
master=${MASTER_ADDR:-${hosts[0]%% *}}:${MASTER_PORT:-29500}
read -ra ssh_options <<<"${PDSH_SSH_ARGS_APPEND:-}"
command=$2
arguments=("${@:3}")

FORWARDED='^(DS_|HF_|HUGGING|TRANSFORMERS_|TOKENIZERS_|WANDB_|MLFLOW|AWS_|AZURE_|GOOGLE_|FSSPEC_|NCCL|GLOO_|UCX|MV2|FI_'
FORWARDED+='|TORCH|PYTORCH_|PYTHON|OMP_|MKL_|CUBLAS_|CUDA_HOME$|XDG_CACHE_HOME$|PATH$|LD_LIBRARY_PATH$|(https?|no)_proxy$)'

# Print the settings that every host gets, as shell commands.
settings() {
    for name in $(compgen -e | grep -iE "$FORWARDED"); do printf 'export %s=%q\n' "$name" "${!name}"; done
    # DeepSpeed's own file of NAME=VALUE lines.
    for file in ~/"${DS_ENV_FILE:-.deepspeed_env}" "${DS_ENV_FILE:-.deepspeed_env}"; do
        [[ -f $file ]] || continue
        while IFS= read -r line; do printf 'export %q\n' "$line"; done < <(
            tr -d '\r' <"$file" | sed -nE "s/^\s*(export\s+)?(\w+)=([\"']?)(.*)\3\s*$/\2=\4/p"
        )
    done
}

# Print the script for host number $1, which has $2 slots. It goes to the host's shell through SSH's input, so
# no secret in it is ever in a file or on a command line. The host stops its ranks once that input ends.
script_for() {
    printf '{\ncd %q || exit 1\n' "$PWD"
    settings
    printf '%q ' "$program" --nodes "${#hosts[@]}" --node-rank "$1" --master "$master" \
        "$command" --ranks "$2" "${arguments[@]}"
    cat <<'END'
</dev/null & job=$!
{ cat; kill -TERM $job; } <&0 &>/dev/null & watcher=$!
wait $job; status=$?
kill $watcher 2>/dev/null
exit $status
}
END
}

# Every host's input stays open for as long as this process lives.
tail --pid=$$ -f /dev/null &
lifeline=$!
stop_hosts() { kill "$lifeline" 2>/dev/null || true; }
trap stop_hosts INT TERM USR1
trap 'rm "$clean"; stop_hosts' EXIT

sessions=()
for number in "${!hosts[@]}"; do
    (
        trap '' INT TERM USR1 # The connection must last until the ranks have saved.
        status=0
        ssh -T "${ssh_options[@]}" "${hosts[number]%% *}" bash -s < <(
            script_for "$number" "${hosts[number]##*=}"
            exec tail --pid="$lifeline" -f /dev/null 2>/dev/null
        ) || status=$?
        ((status == 0)) || stop_hosts # The others may still be waiting for this one to come.
        exit "$status"
    ) &
    sessions+=($!)
done

# A host's failure counts for more than the stop that it brings on elsewhere.
STOPPED=75
NO_CONNECTION=255
result=0
for number in "${!hosts[@]}"; do
    # A signal ends `wait` early, and the last one gives the session's own status.
    while kill -0 "${sessions[number]}" 2>/dev/null; do wait "${sessions[number]}" || true; done
    status=0
    wait "${sessions[number]}" || status=$?
    if ((status == NO_CONNECTION)); then
        echo "error: SSH could not reach ${hosts[number]%% *}, or lost it" >&2
        status=1
    fi
    if ((status && (result == 0 || result == STOPPED))); then result=$status; fi
done
exit "$result"
