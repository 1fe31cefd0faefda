/* libringd-jax.so, the MPI that jaxlib's MPItrampoline loads. It has what XLA's collectives call, and ringd carries them.
 * It is loaded by any import of jax, and does nothing until the plugin in jax_plugins/ringd_cpu has chosen it. */
#ifndef RINGD_TRAMPOLINE_H
#define RINGD_TRAMPOLINE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdlib.h>

#include "../c/private.h"

#define EXPORT __attribute__((visibility("default")))
#define STUB EXPORT __attribute__((weak))

#define RINGD_FUNCTIONS(F) \
    F(comm_subgroup) F(comm_close) F(last_error) F(all_reduce) F(all_gather) F(reduce_scatter) F(send) F(recv) F(request_wait) F(request_free)

extern struct ringd {
#define DECLARE(name) __typeof__(ringd_##name) *name;
    RINGD_FUNCTIONS(DECLARE)
#undef DECLARE
} ringd;

/* Keeps the text for MPI_Error_string on this thread, and returns an error. */
int refuse(const char *why);
/* Turns ringd's status into MPI's. */
int check(ringd_status_t status);

/* ---- clique.c ---- */

/* A clique is XLA's word for the devices of a collective. Its group is NULL if it could not form, and failure then says why. */
struct clique {
    ringd_comm_t group;
    int rank, size;
    char *failure;
};

/* Returns the error of a clique that has no group, and otherwise 0. */
int check_clique(const struct clique *);

#endif
