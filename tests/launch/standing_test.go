package launch_test

import (
	"strings"
	"testing"
)

const (
	allocate     = `salloc -Q -N3 --ntasks-per-node=2 sh -ec "$1" sh "$2"`
	startDaemons = `srun -Q --overlap -n3 --ntasks-per-node=1 env "$1" ringd daemon &`
	// A node whose task ends before it has read the end of its input may reset srun's connection, and srun then aborts the step.
	awaitDaemons = `
		srun --overlap -n3 --ntasks-per-node=1 sh -c 'cat; until grep -q @ringd/ /proc/net/unix; do sleep 0.05; done'`
)

func TestDaemonsInAStepOfTheirOwn(t *testing.T) {
	daemons := newMark(t)
	result := on(t, "head", allocate, startDaemons+awaitDaemons+`
		srun --overlap rank standing sum
		if srun --overlap rank standing die@3 loop; then exit 1; fi
		srun --overlap -m cyclic ringd run -- rank standing sum
		if srun --overlap rank standing die; then exit 1; fi
		srun --overlap -N2 -n2 --ntasks-per-node=1 -r1 rank standing sum
		srun --overlap rank standing sum`, string(daemons)).MustRun(t)
	hostsOf(t, result, "sum", 6, 3)
	if hostsOf(t, result, "sum", 2, 1) != "node02 node03" || !strings.Contains(result.Stderr, "rank 3 (node02)") {
		t.Error(result)
	}
	daemons.awaitGone(t)
}

// The daemons come up while the step's ranks do: those of one node before them, and those of another after.
func TestStepThatStartsBeforeTheDaemonsAreUp(t *testing.T) {
	for name, late := range map[string]struct{ daemon, rank string }{
		"all daemons":     {"[0-2]", "none"},
		"rank 0's daemon": {"0", "none"},
		"the last daemon": {"2", "none"},
		"daemons, then 0": {"[0-2]", "0"},
		"daemons, then 5": {"[0-2]", "5"},
	} {
		t.Run(name, func(t *testing.T) {
			daemons := newMark(t)
			result := on(t, "head", allocate, `
				srun -Q --overlap -n3 --ntasks-per-node=1 env "$1" \
					sh -c 'case $SLURM_PROCID in `+late.daemon+`) sleep 0.5; esac; exec ringd daemon' &
				srun --overlap sh -c 'case $SLURM_PROCID in `+late.rank+`) sleep 1; esac; exec rank agree sum'
				`+awaitDaemons+`
				sleep 0.5
				srun --overlap rank standing sum`, string(daemons)).MustRun(t)
			hostsOf(t, result, "sum", 6, 2)
			daemons.awaitGone(t)
		})
	}
}

func TestDaemonsStartedByHand(t *testing.T) {
	const job = "export RINGD_JOIN=node01:29700 RINGD_JOB=by-hand; "
	daemons := newMark(t)
	for _, host := range []string{"node01", "node02"} {
		on(t, host, job+`exec env "$1" ringd daemon`, string(daemons)).Start(t)
		on(t, host, "until grep -q @ringd/ /proc/net/unix; do sleep 0.05; done").MustRun(t)
	}
	for range 2 {
		hostsOf(t, merged(t, byHand(t, uneven, job+"rank standing sum")...), "sum", 3, 1)
	}
}
