// Command ringd launches, serves, measures and inspects the collectives of a job.
package main

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"unicode"

	"github.com/spf13/cobra"

	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/settings"
)

// usageError is a mistake on the command line. The exit code is 2.
type usageError struct{ error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

func main() {
	c, err := rootCommand().ExecuteC()
	var code process.ExitCode
	switch name := c.CommandPath(); {
	case err == nil, errors.As(err, &code):
	case errors.As(err, new(usageError)):
		report("%s: %v; see '%s --help'", name, err, name)
		code = 2
	default:
		report("%s: %v", name, err)
		code = 1
	}
	os.Exit(int(code))
}

func rootCommand() *cobra.Command {
	cobra.EnableCommandSorting = false
	root := &cobra.Command{Use: "ringd", Args: cobra.ArbitraryArgs, DisableFlagParsing: true, RunE: runBare,
		SilenceErrors: true, SilenceUsage: true}
	root.AddCommand(runCommand(), daemonCommand(), statusCommand(), topCommand(), doctorCommand(), benchCommand(), envCommand(),
		completionCommand(), versionCommand())
	for _, c := range root.Commands() {
		c.PreRunE, c.Flags().SortFlags = fillFlags, false
		offerValues(c)
	}
	root.SetFlagErrorFunc(func(_ *cobra.Command, err error) error { return usageError{err} })
	root.SetHelpFunc(func(c *cobra.Command, _ []string) { fmt.Print(help(c)) })
	root.SetHelpCommand(helpCommand(root))
	return root
}

// runBare serves a command line that names no subcommand.
func runBare(root *cobra.Command, args []string) error {
	switch {
	case len(args) == 0:
		fmt.Fprint(os.Stderr, help(root))
		return process.ExitCode(2)
	case args[0] == "--help" || args[0] == "-h":
		return root.Help()
	case args[0] == "--version":
		return printVersion(root, nil)
	}
	return usagef("unknown command %q", args[0])
}

func noArguments(_ *cobra.Command, args []string) error {
	if len(args) > 0 {
		return usagef("unexpected argument %q", args[0])
	}
	return nil
}

// fillFlags gives each flag its RINGD_* variable.
func fillFlags(c *cobra.Command, _ []string) error {
	if err := settings.FillFlags(c.Flags(), os.LookupEnv); err != nil {
		return usageError{err}
	}
	return nil
}

// withSettings gives a command a flag for each setting, and what to run with them.
func withSettings(c *cobra.Command, run func(s settings.Settings, args []string) error) *cobra.Command {
	s, loadErr := settings.Load(os.LookupEnv)
	s.Bind(c.Flags())
	c.RunE = func(_ *cobra.Command, args []string) error {
		if loadErr != nil {
			return usageError{loadErr}
		}
		if s.Binary == "" {
			s.Binary, _ = os.Executable() // without /proc, the daemon's program is looked for on PATH
		}
		return run(s, args)
	}
	return c
}

// report writes a line to standard error in one piece, because ranks share it.
func report(format string, args ...any) {
	lines := strings.Split(fmt.Sprintf(format, args...), "\n")
	for i, line := range lines {
		lines[i] = printable(line)
	}
	fmt.Fprintln(os.Stderr, strings.Join(lines, "\n"))
}

// printable escapes whatever a terminal would obey instead of show.
func printable(text string) string {
	var shown strings.Builder
	for _, r := range text {
		if unicode.IsPrint(r) {
			shown.WriteRune(r)
		} else {
			shown.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return shown.String()
}
