#!/bin/bash
# Start Ray on the job's nodes, and run a recipe there. See docs/deployment.md.
# Usage: PFM_INTERFACE=ib0 sbatch infra/slurm.sh RECIPE [OPTIONS OF pfm run]
#SBATCH --job-name=pfm
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --signal=B:TERM@300
#SBATCH --requeue
set -euo pipefail

# NCCL and gloo have no passwords, so they are kept to one network.
: "${PFM_INTERFACE:?name the network interface that only the compute nodes reach}"
export NCCL_SOCKET_IFNAME=$PFM_INTERFACE GLOO_SOCKET_IFNAME=$PFM_INTERFACE
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0

own_address() {
  ip -4 -oneline address show "$PFM_INTERFACE" | awk '{sub("/.*", "", $4); print $4; exit}'
}
start_node() {
  if [ "$SLURM_NODEID" = 0 ]; then
    exec ray start --block --node-ip-address "$(own_address)" --head --port 6379 --include-dashboard false
  fi
  exec ray start --block --node-ip-address "$(own_address)" --address "$HEAD"
}
HEAD=$(own_address):6379  # this script runs on the first node
export HEAD
export -f own_address start_node

srun --no-kill --kill-on-bad-exit=0 bash -c start_node &
timeout 600 python - <<'PYTHON'
import os, time, ray

while True:
    try:
        ray.init(os.environ["HEAD"])
        break
    except ConnectionError:
        time.sleep(2)
while sum(node["Alive"] for node in ray.nodes()) < int(os.environ["SLURM_JOB_NUM_NODES"]):
    time.sleep(1)
PYTHON

# Five minutes before the time is up, Slurm signals this process alone. pfm saves, and the same job resumes.
exec pfm run "$@" --set "cluster.address=$HEAD"
