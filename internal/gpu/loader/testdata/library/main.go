//go:build cuda

// A C library with GPU support, as the client is.
package main

import "C"

import (
	"fmt"

	"github.com/ringd/ringd/internal/gpu"
)

//export printDevices
func printDevices() { fmt.Println(gpu.Devices()) }

func main() {}
