package main

import (
	"fmt"
	"strings"

	"github.com/spf13/pflag"

	"github.com/ringd/ringd/internal/settings"
)

const shells = "bash zsh fish"

func completionCommand() command {
	return command{
		name:      "completion",
		summary:   "print a shell's completion script",
		arguments: strings.ReplaceAll(shells, " ", "|"),
		examples: []string{
			"source <(ringd completion bash)",
			"source <(ringd completion zsh)    # after compinit",
			"ringd completion fish | source",
		},
		define: func(*pflag.FlagSet) action { return printCompletion },
	}
}

func printCompletion(_ settings.Settings, args []string) error {
	write := map[string]func([]completable) string{"bash": bashCompletion, "zsh": zshCompletion, "fish": fishCompletion}[strings.Join(args, " ")]
	if write == nil {
		return usagef("name one shell of these: %s", shells)
	}
	_, err := fmt.Print(write(completables()))
	return err
}

// completable is a command as a shell sees it.
type completable struct {
	name, summary string
	flags         []completableFlag
	// words are the arguments that it takes, if they are fixed. runsProgram says that a command line follows.
	words       string
	runsProgram bool
}

type completableFlag struct {
	long, short, usage    string
	takesValue, takesFile bool
	// choices are the values that it takes, if they are fixed.
	choices string
}

func completables() (all []completable) {
	var names []string
	for _, c := range commands() {
		entry := completable{name: c.name, summary: c.summary, runsProgram: strings.Contains(c.arguments, "COMMAND")}
		if strings.Contains(c.arguments, "|") {
			entry.words = strings.ReplaceAll(c.arguments, "|", " ")
		}
		flags, _ := c.flagSet(new(settings.Default()))
		flags.VisitAll(func(flag *pflag.Flag) {
			if flag.Hidden {
				return
			}
			argument, usage := pflag.UnquoteUsage(flag)
			offered := completableFlag{long: flag.Name, short: flag.Shorthand, usage: usage, takesValue: flag.NoOptDefVal == "", takesFile: argument == "file"}
			if fixed, ok := flag.Value.(interface{ Choices() []string }); ok {
				offered.choices = strings.Join(fixed.Choices(), " ")
			}
			entry.flags = append(entry.flags, offered)
		})
		entry.flags = append(entry.flags, completableFlag{long: "help", usage: "show flags and examples"})
		all, names = append(all, entry), append(names, c.name)
	}
	return append(all, completable{name: "help", summary: "show a command's flags and examples", words: strings.Join(names, " ")})
}
