package job

import (
	"encoding/hex"
	"errors"
	"strconv"
	"strings"

	"github.com/ringd/ringd/env"
)

// maxList keeps a list of hosts below the 128 KiB that Linux allows one variable.
const maxList = 100 << 10

// Environ returns the variables from which Resolve, in a child, yields j. Those that do not apply are
// empty, so that they replace inherited ones. Of a host list beyond 100 KiB only the first seeds are kept.
func (j Job) Environ() []string {
	numberFrom := func(least, n int) string {
		if n < least {
			return ""
		}
		return strconv.Itoa(n)
	}
	wholeList := func(hosts []string) string {
		if list := strings.Join(hosts, ","); len(list) <= maxList {
			return list
		}
		return ""
	}
	seeds := strings.Join(j.Seeds, ",")
	if len(seeds) > maxList {
		seeds = seeds[:max(0, strings.LastIndexByte(seeds[:maxList], ','))]
	}
	return []string{
		"RINGD_TASK_JOB=" + j.ID,
		"RINGD_TASK_RANK=" + strconv.Itoa(j.Rank),
		"RINGD_TASK_SIZE=" + strconv.Itoa(j.Size),
		"RINGD_TASK_LOCAL_RANK=" + numberFrom(0, j.LocalRank),
		"RINGD_TASK_LOCAL_SIZE=" + numberFrom(1, j.LocalSize),
		"RINGD_TASK_HOSTS=" + wholeList(j.Hosts),
		"RINGD_TASK_SEEDS=" + seeds,
		"RINGD_TASK_SECRET=" + hex.EncodeToString(j.Secret),
		"RINGD_TASK_ALLOCATION=" + j.Allocation,
		"RINGD_TASK_GENERATION=" + numberFrom(1, j.Generation),
	}
}

// inherit reads what Environ wrote. The identity already holds the layout.
func inherit(id env.Identity, getenv func(string) string) (Job, error) {
	j := fromIdentity(id)
	j.ID = id.Launch
	// A job that ringd run launched itself has no part in the allocation around it.
	j.Allocation = getenv("RINGD_TASK_ALLOCATION")
	if j.Allocation == "" {
		j.AllocationHosts = nil
	}
	j.Generation, _ = strconv.Atoi(getenv("RINGD_TASK_GENERATION")) // it is empty for zero
	seeds := getenv("RINGD_TASK_SEEDS")
	secret, err := hex.DecodeString(getenv("RINGD_TASK_SECRET"))
	if err != nil || j.ID == "" || (seeds == "") != (len(secret) == 0) {
		return Job{}, errors.New("RINGD_TASK_RANK is set, but RINGD_TASK_JOB, RINGD_TASK_SEEDS or RINGD_TASK_SECRET " +
			"is not as ringd run left it: pass on all RINGD_TASK_* variables, or none")
	}
	j.OneNode = seeds == ""
	if !j.OneNode {
		j.Seeds, j.Secret = strings.Split(seeds, ","), secret
	}
	return j, nil
}
