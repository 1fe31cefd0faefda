// Command ringd launches, serves, measures and inspects the collectives of a job.
package main

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/spf13/pflag"

	"github.com/ringd/ringd/internal/settings"
)

// commands lists the subcommands in the order of the help text.
func commands() []command {
	return []command{
		runCommand(),
		daemonCommand(),
		statusCommand(),
		topCommand(),
		doctorCommand(),
		benchCommand(),
		envCommand(),
		completionCommand(),
		versionCommand(),
	}
}

type command struct {
	name, summary string
	// arguments shows what follows the flags. A command without it accepts nothing there.
	arguments string
	examples  []string
	// takesSettings gives the command a flag for each setting.
	takesSettings bool
	// define adds the command's own flags, each of which gets a RINGD_* variable, and returns what to run.
	define func(flags *pflag.FlagSet) action
}

type action func(s settings.Settings, args []string) error

// exitCode is an error that has been reported already.
type exitCode int

func (c exitCode) Error() string { return fmt.Sprintf("exit code %d", int(c)) }

// usageError is a mistake on the command line. The exit code is 2.
type usageError struct{ error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

func main() {
	name, err := dispatch(os.Args[1:])
	var code exitCode
	switch {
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

// dispatch runs a subcommand, and returns the name under which to report its error.
func dispatch(args []string) (string, error) {
	switch {
	case len(args) == 0:
		fmt.Fprint(os.Stderr, overview())
		return "ringd", exitCode(2)
	case args[0] == "help" && len(args) > 1:
		args = []string{args[1], "--help"}
	case args[0] == "help" || args[0] == "--help" || args[0] == "-h":
		_, err := fmt.Print(overview())
		return "ringd", err
	case args[0] == "--version":
		args = []string{"version"}
	}
	all := commands()
	index := slices.IndexFunc(all, func(c command) bool { return c.name == args[0] })
	if index < 0 {
		return "ringd", usagef("unknown command %q", args[0])
	}
	return "ringd " + args[0], all[index].execute(args[1:])
}

// flagSet returns all flags of the command, with those of the settings bound to s.
func (c command) flagSet(s *settings.Settings) (*pflag.FlagSet, action) {
	flags := pflag.NewFlagSet(c.name, pflag.ContinueOnError)
	flags.SortFlags = false
	flags.Usage = func() {}
	run := c.define(flags)
	if c.takesSettings {
		s.Bind(flags)
	}
	return flags, run
}

func (c command) execute(args []string) error {
	s, loadErr := settings.Load(os.LookupEnv)
	flags, run := c.flagSet(&s)
	err := flags.Parse(args)
	switch {
	case errors.Is(err, pflag.ErrHelp):
		_, err = fmt.Print(c.help())
		return err
	case err != nil:
		return usageError{err}
	case c.arguments == "" && flags.NArg() > 0:
		return usagef("unexpected argument %q", flags.Arg(0))
	case loadErr != nil && c.takesSettings:
		return usageError{loadErr}
	}
	if err := settings.FillFlags(flags, os.LookupEnv); err != nil {
		return usageError{err}
	}
	return run(s, flags.Args())
}

func overview() string {
	text := "ringd gives the trainers of a Slurm or MPI job their collectives.\n\nUsage: ringd COMMAND [flags]\n\nCommands:\n"
	var examples string
	for _, c := range commands() {
		text += fmt.Sprintf("  %-11s %s\n", c.name, c.summary)
		if len(c.examples) > 0 {
			examples += "  " + c.examples[0] + "\n"
		}
	}
	return text + "\nExamples:\n" + examples + "\n'ringd COMMAND --help' shows a command's flags and more examples.\n"
}

func (c command) help() string {
	const width = 110
	text := fmt.Sprintf("ringd %s: %s\n\nUsage: %s\n", c.name, c.summary, strings.TrimSpace("ringd "+c.name+" [flags] "+c.arguments))
	if len(c.examples) > 0 {
		text += "\nExamples:\n  " + strings.Join(c.examples, "\n  ") + "\n"
	}
	own, shared := pflag.NewFlagSet("", pflag.ContinueOnError), pflag.NewFlagSet("", pflag.ContinueOnError)
	own.SortFlags, shared.SortFlags = false, false
	if c.define(own); own.HasFlags() {
		text += "\nFlags:\n" + own.FlagUsagesWrapped(width)
	}
	if defaults := settings.Default(); c.takesSettings {
		defaults.Bind(shared)
		text += "\nSettings:\n" + shared.FlagUsagesWrapped(width)
	}
	if own.HasFlags() || c.takesSettings {
		text += "\nEach flag has a variable: --some-flag is RINGD_SOME_FLAG.\n"
	}
	return text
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
