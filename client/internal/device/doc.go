// Package device is all that the client knows of GPUs: calls whose buffers are CUDA memory, and the peer path.
//
// A call begins once the caller's stream has done what was queued before it, and ends when its last copy has.
package device
