#!/usr/bin/env bash
# Start a job on every machine in a hostfile, with DeepSpeed's launcher. Each line is: HOST slots=GPUS
# Usage: launch/hostfile.sh HOSTFILE train RECIPE [key=value ...]
set -euo pipefail
(($# >= 2)) || { sed -n '2,3s/^# //p' "$0" >&2; exit 2; }
PATH=$PATH:$(dirname "${BASH_SOURCE[0]}")/../.venv/bin

fail() { echo "error: $1" >&2; exit 1; }
# Without its hostfile, DeepSpeed would train on this machine alone.
[[ -f $1 ]] || fail "$1: no such hostfile"
[[ $(stat -Lc %s "$1") -le 1048576 ]] || fail "$1: larger than the 1 MiB limit for a hostfile"
# It would also replace the scheduler's choice of GPUs with each host's first ones.
[[ -z ${SLURM_JOB_ID:-}${CUDA_VISIBLE_DEVICES:-} ]] ||
    fail "a hostfile ignores the GPUs that this job was given; use launch/slurm.sh or launch/no-ssh.sh"

clean=$(mktemp) && trap 'rm "$clean"' EXIT
sed -E '1s/^\xEF\xBB\xBF//; s/#.*//; s/\s*slots\s*=\s*/ slots=/I; s/^\s+|\s+$//g' "$1" >"$clean"
if wrong=$(grep -nvEm1 '^([[:alnum:]][[:alnum:]_.-]* slots=[1-9][0-9]*)?$' "$clean"); then
    fail "$1: line ${wrong%%:*} must be: HOST slots=GPUS"
fi
first=$(grep -om1 '^\S\+' "$clean") || fail "$1: lists no host"
command -v pdsh >/dev/null || fail "DeepSpeed needs pdsh to reach the hosts; install it, or use launch/no-ssh.sh"

# pdsh and each host's shell read the arguments again, and DeepSpeed mangles ordinary quoting.
quoted=()
for argument in "${@:2}"; do
    [[ $argument =~ ^[[:alnum:]_./:=@+-]+$ ]] ||
        argument="\$'$(printf %s "$argument" | od -An -v -tx1 | tr -d '\n' | sed 's/ /\\x/g')'"
    quoted+=("$argument")
done
# DeepSpeed prints the whole command, with any password in a URL. The filter outlives a Ctrl-C.
without_commands() {
    trap '' INT TERM
    sed -uE "/\] cmd = |spawned with command: /d; s/\[['\"].*\] (exits with return code)/a rank \1/"
}
deepspeed --hostfile "$clean" --force_multi --no_ssh_check --master_addr "${MASTER_ADDR:-$first}" \
    --master_port "${MASTER_PORT:-29500}" --module ds_train "${quoted[@]}" | without_commands
