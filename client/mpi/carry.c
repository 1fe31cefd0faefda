/* Carries the large collectives that ringd makes faster. Whether a call is large depends only on what all ranks know alike.
 *
 * Calls with a root stay with MPI. It lets some ranks leave them before others have come, and takes a broadcast into a buffer that is
 * too large. Programs lean on both, and a vote would break either. */
#define _GNU_SOURCE
#include <stdio.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#include "layer.h"

enum { MIB = 1 << 20 };

/* The bytes of a call's largest buffer from which it is carried, for each layout. docs/performance.md has the times.
 * They are fixed, so that the order of a sum never depends on timing. */
static const uint64_t all_reduce_from[] = {MIB, 4 * MIB, 32 * MIB}, reduce_scatter_from[] = {16 * MIB, 4 * MIB, 4 * MIB};
static const uint64_t all_gather_from[] = {16 * MIB, 16 * MIB, 32 * MIB}, all_to_all_from[] = {UINT64_MAX, 16 * MIB, 32 * MIB};

/* The kernel refuses to read a GPU's memory, whoever has made the GPU. */
static bool is_usable(word address, int alignment) {
    char first;
    return address % alignment == 0 && process_vm_readv(getpid(), &(struct iovec){&first, 1}, 1, &(struct iovec){(void *)address, 1}, 1, 0) == 1;
}

static bool are_usable(word in, uint64_t in_bytes, word out, uint64_t out_bytes, int alignment) {
    bool is_in_place = in == mpi.in_place, are_apart = in + in_bytes <= out || out + out_bytes <= in;
    return is_usable(out, alignment) && (is_in_place || (are_apart && is_usable(in, alignment)));
}

/* A call that has failed may have overwritten its input, so MPI cannot make it again. */
static bool finish(struct comm *c, word comm, ringd_status_t result, int *status) {
    release(c);
    *status = result == RINGD_SUCCESS ? MPI_SUCCESS : mpi.other_error;
    if (*status != MPI_SUCCESS) {
        fprintf(stderr, "ringd: rank %d: %s\n", job.rank, ringd.last_error()->message);
        mpi.Comm_call_errhandler(comm, *status);
    }
    return true;
}

/* Returns a reduction's type if ringd's arithmetic is MPI's. */
static const struct builtin *reducible(word type, word op, ringd_op_t *ringd_op) {
    const struct builtin *t = find_type(type), *o = find_op(op);
    if (!t || !o || !t->ringd || !(*ringd_op = o->ringd)) return NULL;
    bool is_float = t->ringd == RINGD_FLOAT32 || t->ringd == RINGD_FLOAT64, is_order = o->ringd == RINGD_MIN || o->ringd == RINGD_MAX;
    return (t->parts > 1 && o->ringd != RINGD_SUM) || (is_float && o->ringd >= RINGD_AND) || (t->is_unsigned && is_order) ? NULL : t;
}

bool carry_all_reduce(struct comm *c, word comm, word in, word out, int64_t count, word type, word op, int *status) {
    uint64_t bytes = bytes_of(count, type);
    if (bytes < all_reduce_from[c->layout]) return false;
    ringd_op_t o = 0;
    const struct builtin *t = reducible(type, op, &o);
    ringd_comm_t group = agree(c, comm, t && are_usable(in, bytes, out, bytes, t->bytes / t->parts));
    if (in == mpi.in_place) in = out;
    return group && finish(c, comm, RINGD(all_reduce((void *)in, (void *)out, count * t->parts, t->ringd, o, group, NULL)), status);
}

bool carry_reduce_scatter(struct comm *c, word comm, word in, word out, int64_t count, word type, word op, int *status) {
    uint64_t bytes = bytes_of(count, type);
    if (bytes * c->size < reduce_scatter_from[c->layout]) return false;
    ringd_op_t o = 0;
    const struct builtin *t = reducible(type, op, &o);
    ringd_comm_t group = agree(c, comm, t && are_usable(in, bytes * c->size, out, bytes, t->bytes / t->parts));
    if (!group) return false;
    /* In place, ringd leaves a rank's piece where it was, and MPI wants it at the start. */
    void *whole = (void *)(in == mpi.in_place ? out : in), *piece = (void *)(in == mpi.in_place ? out + c->rank * bytes : out);
    ringd_status_t result = RINGD(reduce_scatter(whole, piece, count * t->parts, t->ringd, o, group, NULL));
    if (piece != (void *)out) memcpy((void *)out, piece, bytes);
    return finish(c, comm, result, status);
}

/* Reports whether both sides of a call that only moves data are as many plain bytes. */
static bool are_plain(int64_t in_count, word in_type, int64_t count, word type) {
    return find_type(type) && find_type(in_type) && bytes_of(in_count, in_type) == bytes_of(count, type);
}

bool carry_all_gather(struct comm *c, word comm, word in, int64_t in_count, word in_type, word out, int64_t count, word type, int *status) {
    uint64_t bytes = bytes_of(count, type);
    if (bytes * c->size < all_gather_from[c->layout]) return false;
    bool is_plain = in == mpi.in_place ? find_type(type) != NULL : are_plain(in_count, in_type, count, type);
    ringd_comm_t group = agree(c, comm, is_plain && are_usable(in, bytes, out, bytes * c->size, 1));
    if (in == mpi.in_place) in = out + c->rank * bytes;
    return group && finish(c, comm, RINGD(all_gather((void *)in, (void *)out, bytes, RINGD_UINT8, group, NULL)), status);
}

bool carry_all_to_all(struct comm *c, word comm, word in, int64_t in_count, word in_type, word out, int64_t count, word type, int *status) {
    uint64_t bytes = bytes_of(count, type), whole = bytes * c->size;
    if (whole < all_to_all_from[c->layout]) return false;
    ringd_comm_t group = agree(c, comm, in != mpi.in_place && are_plain(in_count, in_type, count, type) && are_usable(in, whole, out, whole, 1));
    return group && finish(c, comm, RINGD(all_to_all((void *)in, (void *)out, bytes, RINGD_UINT8, group, NULL)), status);
}
