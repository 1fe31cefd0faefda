package loader

import (
	"errors"
	"fmt"
)

// The results of cuInit that have a remedy of their own.
const success, stubLibrary, noDevice = 0, 34, 100

// NoDriver explains why libcuda.so.1 could not be opened.
func NoDriver(why string) error {
	return fmt.Errorf("cannot load the NVIDIA driver (%s). Run on a GPU node, and give a container access to its GPUs", why)
}

// StartError explains a result of cuInit, and is nil for success.
func StartError(code int, describe func(code int) string) error {
	switch code {
	case success:
		return nil
	case stubLibrary:
		return errors.New("libcuda.so.1 is the toolkit's stub, not a driver. Take its stubs folder out of LD_LIBRARY_PATH")
	case noDevice:
		return errors.New("the NVIDIA driver shows this process no device. Check CUDA_VISIBLE_DEVICES, and that the job asked for GPUs")
	}
	return fmt.Errorf("the NVIDIA driver did not start: %s. Check CUDA_VISIBLE_DEVICES and nvidia-smi", describe(code))
}
