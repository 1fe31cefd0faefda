package main

import (
	"github.com/spf13/cobra"

	"github.com/ringd/ringd/daemon"
	"github.com/ringd/ringd/internal/job"
	"github.com/ringd/ringd/internal/settings"
)

func daemonCommand() *cobra.Command {
	c := &cobra.Command{
		Use:   "daemon [flags]",
		Short: "serve the trainers of all later steps on this node",
		Example: `  srun --overlap --ntasks-per-node=1 ringd daemon &
  ringd daemon --job NAME --join node01:7400`,
		Args: cobra.NoArgs,
	}
	flags := c.Flags()
	spawned := flags.Bool("spawned", false, "take the job and the socket from the task that started this daemon")
	detach := flags.Bool("detach", false, "with --spawned, pass them on to a daemon that is no child of that task")
	flags.Lookup("spawned").Hidden, flags.Lookup("detach").Hidden = true, true
	return withSettings(c, func(s settings.Settings, _ []string) error {
		if *spawned && *detach {
			return daemon.Detach()
		} else if *spawned {
			return daemon.ServeSpawned()
		}
		return stand(s)
	})
}

func stand(s settings.Settings) error {
	identity, err := detect()
	if err != nil {
		return err
	}
	j, err := job.Standing(identity, s)
	if err != nil {
		return err
	}
	return daemon.Stand(j, s)
}
