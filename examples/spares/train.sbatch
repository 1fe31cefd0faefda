#!/bin/sh
# Usage: sbatch train.sbatch python train.py
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=1
#SBATCH --no-kill

# --no-kill outlives a node. -K0 and --wait=0 outlive a task, whatever the site's defaults are.
srun --no-kill -K0 --wait=0 ringd run --watch --replace-backend --spares 1 -- "$@"
