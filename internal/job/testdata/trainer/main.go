// Command trainer resolves its job twice, prints it, and exits without finalizing, as any Go program may.
package main

import (
	"context"
	"encoding/json"
	"log"
	"os"

	"github.com/ringd/ringd/env"
	"github.com/ringd/ringd/internal/job"
	"github.com/ringd/ringd/internal/settings"
)

func main() {
	id, err := env.Detect(os.LookupEnv)
	check(err)
	s, err := settings.Load(os.LookupEnv)
	check(err)
	first, err := job.Resolve(context.Background(), id, s)
	check(err)
	again, err := job.Resolve(context.Background(), id, s)
	check(err)
	if again.ID != first.ID {
		log.Fatalf("first %s, then %s", first.ID, again.ID)
	}
	check(json.NewEncoder(os.Stdout).Encode(again))
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
