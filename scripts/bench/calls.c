/* calls COLLECTIVE:BYTES...: times one call at a time, from a start that all ranks share until the last has finished, so it needs
 * the test cluster's one clock. It prints the median of each, in microseconds. BYTES is the largest buffer, of float32.
 * It builds against an MPI, or with -DRINGD against ringd. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* The first calls open the links, and TCP's windows. */
enum { WARM = 2, TIMED = 3 };
static int rank, size;
#define IS(name) !strcmp(kind, name)

#ifdef RINGD
#include <ringd.h>
static ringd_comm_t comm;

static void check(ringd_status_t status) {
    if (status != RINGD_SUCCESS) {
        fprintf(stderr, "%s\n", ringd_last_error()->message);
        exit(1);
    }
}

static void start(void) {
    check(ringd_connect(&comm, NULL, NULL));
    ringd_comm_rank(comm, &rank);
    ringd_comm_size(comm, &size);
}

static void stop(void) { ringd_comm_close(comm); }

static double latest(double time) {
    check(ringd_all_reduce(&time, &time, 1, RINGD_FLOAT64, RINGD_MAX, comm, NULL));
    return time;
}

static void call(const char *kind, float *in, float *out, long count) {
    if (IS("all-reduce")) check(ringd_all_reduce(in, out, count, RINGD_FLOAT32, RINGD_SUM, comm, NULL));
    if (IS("reduce")) check(ringd_reduce(in, out, count, RINGD_FLOAT32, RINGD_SUM, 0, comm, NULL));
    if (IS("broadcast")) check(ringd_broadcast(rank ? out : in, count, RINGD_FLOAT32, 0, comm, NULL));
    if (IS("all-gather")) check(ringd_all_gather(in, out, count, RINGD_FLOAT32, comm, NULL));
    if (IS("reduce-scatter")) check(ringd_reduce_scatter(in, out, count, RINGD_FLOAT32, RINGD_SUM, comm, NULL));
    if (IS("all-to-all")) check(ringd_all_to_all(in, out, count, RINGD_FLOAT32, comm, NULL));
    if (IS("barrier")) check(ringd_barrier(comm, NULL));
}
#else
#include <mpi.h>

static void start(void) {
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
}

static void stop(void) { MPI_Finalize(); }

static double latest(double time) {
    MPI_Allreduce(MPI_IN_PLACE, &time, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return time;
}

static void call(const char *kind, float *in, float *out, long count) {
    if (IS("all-reduce")) MPI_Allreduce(in, out, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    if (IS("reduce")) MPI_Reduce(in, out, count, MPI_FLOAT, MPI_SUM, 0, MPI_COMM_WORLD);
    if (IS("broadcast")) MPI_Bcast(rank ? out : in, count, MPI_FLOAT, 0, MPI_COMM_WORLD);
    if (IS("all-gather")) MPI_Allgather(in, count, MPI_FLOAT, out, count, MPI_FLOAT, MPI_COMM_WORLD);
    if (IS("reduce-scatter")) MPI_Reduce_scatter_block(in, out, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    if (IS("all-to-all")) MPI_Alltoall(in, count, MPI_FLOAT, out, count, MPI_FLOAT, MPI_COMM_WORLD);
    if (IS("barrier")) MPI_Barrier(MPI_COMM_WORLD);
}
#endif

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}

static int ascending(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

/* Every rank gives 1 + its rank, in every element. */
static int is_right(const char *kind, const float *out, long count, long pieces) {
    if (IS("barrier") || (IS("broadcast") && rank == 0) || (IS("reduce") && rank != 0)) return 1;
    for (long i = 0; i < (IS("reduce-scatter") ? count : count * pieces); i++) {
        if (out[i] != (strstr(kind, "reduce") ? size * (size + 1) / 2 : 1 + i / count)) return 0;
    }
    return 1;
}

int main(int argc, char **argv) {
    start();
    latest(latest(0));
    /* A start must lie further ahead than it takes to agree on it. */
    double began = now();
    latest(latest(0));
    double lead = latest(now() - began) + 0.02;
    for (int argument = 1; argument < argc; argument++) {
        char *kind = strtok(argv[argument], ":");
        long bytes = atol(strtok(NULL, ":")), pieces = IS("all-gather") || IS("reduce-scatter") || IS("all-to-all") ? size : 1;
        long count = bytes / 4 < pieces ? 1 : bytes / 4 / pieces;
        float *in = malloc(4 * count * pieces), *out = calloc(count * pieces, 4);
        for (long i = 0; i < count * pieces; i++) in[i] = 1 + rank;
        double times[WARM + TIMED];
        for (int i = 0; i < WARM + TIMED; i++) {
            double from = latest(now()) + lead;
            clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &(struct timespec){from, (from - (long)from) * 1e9}, NULL);
            call(kind, in, out, count);
            times[i] = latest(now()) - from;
        }
        if (!is_right(kind, out, count, pieces)) {
            fprintf(stderr, "%s of %ld bytes is wrong on rank %d\n", kind, bytes, rank);
            return 1;
        }
        qsort(times + WARM, TIMED, sizeof *times, ascending);
        if (rank == 0) printf("%.0f\n", times[WARM + TIMED / 2] * 1e6);
        free(in);
        free(out);
    }
    stop();
}
