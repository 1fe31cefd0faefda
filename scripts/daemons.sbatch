#!/bin/sh
# Usage: sbatch scripts/daemons.sbatch TRAINER...
# Daemons in a step of their own serve one trainer after the other.
#SBATCH --job-name=train
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=2
set -e

srun --overlap --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 ringd daemon &

for trainer; do
	srun --overlap "$trainer"
done
# Slurm ends the daemons' step with the job.
