package main

import (
	"cmp"
	"fmt"
	"runtime"
	"runtime/debug"

	"github.com/spf13/pflag"

	"github.com/ringd/ringd/internal/kernel"
	"github.com/ringd/ringd/internal/settings"
	"github.com/ringd/ringd/internal/wire"
)

// version is set with -ldflags "-X main.version=..."; otherwise the module's version is shown.
var version string

func versionCommand() command {
	return command{
		name:    "version",
		summary: "print the version of ringd and of its protocol",
		define:  func(*pflag.FlagSet) action { return printVersion },
	}
}

func printVersion(settings.Settings, []string) error {
	module := "(unknown)"
	if build, ok := debug.ReadBuildInfo(); ok {
		module = build.Main.Version
	}
	_, err := fmt.Printf("ringd %s, protocol %d, %s %s/%s, %s kernels\n",
		cmp.Or(version, module), wire.Version, runtime.Version(), runtime.GOOS, runtime.GOARCH, kernel.Implementation())
	return err
}
