#!/bin/bash
# Usage: sbatch --nodes=2 requeue.sbatch train.py [ARGUMENT...]
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append

attempt=${SLURM_RESTART_COUNT:-0}
nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export SAFE_DIST=1
export SAFE_DIST_REPORT_DIR=$PWD/safe_dist_reports/$SLURM_JOB_ID  # All nodes and attempts share this.
export TMPDIR=${TMPDIR:-/tmp}/job-$SLURM_JOB_ID-$attempt          # Each has its own.
mkdir -p "$SAFE_DIST_REPORT_DIR"

srun bash -c 'mkdir -p "$TMPDIR" && exec torchrun --node-rank="$SLURM_NODEID" "$@"' bash \
    --nnodes="$SLURM_NNODES" --nproc-per-node="${RANKS_PER_NODE:-gpu}" \
    --master-addr="${nodes%%$'\n'*}" --master-port=$((20000 + SLURM_JOB_ID % 10000)) "$@" && exit
status=$?

# Ranks that were killed before they could report have left their journals.
timeout 60 srun bash -c 'find "$TMPDIR" -name "*.journal" -exec cp -t "$SAFE_DIST_REPORT_DIR" {} +'
safe-dist explain "$SAFE_DIST_REPORT_DIR"
((attempt < ${MAX_RESTARTS:-3})) || exit $status

# This fails if an error has retry false. It prints only names from SLURM's own list of the job's nodes.
blamed=$(safe-dist explain --json "$SAFE_DIST_REPORT_DIR" | python -c '
import json, sys
verdict = json.loads(sys.stdin.read() or "{}")
hosts = {host.split(".")[0] for host in verdict["hosts"]} if verdict.get("retry") else ()
print(",".join(node for node in sys.argv[1].split() if node.split(".")[0] in hosts))
failed = any(finding["severity"] == "error" for finding in verdict.get("findings", []))
sys.exit(failed and verdict["retry"] is False)' "$nodes") || exit $status

# Only a pending job can be given nodes to avoid, and requeueing sends this script SIGTERM.
earlier=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%x)
echo "requeueing job $SLURM_JOB_ID${blamed:+ without $blamed}"
trap '' TERM
scontrol requeue "$SLURM_JOB_ID"
[[ -z $blamed ]] || scontrol update JobId="$SLURM_JOB_ID" ExcNodeList="${earlier:+$earlier,}$blamed"
exit $status
