/* Runs as three ranks, and tries the whole of ringd.h. */
#define _GNU_SOURCE
#include <pthread.h>
#include <ringd.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SIZE = 3 };
static ringd_comm_t comm;
static int rank;

#define EXPECT(condition) expect(condition, __LINE__, #condition)
#define OK(call) EXPECT((call) == RINGD_SUCCESS)
#define REFUSED(call, text) EXPECT((call) == RINGD_ERROR_INVALID && strstr(ringd_last_error()->message, text))
#define HOLDS(array, ...) EXPECT(memcmp(array, (int32_t[]){__VA_ARGS__}, sizeof((int32_t[]){__VA_ARGS__})) == 0)

static void expect(int holds, int line, const char *text) {
    if (!holds) {
        fprintf(stderr, "rank %d, line %d: %s\nlast error: %s\n", rank, line, text, ringd_last_error()->message);
        exit(1);
    }
}

static ringd_options_t in_background(ringd_request_t *request) {
    ringd_options_t options = RINGD_OPTIONS_INIT;
    options.request = request;
    return options;
}

static void collectives(void) {
    int32_t in[SIZE] = {10 * rank, 10 * rank + 1, 10 * rank + 2}, out[2 * SIZE] = {0};
    int is_root = rank == 2, sender = -1;
    OK(ringd_all_reduce(in, out, SIZE, RINGD_INT32, RINGD_SUM, comm, NULL));
    HOLDS(out, 30, 33, 36);
    OK(ringd_reduce(in, is_root ? out : NULL, SIZE, RINGD_INT32, RINGD_MAX, 2, comm, NULL));
    OK(ringd_broadcast(out, SIZE, RINGD_INT32, 2, comm, NULL));
    HOLDS(out, 20, 21, 22);
    OK(ringd_all_gather(in, out, 1, RINGD_INT32, comm, NULL));
    HOLDS(out, 0, 10, 20);
    OK(ringd_reduce_scatter(in, out, 1, RINGD_INT32, RINGD_AVG, comm, NULL));
    HOLDS(out, 10 + rank);
    OK(ringd_gather(in + 1, is_root ? out : NULL, 1, RINGD_INT32, 2, comm, NULL));
    if (is_root) HOLDS(out, 1, 11, 21);
    OK(ringd_scatter(is_root ? in : NULL, out, 1, RINGD_INT32, 2, comm, NULL));
    HOLDS(out, 20 + rank);
    OK(ringd_all_to_all(in, out, 1, RINGD_INT32, comm, NULL));
    HOLDS(out, rank, 10 + rank, 20 + rank);
    size_t sent[SIZE] = {0, 1, 2}, taken[SIZE] = {rank, rank, rank};
    OK(ringd_all_to_all_v(in, sent, rank ? out : NULL, taken, RINGD_INT32, comm, NULL));
    if (rank == 2) HOLDS(out, 1, 2, 11, 12, 21, 22);
    if (rank == 2) OK(ringd_send(in, SIZE, RINGD_INT32, 0, 7, comm, NULL));
    if (rank == 0) {
        OK(ringd_recv(out, SIZE, RINGD_INT32, RINGD_ANY_RANK, 7, &sender, comm, NULL));
        HOLDS(out, 20, 21, 22);
        EXPECT(sender == 2);
    }
    OK(ringd_all_reduce(NULL, NULL, 0, RINGD_FLOAT16, RINGD_SUM, comm, NULL));
}

static void listed_pieces(void) {
    int32_t mine = rank, sent[SIZE] = {10 * rank, 10 * rank + 1, 10 * rank + 2}, taken[SIZE] = {0};
    /* Backwards, so that no list is one buffer by chance. */
    void *inputs[SIZE] = {sent + 2, sent + 1, sent}, *outputs[SIZE] = {taken + 2, taken + 1, taken};
    size_t ones[SIZE] = {1, 1, 1};
    ringd_options_t listed = RINGD_OPTIONS_INIT;
    listed.listed = 1;
    OK(ringd_all_gather(&mine, outputs, 1, RINGD_INT32, comm, &listed));
    HOLDS(taken, 2, 1, 0);
    OK(ringd_reduce_scatter(inputs, &mine, 1, RINGD_INT32, RINGD_SUM, comm, &listed));
    EXPECT(mine == 30 + SIZE * (2 - rank));
    OK(ringd_scatter(rank == 1 ? inputs : NULL, &mine, 1, RINGD_INT32, 1, comm, &listed));
    EXPECT(mine == 12 - rank);
    OK(ringd_gather(&mine, rank == 2 ? outputs : NULL, 1, RINGD_INT32, 2, comm, &listed));
    if (rank == 2) HOLDS(taken, 10, 11, 12);
    OK(ringd_all_to_all_v(inputs, ones, outputs, ones, RINGD_INT32, comm, &listed));
    HOLDS(taken, 22 - rank, 12 - rank, 2 - rank);
    REFUSED(ringd_all_to_all(inputs, inputs, 1, RINGD_INT32, comm, &listed), "overlap");
    REFUSED(ringd_all_gather(outputs[(rank + 1) % SIZE], outputs, 1, RINGD_INT32, comm, &listed), "overlap");
    REFUSED(ringd_all_gather(&mine, NULL, 1, RINGD_INT32, comm, &listed), "NULL");
    REFUSED(ringd_all_gather(&mine, (void *[SIZE]){taken}, 1, RINGD_INT32, comm, &listed), "NULL");
}

