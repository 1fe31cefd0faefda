// Command ringd launches, serves, measures and inspects the collectives of a job.
package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"runtime"
	"runtime/debug"
	"strconv"
	"strings"
	"unicode"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/settings"
	"github.com/ringd/ringd/internal/wire"
)

// version is set with -ldflags "-X main.version=..."; otherwise the module's version is shown.
var version string

// usageError is a mistake on the command line. The exit code is 2.
type usageError struct{ error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

func main() {
	// Every error is a usage error until the command line has been accepted.
	root, accepted := rootCommand(), false
	root.PersistentPreRunE = func(c *cobra.Command, _ []string) error {
		var err error
		if c != root {
			err = settings.FillFlags(c.Flags(), os.LookupEnv)
		}
		accepted = err == nil
		return err
	}
	c, err := root.ExecuteC()
	var code process.ExitCode
	switch name := c.CommandPath(); {
	case err == nil, errors.As(err, &code):
	case !accepted, errors.As(err, new(usageError)):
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
	root := &cobra.Command{
		Use: "ringd",
		Long: "ringd gives the trainers of a Slurm or MPI job their collectives.\n" +
			"Each flag of a command has a variable: --some-flag is RINGD_SOME_FLAG.",
		Example: `  ringd run -n 4 -- python train.py
  srun -N4 --ntasks-per-node=8 ringd doctor
  ringd status`,
		Version:       describeVersion(),
		RunE:          showUsage,
		SilenceErrors: true, SilenceUsage: true, DisableSuggestions: true,
	}
	root.AddCommand(runCommand(), daemonCommand(), statusCommand(), topCommand(), doctorCommand(), benchCommand(), envCommand(),
		versionCommand())
	root.InitDefaultCompletionCmd()
	for _, c := range root.Commands() {
		c.Flags().SortFlags = false
		if !c.Runnable() {
			c.RunE = showUsage // or an unknown shell would get the help in place of a script
		}
	}
	return root
}

// showUsage serves a command line that lacks a subcommand.
func showUsage(c *cobra.Command, _ []string) error {
	return cmp.Or[error](c.Usage(), process.ExitCode(2))
}

func versionCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "version",
		Short: "print the version of ringd and of its protocol",
		Args:  cobra.NoArgs,
		Run:   func(c *cobra.Command, _ []string) { fmt.Println("ringd", c.Root().Version) },
	}
}

func describeVersion() string {
	module := "(unknown)"
	if build, ok := debug.ReadBuildInfo(); ok {
		module = build.Main.Version
	}
	return fmt.Sprintf("%s, protocol %d, %s %s/%s, %s kernels",
		cmp.Or(version, module), wire.Version, runtime.Version(), runtime.GOOS, runtime.GOARCH, kernel.Implementation())
}

// withSettings gives a command a flag for each setting, and what to run with them.
func withSettings(c *cobra.Command, run func(s settings.Settings, args []string) error) *cobra.Command {
	s := settings.Default()
	s.Bind(c.Flags())
	c.Flags().VisitAll(func(flag *pflag.Flag) {
		if fixed, ok := flag.Value.(interface{ Choices() []string }); ok {
			// It fails only for a flag that is unknown, or has its values already.
			_ = c.RegisterFlagCompletionFunc(flag.Name, cobra.FixedCompletions(fixed.Choices(), cobra.ShellCompDirectiveNoFileComp))
		}
	})
	c.RunE = func(_ *cobra.Command, args []string) error {
		fromVariables, err := settings.Load(os.LookupEnv)
		if err != nil {
			return usageError{err}
		}
		s.Secret = fromVariables.Secret // which has no flag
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
