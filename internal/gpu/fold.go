//go:build cuda

package gpu

import (
	"errors"
	"fmt"
	"unsafe"

	"gorgonia.org/cu"

	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/gpu/kernels"
)

// maxCount keeps sizes in bytes far from overflow.
const maxCount = 1 << 48

var errOverlap = errors.New("the output partly overlaps an input")

// launcher holds the compiled kernels, and room for their arguments so that a launch need not allocate it.
type launcher struct {
	module    cu.Module
	functions []cu.Function // in the order of kernels.Names
	values    [6]uint64
	arguments [6]unsafe.Pointer
}

// LoadKernels readies Fold. The driver compiles the PTX, which can take seconds until it has the
// result in its cache, and needs to be version 525 or later. The staged path needs no kernels.
func (d *Device) LoadKernels() error { return d.do("load the reduce kernels", d.launcher.load) }

// Fold queues dst[i] = a[i] op b[i] for count elements; b is 0 if step.B is. Each pointer must
// be a multiple of its element size, and multiples of 16 are fastest. dst may be an input whose
// elements have the same size.
func (d *Device) Fold(step kernels.Step, dst, a, b Ptr, count int) error {
	return d.do("start a reduce kernel", func() error {
		index, err := step.Index()
		if err != nil || count == 0 {
			return err
		}
		if err := checkOperands(step, dst, a, b, count); err != nil {
			return err
		}
		l := &d.launcher
		if l.functions == nil {
			return errors.New("the kernels are not loaded")
		}
		l.values = [...]uint64{uint64(dst), uint64(a), uint64(b), uint64(count), uint64(step.Op), uint64(step.Divisor)}
		return l.functions[index].Launch(step.Blocks(count), 1, 1, kernels.BlockSize, 1, 1, 0, d.queueOn(folds), l.arguments[:])
	})
}

// checkOperands catches what would otherwise fault in the kernel, and so ruin the trainer's context.
func checkOperands(step kernels.Step, dst, a, b Ptr, count int) error {
	if count < 0 || count > maxCount {
		return fmt.Errorf("the count is %d, not from 0 to %d", count, maxCount)
	}
	if step.B == 0 && b != 0 {
		return errors.New("the second input has no type")
	}
	operands := [...]struct {
		p     Ptr
		dtype kernel.DType
	}{{dst, step.Out}, {a, step.A}, {b, step.B}}
	for _, operand := range operands {
		size := operand.dtype.Size()
		if size == 0 {
			continue
		}
		if operand.p == 0 || operand.p%Ptr(size) != 0 {
			return fmt.Errorf("address %#x cannot hold a %s", operand.p, operand.dtype)
		}
		inPlace := operand.p == dst && size == step.Out.Size()
		if !inPlace && overlap(dst, count*step.Out.Size(), operand.p, count*size) {
			return errOverlap
		}
	}
	return nil
}

func (l *launcher) load() error {
	if l.functions != nil {
		return nil
	}
	module, err := cu.LoadData(kernels.PTX)
	if err != nil {
		return err
	}
	// With lazy loading, this look-up is what loads a kernel; later it could wait for running work.
	var functions []cu.Function
	for _, name := range kernels.Names() {
		function, err := module.Function(name)
		if err != nil {
			return errors.Join(fmt.Errorf("%s: %w", name, explain(err)), explain(module.Unload()))
		}
		functions = append(functions, function)
	}
	l.module, l.functions = module, functions
	for i := range l.values {
		l.arguments[i] = unsafe.Pointer(&l.values[i])
	}
	return nil
}

func (l *launcher) unload() error {
	if l.functions == nil {
		return nil
	}
	l.functions = nil
	return l.module.Unload()
}
