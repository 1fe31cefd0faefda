package settings

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/pflag"
)

// Variable returns the environment variable of a flag: RINGD_DEAD_AFTER for dead-after.
func Variable(flag string) string {
	return "RINGD_" + strings.ToUpper(strings.ReplaceAll(flag, "-", "_"))
}

// FillFlags gives each flag that the command line left out the value of its variable. Call it after parsing.
func FillFlags(flags *pflag.FlagSet, lookup func(string) (string, bool)) error {
	var problems []error
	flags.VisitAll(func(flag *pflag.Flag) {
		name := Variable(flag.Name)
		if text, _ := lookup(name); text != "" && !flag.Changed && flag.Name != "help" {
			if err := flag.Value.Set(text); err != nil {
				problems = append(problems, fmt.Errorf("%s=%.200q: %w", name, text, err))
			}
		}
	})
	return errors.Join(problems...)
}
