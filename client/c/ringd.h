/* ringd: collective communication for the ranks of a Slurm or MPI job.
 *
 * All ranks make the same collectives in the same order. A call that cannot finish returns
 * RINGD_ERROR_FAULT on every rank, and so do all later calls, until ringd_comm_recover.
 * Any thread may call any function. A forked child may not: it gets RINGD_ERROR_FORKED.
 *
 * A signal handler may run while its thread is inside the library. Install it with SA_ONSTACK, and if it needs more
 * than 16 KiB of stack, give the thread one with sigaltstack before its first call.
 *
 * Later releases only add functions, enum values, and fields at the end of a struct. A struct that the
 * caller owns starts with its size, which the RINGD_*_INIT macros set; all other fields default to zero.
 */
#ifndef RINGD_H
#define RINGD_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Grows with each release that adds to this file. */
#define RINGD_API_VERSION 3

typedef struct ringd_comm *ringd_comm_t;
typedef struct ringd_request *ringd_request_t;

/* ---- Errors ---- */

typedef enum {
    RINGD_SUCCESS = 0,
    RINGD_IN_PROGRESS = 1,    /* no error: the request has not ended yet */
    RINGD_ERROR_INVALID = 2,  /* refused on this rank alone; the call never started, and the group goes on */
    RINGD_ERROR_FAULT = 3,    /* the group has failed */
    RINGD_ERROR_CLOSED = 4,   /* this rank has left the group */
    RINGD_ERROR_FORKED = 5,   /* called in a forked child */
    RINGD_ERROR_SYSTEM = 6,   /* start-up, a setting or the operating system */
    RINGD_ERROR_INTERNAL = 7, /* a bug in ringd */
} ringd_status_t;

typedef enum {
    RINGD_CAUSE_NONE = 0,
    RINGD_CAUSE_MISMATCH = 1,    /* ranks disagreed about a call; no buffer was written */
    RINGD_CAUSE_RANK_LOST = 2,   /* a trainer died, froze or left */
    RINGD_CAUSE_NODE_LOST = 3,   /* a daemon died or froze, or its node went silent */
    RINGD_CAUSE_LINK_BROKEN = 4, /* between two daemons that both live */
    RINGD_CAUSE_ABORTED = 5,
    RINGD_CAUSE_TIMEOUT = 6,
    RINGD_CAUSE_CANCELED = 7,
    RINGD_CAUSE_REGROUP = 8,  /* another rank called ringd_comm_recover */
    RINGD_CAUSE_EXCLUDED = 9, /* this rank was given up for dead, or too few others are left */
    RINGD_CAUSE_CORRUPT = 10, /* some process overwrote the group's shared memory */
    RINGD_CAUSE_DEVICE = 11,  /* a GPU operation failed */
    RINGD_CAUSE_EXHAUSTED = 12, /* a rank or a daemon ran out of descriptors, threads, address space or memory */
} ringd_cause_t;

/* The library owns it. No string is NULL. The fields after the message describe a fault. */
typedef struct {
    ringd_status_t status;
    const char *message;
    ringd_cause_t cause;
    const char *cause_name; /* such as "rank-lost" */
    const int *ranks;       /* who is at fault, by the ranks that they were launched with */
    size_t rank_count;
    const char *host;   /* where the first of them runs */
    const char *reason; /* what was passed to ringd_comm_abort */
} ringd_error_t;

/* Describes this thread's last failed call, and is valid until its next one. Never NULL. */
const ringd_error_t *ringd_last_error(void);
const char *ringd_status_string(ringd_status_t status);
/* The RINGD_API_VERSION of the library that is loaded. */
int ringd_api_version(void);

/* ---- How a call runs ---- */

typedef enum { RINGD_MEMORY_HOST = 0, RINGD_MEMORY_CUDA = 1 } ringd_memory_t;

