// Package errs has the errors of calls that fail on one rank alone. Any other failure of a call is a wire.Fault.
package errs

import (
	"errors"
	"fmt"
)

var (
	// ErrInvalid marks a call that was refused before it started. The group goes on.
	ErrInvalid = errors.New("invalid argument")
	// ErrClosed is the error of calls on a group that this rank has closed.
	ErrClosed = errors.New("the communicator is closed")
)

// Invalid returns an ErrInvalid that says what is wrong with a call.
func Invalid(what any, format string, arguments ...any) error {
	return fmt.Errorf("%v: %w: %s", what, ErrInvalid, fmt.Sprintf(format, arguments...))
}
