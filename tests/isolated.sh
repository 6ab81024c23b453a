#!/bin/sh
# Runs a command in a network namespace of its own that holds only loopback. Ray, Slurm and wandb never start outside one.
set -eu
export RAY_USAGE_STATS_ENABLED=0 WANDB_ERROR_REPORTING=false HF_HUB_OFFLINE=1 PATH="$PATH:/usr/sbin:/sbin"
# A program that joins Ray then takes 127.0.0.1 for its address, and does not look for a route to the internet.
export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0
[ "$(id -u)" = 0 ] || as_root=--map-root-user
exec unshare ${as_root:-} --net sh -c 'ip link set lo up && exec "$@"' sh "$@"
