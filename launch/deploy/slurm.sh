#!/usr/bin/env bash
# Runs one voxrl command on a Ray cluster made of the job's nodes. With voxrl on the PATH:
#
#   sbatch --nodes=2 --gpus-per-node=8 launch/deploy/slurm.sh train my.yaml --out runs/first
#
# Five minutes before the time limit the run saves and exits. Submit it again to resume.
#SBATCH --job-name=voxrl
# --exclusive gives all CPUs, and --mem=0 all memory.
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:TERM@300
set -euo pipefail

export RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN
# Without this file, a head node queries the cloud providers' metadata addresses.
[ -e ~/ray_bootstrap_config.yaml ] || echo '{}' > ~/ray_bootstrap_config.yaml

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)  # the node that runs this script
address=$head:$((20000 + SLURM_JOB_ID % 10000))
count_live_nodes() {
    timeout 60 ray status --address="$address" 2> /dev/null | grep -c ' node_' || true
}
wait_for_nodes() {
    for _ in $(seq 60); do
        [ "$(count_live_nodes)" -ge "$1" ] && return
        sleep 5
    done
    echo "only $(count_live_nodes) of $1 Ray nodes started. See their messages above." >&2
    exit 1
}

srun --nodes=1 --ntasks=1 --nodelist="$head" \
    ray start --block --head --port="${address#*:}" --include-dashboard=false &
wait_for_nodes 1
if ((worker_node_count = SLURM_JOB_NUM_NODES - 1)); then
    srun --nodes="$worker_node_count" --ntasks="$worker_node_count" --exclude="$head" --no-kill \
        ray start --block --address="$address" &
    wait_for_nodes "$SLURM_JOB_NUM_NODES"
fi

# exec replaces this shell, so that Slurm's SIGTERM before the time limit reaches only the driver.
RAY_ADDRESS=$address exec voxrl "$@"
