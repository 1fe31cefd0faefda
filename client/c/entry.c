/* The exported functions. Each refuses a forked child, in which Go has no threads and would hang. */
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#include "_cgo_export.h"
#include "bridge.h"

extern char **environ;

static int is_forked_child;

static void note_fork(void) { is_forked_child = 1; }

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, note_fork); }

static void finalize(void) {
    if (!is_forked_child) goFinalize();
}

static void register_finalize(void) { atexit(finalize); }

static void finalize_at_exit(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, register_finalize);
}

/* For a process that is exiting already, perhaps with 0. */
void exit_with_failure(void) {
    fflush(NULL);
    _exit(1);
}

char **current_environ(void) { return environ; }

#define ENTER(call) return is_forked_child ? refuse_forked_child() : (call)
/* cgo cannot say const. */
#define OPTIONS ((ringd_options_t *)options)
#define COMM ((uintptr_t)comm)
#define REQUEST ((uintptr_t)request)
#define CALL(...) ENTER(goCall(&(struct call){.comm = COMM, .options = options, __VA_ARGS__}))

int ringd_api_version(void) { return RINGD_API_VERSION; }

ringd_status_t ringd_request_wait(ringd_request_t request, int64_t limit_ms) { ENTER(goWait(REQUEST, limit_ms)); }

ringd_status_t ringd_request_test(ringd_request_t request) { ENTER(goWait(REQUEST, 0)); }

ringd_status_t ringd_request_cancel(ringd_request_t request) { ENTER(goCancel(REQUEST)); }

ringd_status_t ringd_request_contributors(ringd_request_t request, int *ranks, size_t capacity, size_t *count) {
    ENTER(goRequestContributors(REQUEST, ranks, capacity, count));
}

ringd_status_t ringd_request_free(ringd_request_t request) { ENTER(goFreeRequest(REQUEST)); }

ringd_status_t ringd_get_identity(ringd_identity_t *identity) { ENTER(goIdentity(identity)); }

ringd_status_t ringd_pick_device(int local_rank, int device_count, const char *list, int *ordinal) {
    ENTER(goPickDevice(local_rank, device_count, (char *)list, ordinal));
}

ringd_status_t ringd_get_unique_id(ringd_unique_id_t *id) { ENTER(goUniqueID(id)); }

ringd_status_t ringd_connect(ringd_comm_t *comm, const ringd_config_t *config, const ringd_options_t *options) {
    if (is_forked_child) return refuse_forked_child();
    finalize_at_exit();
    return goConnect((uintptr_t *)comm, (ringd_config_t *)config, OPTIONS);
}

ringd_status_t ringd_comm_close(ringd_comm_t comm) { ENTER(goClose(COMM)); }

ringd_status_t ringd_comm_rank(ringd_comm_t comm, int *rank) { ENTER(goRank(COMM, rank)); }

ringd_status_t ringd_comm_size(ringd_comm_t comm, int *size) { ENTER(goSize(COMM, size)); }

ringd_status_t ringd_comm_is_elastic(ringd_comm_t comm, int *elastic) { ENTER(goIsElastic(COMM, elastic)); }

ringd_status_t ringd_comm_members(ringd_comm_t comm, int *ranks, size_t capacity, size_t *count) {
    ENTER(goMembers(COMM, ranks, capacity, count));
}

ringd_status_t ringd_comm_contributors(ringd_comm_t comm, int *ranks, size_t capacity, size_t *count) {
    ENTER(goContributors(COMM, ranks, capacity, count));
}

ringd_status_t ringd_comm_subgroup(ringd_comm_t comm, const int *ranks, size_t count, int64_t timeout_ms,
                                   ringd_comm_t *subgroup, const ringd_options_t *options) {
    ENTER(goSubgroup(COMM, (int *)ranks, count, timeout_ms, (uintptr_t *)subgroup, OPTIONS));
}

ringd_status_t ringd_comm_set_timeout(ringd_comm_t comm, int64_t timeout_ms) { ENTER(goSetTimeout(COMM, timeout_ms)); }

