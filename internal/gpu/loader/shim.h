#include <cuda.h>
#include <stdint.h>

#if CUDA_VERSION < 12000 || CUDA_VERSION >= 13000
#error "ringd needs a CUDA 12.x cuda.h: add -I and the output of scripts/cuda-header to CGO_CFLAGS"
#endif

#define HIDDEN __attribute__((visibility("hidden")))

// Fills the slots from a handle of dlopen.
HIDDEN void ringd_load_slots(uintptr_t driver);
