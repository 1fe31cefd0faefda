// Package report writes a job's journal as data or as a page.
package report

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"encoding/json"
	"errors"
	"maps"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/ringd/ringd/daemon/internal/journal"
	"github.com/ringd/ringd/internal/wire"
)

// Version is that of the stored format. Within one, fields may be added, and never change or go.
const Version = 1

// Report is the JSON file, and all that the page shows. Lists are never null, and times are seconds since Began.
type Report struct {
	Version int    `json:"version"`
	Job     string `json:"job"`
	// State is "failed", or a journal.State.
	State      string    `json:"state"`
	Began      time.Time `json:"began"`
	Seconds    float64   `json:"seconds"`
	Summary    []string  `json:"summary"`
	FirstCause *string   `json:"first_cause"`
	Exclude    []string  `json:"exclude"`

	Restarts    int     `json:"restarts"`
	LostSeconds float64 `json:"lost_seconds"`
	Lives       []Life  `json:"lives"`
	Events      []Event `json:"events"`

	// StepKind is "optimizer" or "collective".
	StepKind    string  `json:"step_kind"`
	Steps       uint64  `json:"steps"`
	StepSeconds []Point `json:"step_seconds"`
	Ranks       []Rank  `json:"ranks"`

	SentBytes  uint64 `json:"sent_bytes"`
	SavedBytes uint64 `json:"saved_bytes"`
	Links      []Link `json:"links"`
}

// Point is a time and a value.
type Point [2]float64

// Life is one start of all ranks. Its work is null if it did none.
type Life struct {
	Restarts  int      `json:"restarts"`
	Began     float64  `json:"began"`
	FirstWork *float64 `json:"first_work"`
	LastWork  *float64 `json:"last_work"`
}

// Event is a finding, a failure or a restart.
type Event struct {
	At        float64 `json:"at"`
	Kind      string  `json:"kind"`
	IsFinding bool    `json:"is_finding"`
	Ranks     []int   `json:"ranks"`
	Message   string  `json:"message"`
}

// Rank sums all its lives.
type Rank struct {
	Rank             int     `json:"rank"`
	Host             string  `json:"host"`
	ComputingSeconds float64 `json:"computing_seconds"`
	WaitingSeconds   float64 `json:"waiting_seconds"`
	MovingSeconds    float64 `json:"moving_seconds"`
	PeakBytes        uint64  `json:"peak_bytes"`
	MemoryBytes      []Point `json:"memory_bytes"`
}

// Link is one direction between two nodes.
type Link struct {
	From  string `json:"from"`
	To    string `json:"to"`
	Bytes uint64 `json:"bytes"`
}

// Of describes a journal at a reading of the wall clock.
func Of(j *journal.Journal, now time.Duration, state journal.State) *Report {
	since := func(at time.Duration) float64 { return seconds(max(at-j.Began, 0)) }
	r := &Report{Version: Version, Job: wire.Printable(j.Job), State: string(state), Began: time.Unix(0, int64(j.Began)).Truncate(time.Second), Seconds: since(now),
		Summary: list(j.Summary()), Exclude: list(j.Exclude()), Restarts: j.Restarts, LostSeconds: seconds(j.Loss()), Lives: []Life{}, Events: []Event{},
		StepKind: "collective", Steps: j.Steps, StepSeconds: points(&j.Pace, now-j.Began), Ranks: ranksOf(j, now), SentBytes: j.Traffic, SavedBytes: j.Saved, Links: []Link{}}
	if j.HasFailed() {
		r.State = "failed"
	}
	if cause := j.Cause(); cause != "" {
		r.FirstCause = &cause
	}
	if j.HasOptimizer {
		r.StepKind = "optimizer"
	}
	for _, life := range j.Lives {
		described := Life{Restarts: life.Generation, Began: since(life.Began)}
		if life.FirstWork != 0 {
			described.FirstWork, described.LastWork = new(since(life.FirstWork)), new(since(life.LastWork))
		}
		r.Lives = append(r.Lives, described)
	}
	for _, event := range j.Events {
		r.Events = append(r.Events, Event{since(event.At), string(event.Kind), event.Kind.IsFinding(), list(event.Ranks), event.Message})
	}
	for from, sent := range j.Sent {
		for to, bytes := range sent {
			r.Links = append(r.Links, Link{from, to, bytes})
		}
	}
	slices.SortFunc(r.Links, func(a, b Link) int { return cmp.Or(strings.Compare(a.From, b.From), strings.Compare(a.To, b.To)) })
	return r
}

// ranksOf takes the share that even the last rank spends in calls for moving data, and the rest of a rank's for waiting.
func ranksOf(j *journal.Journal, now time.Duration) []Rank {
	var longest time.Duration
	for _, rank := range j.Ranks {
		longest = max(longest, rank.Time)
	}
	moving := 1.0
	for _, rank := range j.Ranks {
		if 2*rank.Time > longest { // a short life has too few samples
			moving = min(moving, float64(rank.InCalls)/float64(rank.Time))
		}
	}
	ranks := []Rank{}
	for _, id := range slices.Sorted(maps.Keys(j.Ranks)) {
		rank := j.Ranks[id]
		moved := min(time.Duration(moving*float64(rank.Time)), rank.InCalls)
		ranks = append(ranks, Rank{id, rank.Host, seconds(rank.Time - rank.InCalls), seconds(rank.InCalls - moved), seconds(moved), rank.Peak, points(&rank.Memory, now-j.Began)})
	}
	return ranks
}

func seconds(d time.Duration) float64 { return float64(d.Milliseconds()) / 1000 }

func points(series *journal.Series, end time.Duration) []Point {
	all := []Point{}
	for at, mean := range series.Means() {
		if mean >= 0 && !math.IsInf(mean, 0) { // JSON has no other numbers
			all = append(all, Point{seconds(min(at, end)), math.Round(mean*1e9) / 1e9})
		}
	}
	return all
}

func list[T any](items []T) []T { return append([]T{}, items...) }

// Write replaces a file at once, so that a reader finds a whole report whenever the writer dies.
func (r *Report) Write(path string) error {
	var content bytes.Buffer
	render := r.writePage
	if strings.EqualFold(filepath.Ext(path), ".json") {
		render = func(to *bytes.Buffer) error { return json.NewEncoder(to).Encode(r) }
	}
	if err := render(&content); err != nil {
		return err
	}
	// Two nodes may write for a moment, as one takes the other's place.
	draft := filepath.Join(filepath.Dir(path), "."+filepath.Base(path)+"."+rand.Text())
	file, err := os.OpenFile(draft, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return err
	}
	_, err = content.WriteTo(file)
	if err = errors.Join(err, file.Sync(), file.Close()); err == nil {
		err = os.Rename(draft, path)
	}
	if err != nil {
		_ = os.Remove(draft) // the first error says enough
	}
	return err
}