ringd_status_t ringd_comm_set_label(ringd_comm_t comm, const char *label) { ENTER(goSetLabel(COMM, (char *)label)); }

/* The private functions are for the Python package of the same release, and no part of the API. */
ringd_status_t ringd_private_adopt_python(const char *described) { ENTER(goAdoptPython((char *)described)); }

ringd_status_t ringd_private_serve_torch(ringd_comm_t comm, const char *replaced) { ENTER(goServeTorch(COMM, (char *)replaced)); }

ringd_status_t ringd_private_expire(ringd_request_t request) { ENTER(goExpire(REQUEST)); }

ringd_status_t ringd_private_timeout_ms(ringd_comm_t comm, int64_t *timeout) { ENTER(goTimeout(COMM, timeout)); }

ringd_status_t ringd_private_watch(ringd_comm_t comm, const char *backend) { ENTER(goWatch(COMM, (char *)backend)); }

/* With options, it waits for the comparison. */
ringd_status_t ringd_private_compare(int kind, size_t count, int dtype, int op, int root, int64_t tag, int fit, const size_t *in_counts,
                                     const size_t *out_counts, const char *site, ringd_comm_t comm, const ringd_options_t *options) {
    ENTER(goCompare(&(struct call){.kind = kind, .count = count, .dtype = dtype, .op = op, .root = root, .tag = tag, .fit = fit,
                                   .in_counts = in_counts, .out_counts = out_counts, .site = site, .comm = COMM, .options = options}));
}

ringd_status_t ringd_private_follow(ringd_comm_t comm, int backend, int *uncompared) { ENTER(goFollow(COMM, backend, uncompared)); }

ringd_status_t ringd_private_look_at_sum(int kind, size_t count, int dtype, int op, int root, const void *in, size_t bytes, ringd_comm_t comm) {
    ENTER(goLookAtSum(&(struct call){.kind = kind, .count = count, .dtype = dtype, .op = op, .root = root, .in = in, .comm = COMM}, bytes));
}

ringd_status_t ringd_private_note(ringd_comm_t comm, const char *note) { ENTER(goNote(COMM, (char *)note)); }

ringd_status_t ringd_private_stepped(ringd_comm_t comm) { ENTER(goStepped(COMM)); }

ringd_status_t ringd_private_check_watch(void) { ENTER(goCheckWatch()); }

void ringd_private_exit_if_mismatched(void) {
    if (!is_forked_child) goExitIfMismatched();
}

/* private.h declares these. */
ringd_status_t ringd_private_mpi_open(struct mpi_log *log, struct mpi_job *job) {
    if (is_forked_child) return refuse_forked_child();
    finalize_at_exit();
    return goMPIOpen(log, job);
}

ringd_status_t ringd_private_mpi_drain(void) { ENTER(goMPIDrain()); }

ringd_status_t ringd_private_mpi_explain(void) { ENTER(goMPIExplain()); }

ringd_status_t ringd_private_mpi_close(void) { ENTER(goMPIClose()); }

ringd_status_t ringd_private_stand_in(ringd_comm_t comm, const char *replaced) { ENTER(goStandIn(COMM, (char *)replaced)); }

/* It comes before each call that is carried for MPI. */
ringd_status_t ringd_private_check_group(ringd_comm_t comm) {
    move_handlers_to_signal_stack();
    ENTER(goCheckGroup(COMM));
}

ringd_status_t ringd_comm_abort(ringd_comm_t comm, const char *reason) { ENTER(goAbort(COMM, (char *)reason)); }

ringd_status_t ringd_comm_recover(ringd_comm_t comm, const ringd_options_t *options) { ENTER(goRecover(COMM, OPTIONS)); }

ringd_status_t ringd_comm_admit(ringd_comm_t comm, int *newcomers, size_t capacity, size_t *count,
                                const ringd_options_t *options) {
    ENTER(goAdmit(COMM, newcomers, capacity, count, OPTIONS));
}

