/* The constants and the calls that XLA's collectives use. A handle is a pointer, and means what this file likes. */
#include <stdio.h>
#include <string.h>

#include "trampoline.h"

EXPORT const int mpiwrapper_version_major = 2, mpiwrapper_version_minor = 10, mpiwrapper_version_patch = 0;
EXPORT const int mpiabi_version_major = 2, mpiabi_version_minor = 10, mpiabi_version_patch = 0;
EXPORT void mpiwrapper_export_fortran_constants_(void) {}
EXPORT int MPIXABI_Query_cuda_support(void) { return 0; }
EXPORT int MPIXABI_Query_hip_support(void) { return 0; }
EXPORT int MPIXABI_Query_ze_support(void) { return 0; }

/* ---- Errors ---- */

enum { MOST_ERROR_BYTES = 1024 };

static __thread char error[MOST_ERROR_BYTES];

int refuse(const char *why) {
    snprintf(error, sizeof error, "ringd: %s", why);
    return 1;
}

int check(ringd_status_t status) { return status == RINGD_SUCCESS ? 0 : refuse(ringd.last_error()->message); }

EXPORT int MPIABI_Error_string(int code, char *text, int *length) { return *length = strlen(strcpy(text, error)), 0; }

EXPORT int MPIABI_Init_thread(int *argc, char ***argv, int required, int *provided) { return *provided = required, 0; }

EXPORT int MPIABI_Finalize(void) { return 0; }

/* ---- Types and ops ---- */

typedef void fold(void *into, const void *from, size_t count, ringd_op_t op);

#define FOLD(name, type, combined) \
    static void name(void *into, const void *from, size_t count, ringd_op_t op) { \
        for (size_t i = 0; i < count; i++) { \
            type a = ((type *)into)[i], b = ((const type *)from)[i]; \
            ((type *)into)[i] = combined; \
        } \
    }
FOLD(order_uint16, uint16_t, (op == RINGD_MIN) == (a < b) ? a : b)
FOLD(order_uint32, uint32_t, (op == RINGD_MIN) == (a < b) ? a : b)
FOLD(order_uint64, uint64_t, (op == RINGD_MIN) == (a < b) ? a : b)
FOLD(multiply_complex64, float _Complex, a * b)
FOLD(multiply_complex128, double _Complex, a * b)

/* An element is parts of ringd's. Where ringd's arithmetic does not fit some ops, fold has them. */
struct type {
    ringd_dtype_t dtype;
    size_t bytes, parts;
    fold *fold;
};

#define TYPE(name, ...) EXPORT const struct type *const MPIABI_##name = &(struct type){__VA_ARGS__};
TYPE(BYTE, RINGD_UINT8, 1, 1)
TYPE(INT8_T, RINGD_INT8, 1, 1)
TYPE(UINT8_T, RINGD_UINT8, 1, 1)
TYPE(INT16_T, RINGD_INT16, 2, 1)
TYPE(UINT16_T, RINGD_INT16, 2, 1, order_uint16)
TYPE(INT32_T, RINGD_INT32, 4, 1)
TYPE(UINT32_T, RINGD_INT32, 4, 1, order_uint32)
TYPE(INT64_T, RINGD_INT64, 8, 1)
TYPE(UINT64_T, RINGD_INT64, 8, 1, order_uint64)
TYPE(FLOAT, RINGD_FLOAT32, 4, 1)
TYPE(DOUBLE, RINGD_FLOAT64, 8, 1)
TYPE(C_COMPLEX, RINGD_FLOAT32, 8, 2, multiply_complex64)
TYPE(C_DOUBLE_COMPLEX, RINGD_FLOAT64, 16, 2, multiply_complex128)

EXPORT const uintptr_t MPIABI_SUM = RINGD_SUM, MPIABI_PROD = RINGD_PROD, MPIABI_MIN = RINGD_MIN, MPIABI_MAX = RINGD_MAX;

static bool needs_fold(const struct type *type, ringd_op_t op) { return type->fold && (type->parts > 1 ? op == RINGD_PROD : op >= RINGD_MIN); }

