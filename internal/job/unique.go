package job

import (
	"crypto/rand"
	"encoding/hex"
	"fmt"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/ringd/ringd/internal/netaddr"
	"github.com/ringd/ringd/internal/settings"
)

// A unique id is "ringd1,SECRET,SEED,SEED...": one printable word, which PMI and a command line can carry.
const (
	// MaxUniqueID bounds the bytes of a unique id.
	MaxUniqueID = 511

	uniqueIDTag = "ringd1"
	secretBytes = 32
)

// A counted repeat in the pattern would be slow to compile, at the start of every process.
var seedPattern = regexp.MustCompile(`^[\w.:%-]+$`)

func isSeed(text string) bool { return len(text) <= 255 && seedPattern.MatchString(text) }

func newSecret() []byte {
	secret := make([]byte, secretBytes)
	_, _ = rand.Read(secret) // documented never to fail
	return secret
}

// NewUniqueID makes the id of a new job, of which this host must run a rank. It holds the job's secret.
func NewUniqueID(s settings.Settings) (string, error) {
	addresses, err := netaddr.Local(s.Interface)
	if err != nil {
		return "", err
	}
	if len(addresses) == 0 {
		// No other host can reach this one, so all ranks are here.
		addresses = []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1})}
	}
	var name string
	if host, err := os.Hostname(); err == nil && isSeed(host) && !isLoopback(host) {
		name = "," + host
	}
	id := uniqueIDTag + "," + hex.EncodeToString(newSecret())
	for _, address := range addresses {
		if seed := address.String(); isSeed(seed) && len(id)+1+len(seed)+len(name) <= MaxUniqueID {
			id += "," + seed
		}
	}
	return id + name, nil
}

// Stated returns the job of a program that states its own rank and size. Its id may have crossed a channel that
// others can read, such as torch's store, so a secret that the user has set is needed as well.
func Stated(id string, rank, size int, s settings.Settings) (Job, error) {
	j, err := FromUniqueID(id, rank, size, s)
	if err != nil || j.OneNode || (s.Secret == "" && s.SecretFile == "") {
		return j, err
	}
	own, err := readSecret(s)
	j.Secret = append(j.Secret, own...)
	return j, err
}

// FromUniqueID returns the job that a unique id names.
func FromUniqueID(id string, rank, size int, s settings.Settings) (Job, error) {
	if size < 1 || size > settings.MaxRanks || rank < 0 || rank >= size {
		return Job{}, fmt.Errorf("rank %d of %d: want a size from 1 to %d and a rank below it", rank, size, settings.MaxRanks)
	}
	secret, seeds := parseUniqueID(id)
	if secret == nil {
		// The text stays out of the message: it may be a damaged secret.
		return Job{}, fmt.Errorf("rank %d got %d bytes that are no unique id of ringd: pass on the whole id that one rank made", rank, len(id))
	}
	if s.Join != "" {
		seeds = []string{s.Join}
	}
	j := Job{ID: "unique/" + digest(string(secret)), Secret: secret, Seeds: seeds,
		OneNode: size == 1, Rank: rank, Size: size, LocalRank: -1}
	return j.finish(s)
}

func parseUniqueID(id string) (secret []byte, seeds []string) {
	if len(id) > MaxUniqueID {
		return nil, nil
	}
	parts := strings.Split(id, ",")
	if len(parts) < 3 || parts[0] != uniqueIDTag {
		return nil, nil
	}
	secret, err := hex.DecodeString(parts[1])
	if err != nil || len(secret) != secretBytes || slices.ContainsFunc(parts[2:], func(seed string) bool { return !isSeed(seed) }) {
		return nil, nil
	}
	return secret, parts[2:]
}

// OnLoopback makes a new job on this machine, and returns each rank's view of it. layout holds the number
// of ranks on each node. If there are several nodes, the ranks of each must take its entry of Hosts as node name.
func OnLoopback(layout []int) []Job {
	shared := Job{ID: "local/" + rand.Text(), OneNode: len(layout) == 1}
	for node, ranks := range layout {
		shared.Size += ranks
		if !shared.OneNode {
			shared.Hosts = append(shared.Hosts, fmt.Sprint("local", node))
		}
	}
	if !shared.OneNode {
		shared.Secret, shared.Seeds = newSecret(), []string{"127.0.0.1"}
	}
	jobs := make([]Job, 0, shared.Size)
	for _, ranks := range layout {
		for localRank := range ranks {
			shared.Rank, shared.LocalRank, shared.LocalSize = len(jobs), localRank, ranks
			jobs = append(jobs, shared)
		}
	}
	return jobs
}
