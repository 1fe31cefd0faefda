/* As jaxlib is loaded, its MPItrampoline looks for this variable, unless the environment has one of that name, and loads that file.
 * One in the environment would end any JAX in a container that lacks the file, and would take the MPI from other users of
 * MPItrampoline, such as Julia. */
#include <limits.h>
#include <string.h>
#include <unistd.h>

#include "layer.h"

EXPORT const char *MPITRAMPOLINE_LIB;

extern void Py_Initialize(void) __attribute__((weak, visibility("default")));

__attribute__((constructor)) static void offer_to_jax(void) {
    static char path[PATH_MAX];
    const char *is_wanted = getenv("RINGD_REPLACE_BACKEND");
    if (Py_Initialize && is_wanted && strchr("1tT", *is_wanted ?: '0') && path_beside("libringd-jax.so", path, sizeof path) && !access(path, R_OK)) {
        MPITRAMPOLINE_LIB = path;
    }
}
