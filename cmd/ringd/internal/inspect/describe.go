package inspect

import (
	"fmt"
	"slices"
	"strings"

	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/diagnose"
	"github.com/ringd/ringd/internal/wire"
)

// Report describes the snapshot.
func (s Snapshot) Report() Report {
	report := Report{Jobs: []Job{}, SilentDaemons: list(s.Silent)}
	for _, status := range s.Jobs {
		job := Job{ID: status.Job, SlurmJob: optional(slurmJob(status.Allocation)), Forming: list(status.Forming), Groups: []Group{},
			Daemon: Daemon{Host: status.Host, Pid: status.Pid, Metrics: optional(status.Metrics)}, LastFault: describeFault(status.LastFault)}
		job.Culprits, job.Findings = describeDiagnoses(status.Diagnoses)
		for _, finding := range status.Findings {
			job.Findings = append(job.Findings, Finding{finding.Message, []string{}})
		}
		if r := status.Restarts; r != nil {
			job.Restarts = &Restarts{r.Count, r.Most, list(r.History), list(r.Spares), list(r.Lost), r.CutOff}
		}
		for i := range status.Groups {
			job.Groups = append(job.Groups, describeGroup(&status.Groups[i]))
		}
		report.Jobs = append(report.Jobs, job)
	}
	return report
}

// list is never nil, which JSON would show as null.
func list[T any](items []T) []T { return append([]T{}, items...) }

func optional(text string) *string {
	if text == "" {
		return nil
	}
	return &text
}

func describeFault(fault *wire.Fault) *Fault {
	if fault == nil {
		return nil
	}
	return &Fault{Cause: string(fault.Cause), Ranks: list(fault.Ranks), Host: optional(fault.Host), Message: fault.Message}
}

func describeDiagnoses(diagnoses []wire.Diagnosis) ([]Culprit, []Finding) {
	culprits, findings := []Culprit{}, []Finding{}
	for _, d := range diagnoses {
		for _, c := range d.Culprits {
			culprits = append(culprits, Culprit{c.Rank, c.Host, optional(strings.Join(traceback(c.Where.Stack), "\n")), d.Launch, c.State, c.Deadlock > 0})
		}
		for _, finding := range diagnose.Findings(&d) {
			details := traceback(finding.Where.Stack)
			for _, line := range traceback(finding.Where.Worker) {
				details = append(details, "its loader's worker: "+line)
			}
			for _, line := range traceback(finding.Where.Threads) {
				details = append(details, "another thread: "+line)
			}
			findings = append(findings, Finding{finding.Text, list(details)})
		}
	}
	return culprits, findings
}

func traceback(frames []wire.StackFrame) (lines []string) {
	for _, frame := range slices.Backward(frames) {
		lines = append(lines, fmt.Sprintf(`File "%s", line %d, in %s`, frame.File, frame.Line, frame.Function))
	}
	return lines
}

func describeGroup(status *wire.GroupStatus) Group {
	layout, survey := &status.Layout, diagnose.New(status)
	group := Group{ID: fmt.Sprintf("%016x", layout.Group), Launch: layout.Job, Subgroup: layout.Name != "", Epoch: layout.Epoch,
		Name: optional(status.Label), Role: optional(status.Role), Links: []Link{}, Waits: []Wait{}, Fault: describeFault(status.Faults.Ending())}
	for _, node := range layout.Nodes {
		group.Nodes = append(group.Nodes, Node{Host: node.Host, Addresses: list(node.Addrs)})
	}
	for rank, member := range layout.Members {
		group.Nodes[member.Node].Ranks = append(group.Nodes[member.Node].Ranks, member.ID)
		group.Ranks = append(group.Ranks, Rank{Rank: member.ID, Host: layout.Host(rank), State: left})
	}
	for _, rank := range survey.Silent {
		group.Ranks[rank].State = unknown
	}
	for _, report := range survey.Ranks {
		group.Ranks[report.Rank].fill(layout, report)
	}
	for _, report := range status.Reports {
		group.Nodes[report.Node].Answered = true
		for _, link := range report.Links {
			group.Links = append(group.Links, Link{From: layout.Nodes[report.Node].Host, To: layout.Nodes[link.Peer].Host, Bytes: link.Sent,
				Transport: link.Transport, Devices: list(link.Devices)})
		}
	}
	for _, wait := range survey.Waits() {
		// After a fault the calls have failed, and only Recover waits.
		if group.Fault == nil || wait.For > 0 {
			group.Waits = append(group.Waits, Wait{wait.Call, list(wait.Waiting), list(wait.Missing), wait.For.Seconds(), wait.Text})
		}
	}
	return group
}

func (r *Rank) fill(layout *wire.Layout, report wire.RankReport) {
	r.StalledSeconds, r.WaitedSeconds = new(report.Stalled.Seconds()), new(report.Waited.Seconds())
	if report.Pid != 0 {
		r.Pid = &report.Pid
	}
	r.LastCall, r.PendingCall = describeCollective(report.Last), describeCollective(report.Pending)
	if r.PendingCall == nil && report.Mail != nil {
		r.PendingCall = describeMail(layout, report.Mail, report.MailTag)
	}
	if report.MPI != nil && report.MPI.Wait != nil {
		r.PendingCall = describeMPI(report.MPI.Wait)
	}
	switch {
	case report.Stopped > 0:
		r.State = stopped
	case report.Recovering:
		r.State = recovering
	case r.PendingCall != nil:
		r.State = calling
	default:
		r.State = running
	}
}

func describeCollective(call *plan.Signature) *Call {
	if call == nil {
		return nil
	}
	kind := call.Kind.String()
	return &Call{Kind: kind, Number: new(call.Seq + 1), Description: call.Name() + strings.TrimPrefix(call.String(), kind)}
}

func describeMPI(wait *wire.MPIWait) *Call {
	call := &Call{Kind: wait.Call.Name, Description: diagnose.MPIName(wait)}
	if wait.Number > 0 {
		call.Number = &wait.Number
	}
	if wait.Site != "" {
		call.Description += ", from " + wait.Site
	}
	return call
}

func describeMail(layout *wire.Layout, call *plan.Signature, tag int64) *Call {
	peer, direction := "any rank", "from"
	if call.Root >= 0 && int(call.Root) < len(layout.Members) {
		peer = fmt.Sprintf("rank %d", layout.Members[call.Root].ID)
	}
	if call.Kind == plan.Send {
		direction = "to"
	}
	return &Call{Kind: call.Kind.String(), Description: fmt.Sprintf("%v %s %s with tag %d", call.Kind, direction, peer, tag)}
}
