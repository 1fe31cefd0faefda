package main

import (
	"cmp"
	"fmt"
	"runtime"
	"runtime/debug"

	"github.com/spf13/cobra"

	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/wire"
)

// version is set with -ldflags "-X main.version=..."; otherwise the module's version is shown.
var version string

func versionCommand() *cobra.Command {
	c := &cobra.Command{
		Use:   "version [flags]",
		Short: "print the version of ringd and of its protocol",
		Args:  noArguments,
	}
	c.RunE = printVersion
	return c
}

func printVersion(*cobra.Command, []string) error {
	module := "(unknown)"
	if build, ok := debug.ReadBuildInfo(); ok {
		module = build.Main.Version
	}
	_, err := fmt.Printf("ringd %s, protocol %d, %s %s/%s, %s kernels\n",
		cmp.Or(version, module), wire.Version, runtime.Version(), runtime.GOOS, runtime.GOARCH, kernel.Implementation())
	return err
}
