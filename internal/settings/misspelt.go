package settings

import (
	"fmt"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"
)

// Misspelt warns of each variable that is nearly a setting's. One that resembles none may be a subcommand's, or a script's own.
func Misspelt(environ []string) (warnings []string) {
	const prefix, longest = "RINGD_", 64
	known := []string{"RINGD_MAX_RESTARTS", "RINGD_SPARES", "RINGD_CHECKPOINTS", "RINGD_BIND_GPU"}
	for _, row := range new(Settings).table() {
		known = append(known, Variable(row.name))
	}
	for _, entry := range environ {
		name, _, _ := strings.Cut(entry, "=")
		spelt := strings.ToUpper(name)
		if !strings.HasPrefix(spelt, prefix) || len(name) > longest || slices.Contains(known, name) {
			continue
		}
		distance := func(other string) int { return levenshtein.ComputeDistance(spelt, other) }
		nearest := slices.MinFunc(known, func(a, b string) int { return distance(a) - distance(b) })
		if distance(nearest) <= (len(nearest)-len(prefix)+1)/4 {
			warnings = append(warnings, fmt.Sprintf("%q is no setting, and is ignored. Did you mean %s?", name, nearest))
		}
	}
	return warnings
}