/* A sum or average of float32, float16 or bfloat16 can cross the network rounded. All ranks must ask for the same.
 * Calls that do no arithmetic ignore it. */
typedef enum { RINGD_COMPRESS_NONE = 0, RINGD_COMPRESS_BF16 = 1, RINGD_COMPRESS_INT8 = 2 } ringd_compress_t;

/* The last argument of each call that waits for other ranks. NULL means blocking, on host memory. */
typedef struct {
    size_t struct_size;
    /* If set, the call may return RINGD_IN_PROGRESS and store a request here; with any other status it stores
     * NULL. The buffers and results are then the library's until a wait or test has seen the request end. */
    ringd_request_t *request;
    /* With a request: how long this thread works on the call before it leaves it to the background.
     * With 0, the call returns RINGD_IN_PROGRESS or an error, never RINGD_SUCCESS. */
    int64_t patience_ms;
    /* A deadline for this call, where that is to be shorter than the group's. */
    int64_t timeout_ms;
    ringd_memory_t memory;
    /* With CUDA memory: the cudaStream_t or CUstream that the call is ordered on. */
    void *stream;
    /* Is added to patience_ms. */
    int64_t patience_us;
    /* If set, each "whole" buffer, and each of ringd_all_to_all_v's, is given as an array with a pointer to each
     * member's piece. The array is in host memory, and is read before the function returns. */
    int listed;
    /* If set, where the program makes this collective, such as "train.c:42". A mismatch shows it. */
    const char *site;
    ringd_compress_t compress;
    /* With RINGD_COMPRESS_INT8: a number of its own for each buffer that comes again, whose rounding errors are then
     * added to its next sum. 0 keeps no errors, and numbers that are 65536 apart displace each other. */
    uint32_t buffer_id;
} ringd_options_t;
#define RINGD_OPTIONS_INIT {sizeof(ringd_options_t), NULL, 0, 0, RINGD_MEMORY_HOST, NULL, 0, 0, NULL, RINGD_COMPRESS_NONE, 0}

#define RINGD_FOREVER (-1)

/* Returns the call's status, or RINGD_IN_PROGRESS once the limit has passed. It may be repeated. */
ringd_status_t ringd_request_wait(ringd_request_t request, int64_t limit_ms);
ringd_status_t ringd_request_test(ringd_request_t request);
/* Makes a pending call end soon. That fails the group on all ranks, with RINGD_CAUSE_CANCELED. */
ringd_status_t ringd_request_cancel(ringd_request_t request);
/* Who took part in an elastic group's collective that has succeeded; otherwise nobody. See ringd_comm_members. */
ringd_status_t ringd_request_contributors(ringd_request_t request, int *ranks, size_t capacity, size_t *count);
/* Releases a request, or does nothing with NULL. One that is pending is canceled and waited for. */
ringd_status_t ringd_request_free(ringd_request_t request);

/* ---- Groups ---- */

typedef struct {
    size_t struct_size;
    int rank, size;            /* size is 0 where the launcher tells it only at ringd_connect */
    int local_rank, local_size; /* -1 and 0 where unknown */
    char launcher[32];         /* as `ringd env` names it; "none" for a process on its own */
} ringd_identity_t;
#define RINGD_IDENTITY_INIT {sizeof(ringd_identity_t), 0, 0, 0, 0, {0}}

/* Reads the launcher's variables, and talks to nobody. */
ringd_status_t ringd_get_identity(ringd_identity_t *identity);
/* Gives this rank's GPU, or -1, without calling CUDA. A local_rank of -1 means the launcher's. device_count is
 * what CUDA reports, or -1. list holds the GPUs to hand out, such as "1,3"; NULL means RINGD_DEVICES, or all. */
ringd_status_t ringd_pick_device(int local_rank, int device_count, const char *list, int *ordinal);

#define RINGD_UNIQUE_ID_BYTES 512
/* One printable word. It holds the job's secret. */
typedef struct {
    char text[RINGD_UNIQUE_ID_BYTES];
} ringd_unique_id_t;

