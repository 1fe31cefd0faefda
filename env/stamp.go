package env

import (
	"fmt"
	"hash/fnv"
	"slices"
	"strings"
)

const stampVariable = "RINGD_TASK_STAMP"

// Stamp returns one NAME=value that records the launcher variables which lookup holds. A wrapper adds it
// to its child's environment, beside RINGD_TASK_*. Detect then knows a launcher that runs inside the
// wrapper, because its variables no longer fit the stamp, and prefers it.
func Stamp(lookup func(string) (string, bool)) string {
	var prints []string
	for _, f := range families {
		if f != wrapper && f.isPresent(lookup) {
			prints = append(prints, f.fingerprint(lookup))
		}
	}
	return stampVariable + "=" + strings.Join(append(prints, "end"), ",")
}

func (f *family) fingerprint(vars variables) string {
	names := slices.Concat(f.rank, f.size[:1], f.launch)
	switch f {
	case torchrun:
		// MASTER_PORT would change with each torchrun, but scripts set it too.
		names = append(names, "TORCHELASTIC_ERROR_FILE")
	case openMPI:
		names = append(slices.Concat(f.rank, f.size), "PMIX_NAMESPACE")
	case slurm:
		names = append(names, "SLURM_JOB_ID")
	}
	var values []byte
	for _, name := range names {
		values = append(append(values, vars.get(name)...), 0)
	}
	hash := fnv.New64a()
	_, _ = hash.Write(values) // a hash never fails
	return fmt.Sprintf("%s:%x", f.launcher, hash.Sum64())
}

// innermost narrows the families that are present to those that were started inside a wrapper, if any were.
func innermost(vars variables, present []*family) []*family {
	stamp := vars.get(stampVariable)
	if stamp == "" || !slices.Contains(present, wrapper) {
		return present
	}
	prints := strings.Split(stamp, ",")
	inner := slices.DeleteFunc(slices.Clone(present), func(f *family) bool {
		return f == wrapper || slices.Contains(prints, f.fingerprint(vars))
	})
	if len(inner) == 0 {
		return present
	}
	if len(inner) == 1 && inner[0] == plain {
		// As with any launcher, RANK yields if it only repeats the wrapper.
		return append(inner, wrapper)
	}
	return inner
}
