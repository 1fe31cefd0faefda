// Package loader lets a program link gorgonia.org/cu and still run where there is no NVIDIA driver.
//
// Left alone, cu needs libcuda at load time and exits the process if cuInit fails. This package
// defines every driver symbol itself, and its empty libcuda.a satisfies cu's -lcuda. Until Bind
// has been called, every driver call fails as not initialised.
//
// It is empty without the build tag cuda.
package loader
