#!/bin/sh
# Usage: sbatch train.sbatch python train.py
#SBATCH --job-name=spares
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=1
#SBATCH --no-kill

# --no-kill outlives a node. -K0 and --wait=0 outlive a task, whatever the site's KillOnBadExit and WaitTime say.
# For a job that keeps NCCL, give --watch in place of --replace-backend.
srun --no-kill -K0 --wait=0 ringd run --spares 1 --max-restarts 10 --replace-backend -- "$@"
