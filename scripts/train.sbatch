#!/bin/sh
# Usage: sbatch scripts/train.sbatch TRAINER [ARG...]
#SBATCH --job-name=train
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=2

exec srun ringd run -- "$@"
