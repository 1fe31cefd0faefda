// Command program is the agent of a guest of scripts/rdmavm.
package main

import (
	"log"
	"os"

	"github.com/ringd/ringd/tests/rdma/agent"
)

func main() {
	if err := agent.Serve("/run/shared", os.Getenv("NODE")); err != nil {
		log.Fatal(err)
	}
}
