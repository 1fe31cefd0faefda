package wire

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode"
)

// MaxText bounds a message or a reason, in bytes.
const MaxText = 4096

// Printable shortens text from outside and replaces whatever a terminal would act on.
func Printable(text string) string {
	text = strings.Map(func(r rune) rune {
		switch {
		case unicode.IsPrint(r):
			return r
		case unicode.IsSpace(r):
			return ' '
		}
		return '?'
	}, text)
	if len(text) > MaxText {
		return strings.ToValidUTF8(text[:MaxText-3], "") + "..."
	}
	return text
}

// Ranges writes numbers as in "0-4,6-7".
func Ranges(numbers []int) string {
	const mostRanges = 32
	sorted := slices.Sorted(slices.Values(numbers))
	var parts []string
	for start := 0; start < len(sorted); {
		if len(parts) == mostRanges {
			return fmt.Sprintf("%s and %d more", strings.Join(parts, ","), len(sorted)-start)
		}
		end := start
		for end+1 < len(sorted) && sorted[end+1] == sorted[end]+1 {
			end++
		}
		part := strconv.Itoa(sorted[start])
		if end > start {
			part += "-" + strconv.Itoa(sorted[end])
		}
		parts, start = append(parts, part), end+1
	}
	return strings.Join(parts, ",")
}

// RankList writes "rank 3" or "ranks 0-2,5".
func RankList(ids []int) string {
	if len(ids) == 1 {
		return "rank " + Ranges(ids)
	}
	return "ranks " + Ranges(ids)
}

// HostList writes the first few of some hosts.
func HostList(hosts []string) string {
	const mostHosts = 8
	if len(hosts) > mostHosts {
		return fmt.Sprintf("%s and %d more", strings.Join(hosts[:mostHosts], ", "), len(hosts)-mostHosts)
	}
	return strings.Join(hosts, ", ")
}

// OtherVersion says that a node's daemon and a program do not understand each other.
func OtherVersion(daemon, program int) string {
	return fmt.Sprintf("this node's daemon speaks protocol version %d and this program version %d; use one release of ringd", daemon, program)
}
