#include <cuda.h>
#include <stddef.h>

#if CUDA_VERSION < 12000 || CUDA_VERSION >= 13000
#error "ringd needs a CUDA 12.x cuda.h: add -I and the output of scripts/cuda-header to CGO_CFLAGS"
#endif

#define HIDDEN __attribute__((visibility("hidden")))

enum { NO_DRIVER = -1 };

// Opens the driver and fills the slots. Returns cuInit's result, or NO_DRIVER with the reason in why.
HIDDEN int ringd_load_driver(char *why, size_t why_size);