static void groups(void) {
    int members[2] = {-1, -1}, elastic = -1;
    size_t count = 9;
    OK(ringd_comm_is_elastic(comm, &elastic));
    OK(ringd_comm_admit(comm, NULL, 0, &count, NULL));
    EXPECT(elastic == 0 && count == 0);
    OK(ringd_comm_contributors(comm, members, 1, &count));
    EXPECT(count == SIZE && members[0] == 0 && members[1] == -1);
    if (rank == 1) return;
    ringd_comm_t pair;
    OK(ringd_comm_subgroup(comm, (int[]){2, 0}, 2, 0, &pair, NULL));
    OK(ringd_comm_members(pair, members, 2, &count));
    HOLDS(members, 2, 0);
    OK(ringd_barrier(pair, NULL));
    OK(ringd_comm_close(pair));
    REFUSED(ringd_barrier(pair, NULL), "released");
    REFUSED(ringd_comm_close(pair), "released");
}

static void *fail_on_another_thread(void *unused) {
    EXPECT(ringd_last_error()->status == RINGD_SUCCESS);
    REFUSED(ringd_comm_rank(comm, NULL), "NULL");
    return unused;
}

static void refusals(void) {
    int32_t data[2] = {0};
    REFUSED(ringd_barrier(NULL, NULL), "communicator");
    REFUSED(ringd_request_test((ringd_request_t)comm), "request");
    REFUSED(ringd_free(data), "shared buffer");
    REFUSED(ringd_broadcast(NULL, 1, RINGD_INT32, 0, comm, NULL), "NULL");
    REFUSED(ringd_broadcast((char *)data + 1, 1, RINGD_INT32, 0, comm, NULL), "aligned");
    REFUSED(ringd_broadcast(data, SIZE_MAX, RINGD_INT32, 0, comm, NULL), "more than memory");
    REFUSED(ringd_broadcast(data, 1, (ringd_dtype_t)257, 0, comm, NULL), "257");
    REFUSED(ringd_broadcast(data, 1, RINGD_INT32, SIZE, comm, NULL), "no rank 3");
    REFUSED(ringd_all_reduce(data, data, 1, RINGD_INT32, (ringd_op_t)0, comm, NULL), "ringd_op_t");
    REFUSED(ringd_all_to_all_v(data, (size_t[]){SIZE_MAX, 1, 1}, data, NULL, RINGD_INT32, comm, NULL), "more than memory");

    ringd_comm_t subgroup;
    ringd_request_t stale = (ringd_request_t)data;
    ringd_options_t background = in_background(&stale);
    EXPECT(ringd_comm_subgroup(comm, NULL, 1, 0, &subgroup, &background) == RINGD_ERROR_INVALID && stale == NULL);

    REFUSED(ringd_barrier(comm, &(ringd_options_t){0}), "struct_size is 0");
    pthread_t thread;
    EXPECT(pthread_create(&thread, NULL, fail_on_another_thread, NULL) == 0 && pthread_join(thread, NULL) == 0);
    EXPECT(strstr(ringd_last_error()->message, "struct_size") != NULL);

    ringd_options_t on_gpu = RINGD_OPTIONS_INIT;
    on_gpu.memory = RINGD_MEMORY_CUDA;
    REFUSED(ringd_broadcast(data, 1, RINGD_INT32, 0, comm, &on_gpu), "GPU");
}

static void structs_of_other_releases(void) {
    ringd_options_t earlier = {.struct_size = offsetof(ringd_options_t, memory), .memory = (ringd_memory_t)99};
    OK(ringd_barrier(comm, &earlier));
    struct {
        ringd_options_t options;
        int64_t added;
    } later = {{.struct_size = sizeof later}, 0};
    OK(ringd_barrier(comm, &later.options));
    later.added = 1;
    REFUSED(ringd_barrier(comm, &later.options), "does not know");
}

static const ringd_error_t *expect_cause(ringd_status_t status, ringd_cause_t cause) {
    const ringd_error_t *error = ringd_last_error();
    EXPECT(status == RINGD_ERROR_FAULT && error->status == status && error->cause == cause);
    return error;
}

static void expect_fault(ringd_status_t status, ringd_cause_t cause, int culprit, const char *host) {
    const ringd_error_t *error = expect_cause(status, cause);
    EXPECT(error->rank_count == 1 && error->ranks[0] == culprit && strcmp(error->host, host) == 0);
}

