package main

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/ringd/ringd/internal/settings"
)

func helpCommand(root *cobra.Command) *cobra.Command {
	c := &cobra.Command{Use: "help", Short: "show a command's flags and examples", RunE: func(_ *cobra.Command, args []string) error {
		found, rest, _ := root.Find(args) // the root takes any arguments
		if found == root && len(rest) > 0 {
			return usagef("unknown command %q", rest[0])
		}
		return found.Help()
	}}
	for _, other := range root.Commands() {
		c.ValidArgs = append(c.ValidArgs, other.Name())
	}
	return c
}

func help(c *cobra.Command) string {
	const width = 110
	if !c.HasParent() {
		return overview(c)
	}
	text := fmt.Sprintf("%s: %s\n\nUsage: ringd %s\n", c.CommandPath(), c.Short, c.Use)
	if c.HasExample() {
		text += "\nExamples:\n  " + strings.ReplaceAll(c.Example, "\n", "\n  ") + "\n"
	}
	// The settings show their defaults, whatever the variables say.
	own, shared := pflag.NewFlagSet("", pflag.ContinueOnError), pflag.NewFlagSet("", pflag.ContinueOnError)
	own.SortFlags, shared.SortFlags = false, false
	if c.Flag("dead-after") != nil {
		new(settings.Default()).Bind(shared)
	}
	c.Flags().VisitAll(func(flag *pflag.Flag) {
		if shared.Lookup(flag.Name) == nil && flag.Name != "help" {
			own.AddFlag(flag)
		}
	})
	if own.HasAvailableFlags() {
		text += "\nFlags:\n" + own.FlagUsagesWrapped(width)
	}
	if shared.HasFlags() {
		text += "\nSettings:\n" + shared.FlagUsagesWrapped(width)
	}
	if own.HasFlags() || shared.HasFlags() {
		text += "\nEach flag has a variable: --some-flag is RINGD_SOME_FLAG.\n"
	}
	return text
}

func overview(root *cobra.Command) string {
	text := "ringd gives the trainers of a Slurm or MPI job their collectives.\n\nUsage: ringd COMMAND [flags]\n\nCommands:\n"
	var examples string
	for _, c := range root.Commands() {
		if c.IsAvailableCommand() {
			text += fmt.Sprintf("  %-11s %s\n", c.Name(), c.Short)
		}
		if first, _, _ := strings.Cut(c.Example, "\n"); first != "" {
			examples += "  " + first + "\n"
		}
	}
	return text + "\nExamples:\n" + examples + "\n'ringd COMMAND --help' shows a command's flags and more examples.\n"
}
