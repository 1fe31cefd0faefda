package inspect

// Report is the output of ringd status --json. Scripts rely on it: fields may be added, and never change or go.
// Lists are never null. Ranks are named by the numbers that the launcher gave them.
type Report struct {
	Jobs          []Job          `json:"jobs"`
	SilentDaemons []SilentDaemon `json:"silent_daemons"`
}

// SilentDaemon is one of the user's daemons on this machine that gave no status, so its job is not known.
type SilentDaemon struct {
	Pid    int    `json:"pid"`
	Reason string `json:"reason"`
}

// Job is what one set of daemons serves.
type Job struct {
	ID        string    `json:"id"`
	SlurmJob  *string   `json:"slurm_job"`
	Daemon    Daemon    `json:"daemon"`
	Culprits  []Culprit `json:"culprits"`
	Findings  []Finding `json:"findings"`
	Forming   []string  `json:"forming"`
	Groups    []Group   `json:"groups"`
	LastFault *Fault    `json:"last_fault"`
	// Restarts is null unless the job has --spares.
	Restarts *Restarts `json:"restarts"`
}

// Restarts describes a job whose ranks restart together. History has a line for each of the newest.
type Restarts struct {
	Count   int      `json:"count"`
	Max     int      `json:"max"`
	History []string `json:"history"`
	Spares  []string `json:"spares"`
	Lost    []string `json:"lost"`
	// CutOff says that the daemon has lost touch with most of the job, so the rest may be out of date.
	CutOff bool `json:"cut_off"`
}

// Culprit is a rank at the end of a chain of waits. Its stack reads like Python's own, the newest call last.
type Culprit struct {
	Rank       int     `json:"rank"`
	Host       string  `json:"host"`
	Stack      *string `json:"stack"`
	Launch     string  `json:"launch"`
	State      string  `json:"state"`
	Deadlocked bool    `json:"deadlocked"`
}

// Finding describes culprits for people, once for all that are alike.
type Finding struct {
	Message string   `json:"message"`
	Details []string `json:"details"`
}

// Daemon is the one that answered.
type Daemon struct {
	Host    string  `json:"host"`
	Pid     int     `json:"pid"`
	Metrics *string `json:"metrics"`
}

// Group is a group's present epoch. Its nodes stand in ring order.
type Group struct {
	ID       string  `json:"id"`
	Launch   string  `json:"launch"`
	Subgroup bool    `json:"subgroup"`
	Name     *string `json:"name"`
	Role     *string `json:"role"`
	Epoch    int     `json:"epoch"`
	Nodes    []Node  `json:"nodes"`
	Ranks    []Rank  `json:"ranks"`
	Links    []Link  `json:"links"`
	Waits    []Wait  `json:"waits"`
	Fault    *Fault  `json:"fault"`
}

// Node is one daemon of a group.
type Node struct {
	Host      string   `json:"host"`
	Addresses []string `json:"addresses"`
	Ranks     []int    `json:"ranks"`
	Answered  bool     `json:"answered"`
}

// The states of a rank.
const (
	running    = "running"
	calling    = "calling"
	recovering = "recovering"
	stopped    = "stopped"
	left       = "left"
	unknown    = "unknown"
)

// Rank has nulls where the rank has left or its daemon is silent.
type Rank struct {
	Rank           int      `json:"rank"`
	Host           string   `json:"host"`
	State          string   `json:"state"`
	Pid            *int     `json:"pid"`
	LastCall       *Call    `json:"last_call"`
	PendingCall    *Call    `json:"pending_call"`
	StalledSeconds *float64 `json:"stalled_seconds"`
	WaitedSeconds  *float64 `json:"waited_seconds"`
}

// Call is a collective, or a send or receive, which has no number.
type Call struct {
	Kind        string  `json:"kind"`
	Number      *uint64 `json:"number"`
	Description string  `json:"description"`
}

// Link is one direction between two nodes.
type Link struct {
	From  string `json:"from"`
	To    string `json:"to"`
	Bytes uint64 `json:"bytes"`
	// Transport is empty while the link is being opened. Devices are those of From.
	Transport string   `json:"transport"`
	Devices   []string `json:"devices"`
}

// Wait is some ranks waiting for others.
type Wait struct {
	Call    string  `json:"call"`
	Waiting []int   `json:"waiting"`
	Missing []int   `json:"missing"`
	Seconds float64 `json:"seconds"`
	Message string  `json:"message"`
}

// Fault is why an epoch ended.
type Fault struct {
	Cause   string  `json:"cause"`
	Ranks   []int   `json:"ranks"`
	Host    *string `json:"host"`
	Message string  `json:"message"`
}
