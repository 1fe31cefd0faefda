package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/ringd/ringd/env"
	"github.com/ringd/ringd/internal/job"
)

func envCommand() *cobra.Command {
	c := &cobra.Command{
		Use:   "env [flags]",
		Short: "show which launcher and rank this process has, and why",
		Example: `  srun -N2 --ntasks-per-node=2 ringd env
  mpirun -np 4 ringd env --json`,
		Args: cobra.NoArgs,
	}
	asJSON := c.Flags().Bool("json", false, "print one line of JSON, with null for what is unknown")
	c.RunE = func(*cobra.Command, []string) error {
		id, err := detect()
		if err != nil {
			return err
		}
		if *asJSON {
			return json.NewEncoder(os.Stdout).Encode(summarize(id))
		}
		_, err = fmt.Print(explain(id))
		return err
	}
	return c
}

// detect reads this process's identity and reports its warnings.
func detect() (env.Identity, error) {
	id, err := env.Detect(job.LookupEnv)
	for _, warning := range id.Warnings {
		report("ringd: warning: %s", warning)
	}
	return id, err
}

type identitySummary struct {
	Launcher  string   `json:"launcher"`
	Rank      int      `json:"rank"`
	Size      *int     `json:"size"`
	LocalRank *int     `json:"local_rank"`
	LocalSize *int     `json:"local_size"`
	Hosts     []string `json:"hosts"`
}

func summarize(id env.Identity) identitySummary {
	known := func(n, least int) *int {
		if n < least {
			return nil
		}
		return &n
	}
	return identitySummary{id.Launcher, id.Rank, known(id.Size, 1), known(id.LocalRank, 0), known(id.LocalSize, 1), id.Hosts}
}

func explain(id env.Identity) string {
	summary := summarize(id)
	show := func(n *int) string {
		if n == nil {
			return "unknown"
		}
		return fmt.Sprint(*n)
	}
	var text string
	line := func(label, value string) {
		if value != "" {
			text += fmt.Sprintf("%-11s %s\n", label, printable(value))
		}
	}
	line("launcher", id.Launcher)
	line("rank", fmt.Sprintf("%d of %s", id.Rank, show(summary.Size)))
	line("local rank", show(summary.LocalRank)+" of "+show(summary.LocalSize))
	line("hosts", cmp.Or(strings.Join(id.Hosts, ","), "unknown"))
	line("allocation", id.Allocation)
	line("taken from", cmp.Or(strings.Join(id.Used, " "), "nothing: no launcher started this process"))
	if len(id.Ignored) > 0 {
		line("ignored", strings.Join(id.Ignored, " ")+" (of an outer launcher or allocation, or a copy)")
	}
	return text
}
