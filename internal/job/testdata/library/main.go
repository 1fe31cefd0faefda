// Command library puts Resolve and Finalize into a shared library, where the C client has them.
package main

import "C"

import (
	"context"
	"encoding/json"
	"log"
	"os"

	"github.com/ringd/ringd/env"
	"github.com/ringd/ringd/internal/job"
	"github.com/ringd/ringd/internal/settings"
)

//export resolve
func resolve() {
	id, err := env.Detect(os.LookupEnv)
	check(err)
	j, err := job.Resolve(context.Background(), id, settings.Default())
	check(err)
	check(json.NewEncoder(os.Stdout).Encode(j))
}

//export finalize
func finalize() {
	check(job.Finalize())
	check(job.Finalize())
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {}
