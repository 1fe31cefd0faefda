// Command program is the trainer of the fault and chaos tests.
package main

import (
	"log"

	"github.com/ringd/ringd/tests/internal/puppet"
)

func main() {
	if err := puppet.Serve(); err != nil {
		log.Fatal(err)
	}
}