/* Reduces count elements by gathering them, a part at a time. Only some ranks may want the result: the others give no out. */
static int gather_and_fold(const char *in, char *out, size_t count, const struct type *type, ringd_op_t op, const struct clique *clique) {
    enum { ROOM = 4 << 20 };
    size_t most = ROOM / type->bytes / clique->size ?: 1;
    char *all = malloc(most * type->bytes * clique->size);
    int status = all ? 0 : refuse("no memory is left");
    for (size_t done = 0; done < count && !status; done += most) {
        size_t some = count - done < most ? count - done : most, bytes = some * type->bytes;
        status = check(ringd.all_gather(in + done * type->bytes, all, bytes, RINGD_UINT8, clique->group, NULL));
        for (int rank = 1; out && rank < clique->size; rank++) type->fold(all, all + rank * bytes, some, op);
        if (out && !status) memcpy(out + done * type->bytes, all, bytes);
    }
    free(all);
    return status;
}

/* ---- Collectives ----
 * XLA cuts its counts down to an int, so they are read as unsigned. The plugin splits a call with a larger one. */

EXPORT int MPIABI_Allreduce(const void *in, void *out, unsigned count, const struct type *type, ringd_op_t op, const struct clique *clique) {
    if (check_clique(clique)) return 1;
    if (needs_fold(type, op)) return gather_and_fold(in, out, count, type, op, clique);
    return check(ringd.all_reduce(in, out, count * type->parts, type->dtype, op, clique->group, NULL));
}

EXPORT int MPIABI_Allgather(const void *in, unsigned count, const struct type *type, void *out, unsigned same_count, const struct type *same_type,
                            const struct clique *clique) {
    return check_clique(clique) ?: check(ringd.all_gather(in, out, count * type->parts, type->dtype, clique->group, NULL));
}

/* XLA's counts are all equal. */
EXPORT int MPIABI_Reduce_scatter(const char *in, char *out, const unsigned *counts, const struct type *type, ringd_op_t op, const struct clique *clique) {
    int status = check_clique(clique);
    size_t count = counts[0];
    if (!needs_fold(type, op)) return status ?: check(ringd.reduce_scatter(in, out, count * type->parts, type->dtype, op, clique->group, NULL));
    for (int rank = 0; !status && rank < clique->size; rank++) {
        status = gather_and_fold(in + rank * count * type->bytes, rank == clique->rank ? out : NULL, count, type, op, clique);
    }
    return status;
}

/* ---- Sends and receives of bytes, from which XLA makes ppermute and all_to_all ---- */

/* A call that is under way has no error yet. */
static int check_start(ringd_status_t status) { return status == RINGD_IN_PROGRESS ? 0 : check(status); }

EXPORT int MPIABI_Isend(const void *data, unsigned bytes, const struct type *byte, int to, int tag, const struct clique *clique, ringd_request_t *request) {
    ringd_options_t options = RINGD_OPTIONS_INIT;
    options.request = request;
    return check_clique(clique) ?: check_start(ringd.send(data, bytes, RINGD_UINT8, to, tag, clique->group, &options));
}

EXPORT int MPIABI_Irecv(void *data, unsigned bytes, const struct type *byte, int from, int tag, const struct clique *clique, ringd_request_t *request) {
    ringd_options_t options = RINGD_OPTIONS_INIT;
    options.request = request;
    return check_clique(clique) ?: check_start(ringd.recv(data, bytes, RINGD_UINT8, from, tag, NULL, clique->group, &options));
}

EXPORT int MPIABI_Wait(ringd_request_t *request, void *ignored) {
    int status = check(ringd.request_wait(*request, RINGD_FOREVER));
    ringd.request_free(*request);
    return status;
}

EXPORT int MPIABI_Sendrecv(const void *in, unsigned in_bytes, const struct type *byte, int to, int send_tag, void *out, unsigned bytes,
                           const struct type *same, int from, int tag, const struct clique *clique, void *ignored) {
    ringd_request_t receive;
    if (MPIABI_Irecv(out, bytes, byte, from, tag, clique, &receive)) return 1;
    if (!check(ringd.send(in, in_bytes, RINGD_UINT8, to, send_tag, clique->group, NULL))) return MPIABI_Wait(&receive, NULL);
    ringd.request_free(receive);
    return 1;
}
