#!/bin/bash
# A benchmark run with one worker a GPU. Submit it from a folder that every node shares:
#
#   sbatch deploy/slurm/fedmix.sbatch cifar10 --out runs/cifar10
#
# The arguments are those of `fedmix server`. FEDMIX_CLIENT_ARGS holds more for the workers.
# A job that is requeued or submitted again resumes the run.
#
#SBATCH --job-name=fedmix
#SBATCH --ntasks=4
#SBATCH --gpus-per-task=1
#SBATCH --cpus-per-task=2
#SBATCH --mem-per-cpu=4G
#SBATCH --time=12:00:00
#SBATCH --requeue
set -euo pipefail

secrets=$(mktemp -d "$PWD/.fedmix-secrets.XXXXXX")
trap 'rm -rf "$secrets"' EXIT

# A node's name is only Slurm's label for it. NodeAddr is what Slurm itself dials.
address=$(scontrol show node "$SLURMD_NODENAME" | grep -oP '\bNodeAddr=\K\S+')
listen=0.0.0.0
[[ $address != *:* ]] || { address=[$address]; listen=[::]; }

# Port 0 takes a free port, so jobs can share a node. The invite tells the workers which.
fedmix server --listen "$listen:0" --advertise "$address" --secrets "$secrets" \
  --device cpu "$@" &
coordinator=$!

until [[ -e $secrets/invite.json ]]; do
  kill -0 "$coordinator" 2>/dev/null || { wait "$coordinator"; exit; }
  sleep 1
done

read -ra client_args <<<"${FEDMIX_CLIENT_ARGS:-}"
# The run outlives a lost worker. If all are lost, the coordinator must not wait for more.
srun --kill-on-bad-exit=0 --wait=0 \
  fedmix client --invite "$secrets/invite.json" --wait 120 "${client_args[@]}" ||
  [[ -e $secrets/finished ]] || { sleep 10; kill "$coordinator" 2>/dev/null || true; }
wait "$coordinator"
