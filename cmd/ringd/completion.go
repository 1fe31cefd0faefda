package main

import (
	"os"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

func completionCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "completion [flags] bash|zsh|fish",
		Short: "print a shell's completion script",
		Example: `source <(ringd completion bash)
source <(ringd completion zsh)    # after compinit
ringd completion fish | source`,
		ValidArgs: []string{"bash", "zsh", "fish"},
		RunE: func(c *cobra.Command, args []string) error {
			switch strings.Join(args, " ") {
			case "bash":
				return c.Root().GenBashCompletionV2(os.Stdout, true)
			case "zsh":
				return c.Root().GenZshCompletion(os.Stdout)
			case "fish":
				return c.Root().GenFishCompletion(os.Stdout, true)
			}
			return usagef("name one shell of these: %s", strings.Join(c.ValidArgs, " "))
		},
	}
}

// offerValues lets shells complete the flags whose values are fixed.
func offerValues(c *cobra.Command) {
	c.Flags().VisitAll(func(flag *pflag.Flag) {
		if fixed, ok := flag.Value.(interface{ Choices() []string }); ok {
			// It fails only for a flag that is unknown, or has its values already.
			_ = c.RegisterFlagCompletionFunc(flag.Name, cobra.FixedCompletions(fixed.Choices(), cobra.ShellCompDirectiveNoFileComp))
		}
	})
}