static void requests_and_faults(void) {
    int32_t data = 0;
    ringd_request_t request;
    ringd_options_t options = in_background(&request);
    options.patience_ms = 5;
    EXPECT(ringd_recv(&data, 1, RINGD_INT32, (rank + 1) % SIZE, 0, NULL, comm, &options) == RINGD_IN_PROGRESS);
    EXPECT(ringd_request_test(request) == RINGD_IN_PROGRESS && ringd_request_wait(request, 5) == RINGD_IN_PROGRESS);
    OK(ringd_barrier(comm, NULL));
    if (rank == 2) OK(ringd_request_cancel(request));
    expect_fault(ringd_request_wait(request, RINGD_FOREVER), RINGD_CAUSE_CANCELED, 2, "local1");
    OK(ringd_request_free(request));
    REFUSED(ringd_request_free(request), "released");
    OK(ringd_comm_recover(comm, NULL));

    if (rank == 1) OK(ringd_comm_abort(comm, "bad batch"));
    expect_fault(ringd_barrier(comm, NULL), RINGD_CAUSE_ABORTED, 1, "local0");
    EXPECT(strcmp(ringd_last_error()->reason, "bad batch") == 0 && strcmp(ringd_last_error()->cause_name, "aborted") == 0);
    OK(ringd_comm_recover(comm, NULL));

    options.patience_ms = 0;
    if (rank == 0) {
        EXPECT(ringd_recv(&data, 1, RINGD_INT32, 1, 0, NULL, comm, &options) == RINGD_IN_PROGRESS);
        OK(ringd_request_free(request));
    }
    expect_fault(ringd_barrier(comm, NULL), RINGD_CAUSE_CANCELED, 0, "local0");
    OK(ringd_comm_recover(comm, NULL));
}

/* Ranks 0 and 2 wait for each other, so who is named depends on how far rank 2 has come. */
static void changed_timeouts(void) {
    int32_t data = 0;
    ringd_request_t request;
    ringd_options_t options = in_background(&request);
    options.patience_us = 50;
    REFUSED(ringd_comm_set_timeout(comm, 0), "timeout");
    if (rank == 0) {
        EXPECT(ringd_recv(&data, 1, RINGD_INT32, 2, 0, NULL, comm, &options) == RINGD_IN_PROGRESS);
        OK(ringd_comm_set_timeout(comm, 1));
        expect_cause(ringd_request_wait(request, RINGD_FOREVER), RINGD_CAUSE_TIMEOUT);
        OK(ringd_request_free(request));
        OK(ringd_comm_set_timeout(comm, RINGD_FOREVER));
    }
    if (rank != 0) expect_cause(ringd_recv(&data, 1, RINGD_INT32, 0, 1, NULL, comm, NULL), RINGD_CAUSE_TIMEOUT);
    OK(ringd_comm_recover(comm, NULL));
}

static void forked_child(void) {
    pid_t child = fork();
    if (child == 0) {
        EXPECT(ringd_barrier(comm, NULL) == RINGD_ERROR_FORKED && strstr(ringd_last_error()->message, "forked"));
        EXPECT(ringd_comm_close(comm) == RINGD_ERROR_FORKED);
        exit(0);
    }
    int status = -1;
    EXPECT(waitpid(child, &status, 0) == child && status == 0);
}

static void before_connecting(void) {
    ringd_identity_t identity = RINGD_IDENTITY_INIT;
    OK(ringd_get_identity(&identity));
    EXPECT(identity.size == SIZE && strcmp(identity.launcher, "ringd") == 0);
    rank = identity.rank;

    int ordinal = 0;
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    OK(ringd_pick_device(-1, -1, NULL, &ordinal));
    EXPECT(ordinal == -1);
    setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7", 1);
    OK(ringd_pick_device(-1, -1, "1,3", &ordinal));
    EXPECT(ordinal == (identity.local_rank ? 3 : 1));

    ringd_unique_id_t id;
    ringd_config_t config = RINGD_CONFIG_INIT;
    ringd_request_t request;
    ringd_options_t options = in_background(&request);
    OK(ringd_get_unique_id(&id));
    config.unique_id = &id, config.size = config.local_size = 2;
    EXPECT(ringd_connect(&comm, &config, &options) == RINGD_IN_PROGRESS);
    OK(ringd_request_free(request));
    EXPECT(comm == NULL);
}

int main(void) {
    signal(SIGPIPE, SIG_DFL);
    EXPECT(ringd_api_version() == RINGD_API_VERSION);
    before_connecting();
    OK(ringd_connect(&comm, NULL, NULL));
    refusals();
    structs_of_other_releases();
    collectives();
    listed_pieces();
    groups();
    forked_child();
    requests_and_faults();
    changed_timeouts();
    collectives();
    printf("rank %d passed\n", rank);
    return 0;
}
