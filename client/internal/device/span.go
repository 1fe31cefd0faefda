package device

import "unsafe"

// Span is device memory as the engine takes it: a slice that is never dereferenced.
func Span(address uintptr, bytes int) []byte {
	if bytes == 0 {
		return nil
	}
	return unsafe.Slice(*(**byte)(unsafe.Pointer(&address)), bytes)
}
