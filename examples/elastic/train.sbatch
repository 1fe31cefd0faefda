#!/bin/sh
# Usage: sbatch train.sbatch python train.py
#SBATCH --job-name=elastic
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=2
#SBATCH --no-kill

export RINGD_MIN_RANKS="${RINGD_MIN_RANKS:-3}" RINGD_MAX_RESTARTS="${RINGD_MAX_RESTARTS:-100}"
# The first rank that succeeds makes this file, so the folder must be one that all nodes see.
finished=$PWD/finished-$SLURM_JOB_ID

# --no-kill outlives a node. -K0 and --wait=0 outlive a task, whatever the site's KillOnBadExit and WaitTime say.
# The trap leaves Slurm's signals to the trainer.
# shellcheck disable=SC2016
srun --no-kill -K0 --wait=0 sh -c 'trap : TERM USR1; ringd run -- "$@" && touch "$0"' "$finished" "$@" &
step=$!

# A rank may hang after the others have finished. Give the others GRACE seconds to save, then end the job.
while [ ! -e "$finished" ] && kill -0 "$step" 2>/dev/null; do sleep 1; done
timeout "${GRACE:-300}" tail --pid="$step" -f /dev/null
[ -e "$finished" ] && rm "$finished"
