// Command path builds the test driver and prints its folder, for LD_LIBRARY_PATH.
package main

import (
	"fmt"
	"os"

	"github.com/ringd/ringd/internal/gpu/testdriver"
)

func main() {
	folder, err := testdriver.Build()
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	fmt.Println(folder)
}
