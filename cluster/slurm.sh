#!/usr/bin/env bash
#SBATCH --job-name=ray-persona
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=12:00:00
#SBATCH --requeue
#
# Runs one ray-persona command on a Ray cluster made of this allocation. From a shell that has ray-persona:
#   sbatch cluster/slurm.sh score /shared/posts -o /shared/profiles
#   sbatch --gpus-per-node=4 cluster/slurm.sh train su4mlc /shared/labelled.csv -o /shared/model --gpu
# A job that is requeued, or resubmitted after its time limit, resumes.
set -euo pipefail

export RAY_AUTH_MODE=token
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN
export RAY_TMPDIR="/tmp/ray-$SLURM_JOB_ID"

head=$SLURMD_NODENAME  # this script runs on the allocation's first node
trap 'kill $(jobs -p) 2>/dev/null || true' EXIT

srun --nodes=1 --ntasks=1 --nodelist="$head" \
  ray start --block --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats &
for _ in {1..120}; do
  (: >"/dev/tcp/$head/6379") 2>/dev/null && break
  sleep 1
done

worker_count=$((SLURM_JOB_NUM_NODES - 1))
if ((worker_count)); then
  srun --nodes="$worker_count" --ntasks="$worker_count" --exclude="$head" --no-kill --kill-on-bad-exit=0 \
    ray start --block --address="$head:6379" &
fi

timeout 600 python - "$head:6379" "$SLURM_JOB_NUM_NODES" <<'WAIT' || { echo "Not all $SLURM_JOB_NUM_NODES nodes joined within 600 s. Check the srun output." >&2; exit 1; }
import sys, time, ray
ray.init(sys.argv[1], logging_level="error")
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[2]):
    time.sleep(1)
WAIT

ray-persona "$@" --address "$head:6379"
