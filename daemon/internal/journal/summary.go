package journal

import (
	"fmt"
	"slices"
	"strings"

	"github.com/ringd/ringd/internal/diagnose"
	"github.com/ringd/ringd/internal/wire"
)

// With the other lines, these make at most 20.
const mostRestartLines, mostFindingLines = 5, 9

// HasFailed looks at the last generation alone.
func (j *Journal) HasFailed() bool {
	return slices.ContainsFunc(j.Events, func(e wire.Event) bool { return e.Fails && e.Generation >= j.Restarts })
}

// Cause is what first went wrong with an error, or nothing. An exception explains the faults that follow it, and a fault the exits.
func (j *Journal) Cause() string {
	if j.FirstCause != "" {
		return j.FirstCause
	}
	hasFailed := j.HasFailed()
	for _, explains := range []func(wire.Event) bool{
		func(e wire.Event) bool { return e.Kind == wire.Raised && hasFailed },
		func(e wire.Event) bool { return e.Kind == wire.Faulted && (e.Fails || e.IsLoss) },
		func(e wire.Event) bool { return e.Kind == wire.Exited || e.Fails },
	} {
		if index := slices.IndexFunc(j.Events, explains); index >= 0 {
			return j.Events[index].Message
		}
	}
	return ""
}

// Exclude lists the hosts that were at fault, by the short names that Slurm knows. One that was replaced counts if that has helped.
func (j *Journal) Exclude() (hosts []string) {
	hasFailed := j.HasFailed()
	for _, event := range j.Events {
		if hasFailed {
			event.Replaced = nil
		}
		for _, host := range slices.Concat(event.Blamed, event.Replaced) {
			short, _, _ := strings.Cut(host, ".")
			// The user pastes this into a shell.
			if short != "" && strings.Trim(short, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_") == "" {
				hosts = append(hosts, short)
			}
		}
	}
	slices.Sort(hosts)
	return slices.Compact(hosts)
}

// Summary is what ends the log of a job that was not healthy. It leads with the first cause.
func (j *Journal) Summary() (lines []string) {
	cause, findings := j.Cause(), j.Findings()
	switch {
	case j.HasFailed():
		lines = append(lines, "the job has failed. Its first cause: "+cause)
	case cause != "":
		lines = append(lines, "the job has outlived a failure. Its first cause: "+cause)
	}
	var restarts []string
	for _, event := range j.Events {
		if event.Kind == wire.Restarted || (event.Kind == wire.Ended && j.Restarts > 0) {
			restarts = append(restarts, event.Message)
		}
	}
	if j.Restarts > 0 {
		count := map[bool]string{true: "1 restart", false: fmt.Sprint(j.Restarts, " restarts")}[j.Restarts == 1]
		lines = append(lines, fmt.Sprintf("%s lost %s, besides the work since the last checkpoint", count, diagnose.Rough(j.Loss())))
		lines = append(lines, restarts[max(len(restarts)-mostRestartLines, 0):]...)
	}
	for _, finding := range findings[:min(len(findings), mostFindingLines)] {
		lines = append(lines, fmt.Sprintf("after %s: %s", diagnose.Rough(max(finding.At-j.Began, 0)), finding.Message))
	}
	if more := len(findings) - mostFindingLines; more > 0 {
		lines = append(lines, fmt.Sprintf("and %d more findings, which stand above", more))
	}
	if hosts := j.Exclude(); hosts != nil && lines != nil {
		lines = append(lines, "to keep the next job off what was at fault, give sbatch --exclude="+strings.Join(hosts, ","))
	}
	return lines
}
