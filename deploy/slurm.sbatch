#!/usr/bin/env bash
# Starts Ray on the allocation's nodes, and runs a command on it:
#
#     sbatch deploy/slurm.sbatch python deploy/jobs/hello.py tp=4,dp=2
#
#SBATCH --job-name=raypar
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=01:00:00
set -euo pipefail

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
address=$(getent ahostsv4 "$head" | awk 'NR == 1 {print $1}')
port=$((20000 + SLURM_JOB_ID % 10000))

RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
resources=(--num-cpus "$SLURM_CPUS_PER_TASK" --num-gpus "${SLURM_GPUS_ON_NODE:-0}" --block)

srun --nodes 1 --ntasks 1 --nodelist "$head" --cpus-per-task "$SLURM_CPUS_PER_TASK" \
    ray start --head --node-ip-address "$address" --port "$port" --include-dashboard false "${resources[@]}" &
export RAY_ADDRESS=$address:$port
for _ in $(seq 60); do
    ray health-check --address "$RAY_ADDRESS" 2>/dev/null && break
    sleep 2
done
workers=$((SLURM_JOB_NUM_NODES - 1))
if ((workers > 0)); then
    srun --nodes "$workers" --ntasks "$workers" --exclude "$head" --cpus-per-task "$SLURM_CPUS_PER_TASK" \
        ray start --address "$RAY_ADDRESS" "${resources[@]}" &
fi

timeout 300 python - <<'PYTHON'
import os, time, ray
ray.init(logging_level="ERROR")
while sum(node["Alive"] for node in ray.nodes()) < int(os.environ["SLURM_JOB_NUM_NODES"]):
    time.sleep(1)
PYTHON

"$@"  # Slurm ends Ray when this script does.
