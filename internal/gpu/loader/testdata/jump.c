// Both sides of a call through the shim: a driver of one function with -DDRIVER, else its caller.
// cuLaunchKernel has more arguments than there are registers for them.

#include <dlfcn.h>
#include <stdio.h>

#include "../shim.h"

#ifdef DRIVER
CUresult cuLaunchKernel(CUfunction f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                        unsigned shared, CUstream stream, void **arguments, void **extra) {
	printf("launch %p %u %u %u %u %u %u %u %p %p %p\n", f, gx, gy, gz, bx, by, bz, shared, stream, arguments, extra);
	return CUDA_ERROR_NOT_READY;
}
#else
static int launch(void) {
	return cuLaunchKernel((CUfunction)1, 2, 3, 4, 5, 6, 7, 8, (CUstream)9, (void **)10, (void **)11);
}

int main(void) {
	printf("early %d\n", launch());
	ringd_load_slots((uintptr_t)dlopen("libcuda.so.1", RTLD_NOW));
	printf("result %d\n", launch());
	printf("missing %d\n", cuCtxSynchronize());
	return 0;
}
#endif
