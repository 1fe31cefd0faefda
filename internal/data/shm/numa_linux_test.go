package shm

import (
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
)

func TestClaimPlacesOnlyTheRanksOwnPages(t *testing.T) {
	const byAddress, preferred = 2, 1 // MPOL_F_ADDR, MPOL_PREFERRED
	window, _ := openTestWindow(t, []int{0, 0, 0}, 1)
	window.Claim(1)
	for local, rank := range window.Ranks {
		var policy int32
		_, _, errno := unix.Syscall6(unix.SYS_GET_MEMPOLICY, uintptr(unsafe.Pointer(&policy)), 0, 0, uintptr(unsafe.Pointer(rank)), byAddress, 0)
		if errno == unix.ENOSYS || errno == unix.EPERM {
			t.Skip("this kernel or sandbox has no memory policies")
		}
		if errno != 0 || (policy == preferred) != (local == 1) {
			t.Errorf("rank %d has the policy %d: %v", local, policy, errno)
		}
	}
}
