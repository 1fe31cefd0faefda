#!/bin/sh
# Usage: scripts/mpirun.sh node01,node02,node03 TRAINER [ARG...]
# Starts two ranks on each host. It works with Open MPI and MPICH; MPIRUN chooses another mpirun than the one on PATH.
set -eu

hosts=${1:?name the hosts, such as node01,node02}
shift
slots=$(echo "$hosts" | sed 's/,/:2,/g; s/$/:2/')
ranks=$((2 * $(echo "$hosts" | tr , '\n' | wc -l)))
# ssh gives the other hosts another PATH.
ringd=$(command -v ringd) || {
	echo "mpirun.sh: ringd is not on PATH" >&2
	exit 127
}

exec "${MPIRUN:-mpirun}" -host "$slots" -np "$ranks" --bind-to none "$ringd" run -- "$@"
