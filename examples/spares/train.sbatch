#!/bin/sh
# Usage: RINGD_CHECKPOINTS=out sbatch train.sbatch python train.py
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=1
#SBATCH --no-kill
#SBATCH --open-mode=append

# ringd starts a step on each node, so there is no srun here. --no-kill keeps the allocation when a node is lost.
exec ringd run --watch --replace-backend --spares 1 -- "$@"