/* Makes the id of a job that states its own ranks. One of them must run on this host. */
ringd_status_t ringd_get_unique_id(ringd_unique_id_t *id);

/* Overrides the launcher and the RINGD_* variables. */
typedef struct {
    size_t struct_size;
    const ringd_unique_id_t *unique_id;
    int rank, size; /* only beside a unique id */
    int local_size; /* ranks on this node, if known: a job that fits on one opens no network port */
    int min_ranks;  /* makes the group elastic: it goes on while this many ranks are left */
    int64_t timeout_ms, start_timeout_ms;
    int round_once; /* carries sums of half types between nodes as float32 */
} ringd_config_t;
#define RINGD_CONFIG_INIT {sizeof(ringd_config_t), NULL, 0, 0, 0, 0, 0, 0, 0}

/* Joins the job, and ends when all its ranks have. It starts this node's daemon if there is none. config may be NULL. */
ringd_status_t ringd_connect(ringd_comm_t *comm, const ringd_config_t *config, const ringd_options_t *options);
/* Leaves the group without waiting for anyone, and releases the handle. It does nothing with NULL. */
ringd_status_t ringd_comm_close(ringd_comm_t comm);

ringd_status_t ringd_comm_rank(ringd_comm_t comm, int *rank);
/* In an elastic group the size includes the ranks that are missing. */
ringd_status_t ringd_comm_size(ringd_comm_t comm, int *size);
ringd_status_t ringd_comm_is_elastic(ringd_comm_t comm, int *elastic);
/* Lists the ranks that are present, by the ranks that they were launched with. It sets *count, and fills in
 * as many as fit. A capacity of the group's size is always enough. */
ringd_status_t ringd_comm_members(ringd_comm_t comm, int *ranks, size_t capacity, size_t *count);
/* What the members were for the last collective that succeeded. */
ringd_status_t ringd_comm_contributors(ringd_comm_t comm, int *ranks, size_t capacity, size_t *count);

/* Makes a group of the listed ranks, numbered in that order. Only they call it, with the same list. It has faults
 * of its own, and must be closed by itself. timeout_ms is its calls' deadline; 0 means the parent's. */
ringd_status_t ringd_comm_subgroup(ringd_comm_t comm, const int *ranks, size_t count, int64_t timeout_ms,
                                   ringd_comm_t *subgroup, const ringd_options_t *options);
/* Changes how long this rank's calls wait for the others, those that are pending too. */
ringd_status_t ringd_comm_set_timeout(ringd_comm_t comm, int64_t timeout_ms);
/* Gives the group a name in `ringd status` and in messages. Its last 256 bytes are kept. */
ringd_status_t ringd_comm_set_label(ringd_comm_t comm, const char *label);
/* Fails the pending and later calls of all ranks, with a fault that names this rank and the reason. */
ringd_status_t ringd_comm_abort(ringd_comm_t comm, const char *reason);
/* Makes the handle work again, once all ranks that are left have called it. Their ranks are dense again, unless
 * the group is elastic. If it fails, only ringd_comm_close is left. */
ringd_status_t ringd_comm_recover(ringd_comm_t comm, const ringd_options_t *options);
/* Lets restarted ranks into an elastic group, and lists them. All ranks call it at the top of each step; it is a
 * newcomer's first call. In other groups it does nothing. */
ringd_status_t ringd_comm_admit(ringd_comm_t comm, int *newcomers, size_t capacity, size_t *count,
                                const ringd_options_t *options);

/* Gives zeroed memory that the node's other ranks read in place, which saves a reduction one copy. */
ringd_status_t ringd_alloc(ringd_comm_t comm, size_t bytes, void **memory);
/* Releases it, also after ringd_comm_close. No call may be using it. It does nothing with NULL. */
ringd_status_t ringd_free(void *memory);