ringd_status_t ringd_alloc(ringd_comm_t comm, size_t bytes, void **memory) { ENTER(goAlloc(COMM, bytes, (uintptr_t *)memory)); }

ringd_status_t ringd_free(void *memory) { ENTER(goFree((uintptr_t)memory)); }

ringd_status_t ringd_barrier(ringd_comm_t comm, const ringd_options_t *options) { CALL(.kind = CALL_BARRIER); }

ringd_status_t ringd_all_reduce(const void *in, void *out, size_t count, ringd_dtype_t dtype, ringd_op_t op,
                                ringd_comm_t comm, const ringd_options_t *options) {
    CALL(.kind = CALL_ALL_REDUCE, .in = in, .out = out, .count = count, .dtype = dtype, .op = op);
}

ringd_status_t ringd_broadcast(void *data, size_t count, ringd_dtype_t dtype, int root, ringd_comm_t comm,
                               const ringd_options_t *options) {
    CALL(.kind = CALL_BROADCAST, .in = data, .out = data, .count = count, .dtype = dtype, .root = root);
}

ringd_status_t ringd_reduce(const void *in, void *out, size_t count, ringd_dtype_t dtype, ringd_op_t op, int root,
                            ringd_comm_t comm, const ringd_options_t *options) {
    CALL(.kind = CALL_REDUCE, .in = in, .out = out, .count = count, .dtype = dtype, .op = op, .root = root);
}

ringd_status_t ringd_all_gather(const void *in, void *out, size_t count, ringd_dtype_t dtype, ringd_comm_t comm,
                                const ringd_options_t *options) {
    CALL(.kind = CALL_ALL_GATHER, .in = in, .out = out, .count = count, .dtype = dtype);
}

ringd_status_t ringd_reduce_scatter(const void *in, void *out, size_t count, ringd_dtype_t dtype, ringd_op_t op,
                                    ringd_comm_t comm, const ringd_options_t *options) {
    CALL(.kind = CALL_REDUCE_SCATTER, .in = in, .out = out, .count = count, .dtype = dtype, .op = op);
}

ringd_status_t ringd_gather(const void *in, void *out, size_t count, ringd_dtype_t dtype, int root, ringd_comm_t comm,
                            const ringd_options_t *options) {
    CALL(.kind = CALL_GATHER, .in = in, .out = out, .count = count, .dtype = dtype, .root = root);
}

ringd_status_t ringd_scatter(const void *in, void *out, size_t count, ringd_dtype_t dtype, int root, ringd_comm_t comm,
                             const ringd_options_t *options) {
    CALL(.kind = CALL_SCATTER, .in = in, .out = out, .count = count, .dtype = dtype, .root = root);
}

ringd_status_t ringd_all_to_all(const void *in, void *out, size_t count, ringd_dtype_t dtype, ringd_comm_t comm,
                                const ringd_options_t *options) {
    CALL(.kind = CALL_ALL_TO_ALL, .in = in, .out = out, .count = count, .dtype = dtype);
}

ringd_status_t ringd_all_to_all_v(const void *in, const size_t *in_counts, void *out, const size_t *out_counts,
                                  ringd_dtype_t dtype, ringd_comm_t comm, const ringd_options_t *options) {
    CALL(.kind = CALL_ALL_TO_ALL_V, .in = in, .in_counts = in_counts, .out = out, .out_counts = out_counts, .dtype = dtype);
}

ringd_status_t ringd_send(const void *data, size_t count, ringd_dtype_t dtype, int to, int64_t tag, ringd_comm_t comm,
                          const ringd_options_t *options) {
    CALL(.kind = CALL_SEND, .in = data, .count = count, .dtype = dtype, .root = to, .tag = tag);
}

ringd_status_t ringd_recv(void *data, size_t count, ringd_dtype_t dtype, int from, int64_t tag, int *sender,
                          ringd_comm_t comm, const ringd_options_t *options) {
    CALL(.kind = CALL_RECV, .out = data, .count = count, .dtype = dtype, .root = from, .tag = tag, .sender = sender);
}