/* ---- Collectives ----
 * Counts are in elements. A "whole" buffer holds count elements for each member, in rank order. */

typedef enum {
    RINGD_FLOAT32 = 1,
    RINGD_FLOAT64 = 2,
    RINGD_FLOAT16 = 3,
    RINGD_BFLOAT16 = 4,
    RINGD_INT8 = 5,
    RINGD_UINT8 = 6,
    RINGD_INT16 = 7,
    RINGD_INT32 = 8,
    RINGD_INT64 = 9,
} ringd_dtype_t;

/* Integers wrap round. MIN and MAX pass on a NaN. AND, OR and XOR are bitwise, for integers only. */
typedef enum {
    RINGD_SUM = 1,
    RINGD_PROD = 2,
    RINGD_MIN = 3,
    RINGD_MAX = 4,
    RINGD_AVG = 5,
    RINGD_AND = 6,
    RINGD_OR = 7,
    RINGD_XOR = 8,
} ringd_op_t;

ringd_status_t ringd_barrier(ringd_comm_t comm, const ringd_options_t *options);
/* out may be in. Every rank gets the same bits, on every run. */
ringd_status_t ringd_all_reduce(const void *in, void *out, size_t count, ringd_dtype_t dtype, ringd_op_t op,
                                ringd_comm_t comm, const ringd_options_t *options);
ringd_status_t ringd_broadcast(void *data, size_t count, ringd_dtype_t dtype, int root, ringd_comm_t comm,
                               const ringd_options_t *options);
/* Only the root uses out, which may be in. */
ringd_status_t ringd_reduce(const void *in, void *out, size_t count, ringd_dtype_t dtype, ringd_op_t op, int root,
                            ringd_comm_t comm, const ringd_options_t *options);
/* out is whole. in may be this rank's piece of it. */
ringd_status_t ringd_all_gather(const void *in, void *out, size_t count, ringd_dtype_t dtype, ringd_comm_t comm,
                                const ringd_options_t *options);
/* in is whole. out may be this rank's piece of it. */
ringd_status_t ringd_reduce_scatter(const void *in, void *out, size_t count, ringd_dtype_t dtype, ringd_op_t op,
                                    ringd_comm_t comm, const ringd_options_t *options);
/* Only the root uses out, which is whole. */
ringd_status_t ringd_gather(const void *in, void *out, size_t count, ringd_dtype_t dtype, int root, ringd_comm_t comm,
                            const ringd_options_t *options);
/* Only the root uses in, which is whole. */
ringd_status_t ringd_scatter(const void *in, void *out, size_t count, ringd_dtype_t dtype, int root, ringd_comm_t comm,
                             const ringd_options_t *options);
/* Both are whole. The n-th piece of in goes to member n, and the n-th piece of out comes from it. */
ringd_status_t ringd_all_to_all(const void *in, void *out, size_t count, ringd_dtype_t dtype, ringd_comm_t comm,
                                const ringd_options_t *options);
/* The same, with a count for each member's piece. The pieces lie end to end. */
ringd_status_t ringd_all_to_all_v(const void *in, const size_t *in_counts, void *out, const size_t *out_counts,
                                  ringd_dtype_t dtype, ringd_comm_t comm, const ringd_options_t *options);

#define RINGD_ANY_RANK (-1)

/* Ends once the peer has received it. Messages with one tag arrive in order. */
ringd_status_t ringd_send(const void *data, size_t count, ringd_dtype_t dtype, int to, int64_t tag, ringd_comm_t comm,
                          const ringd_options_t *options);
/* Takes a message of exactly this type and length. from may be RINGD_ANY_RANK, and sender NULL. */
ringd_status_t ringd_recv(void *data, size_t count, ringd_dtype_t dtype, int from, int64_t tag, int *sender,
                          ringd_comm_t comm, const ringd_options_t *options);

#ifdef __cplusplus
}
#endif

#endif
