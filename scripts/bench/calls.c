/* calls PACE FIRST SECOND COLLECTIVE:BYTES...: times two of ringd's api, its layer for MPI and the mpi in the same processes, in short
 * alternating turns, so that whatever the host does to its cores meets both. For each call it prints the first's microseconds, the
 * second's, and the median of their ratios.
 * BYTES is the largest buffer, of float32. An all-reduce sums in place, and a send goes from the first rank to the last. PACE is:
 *   once   each call from a start that all ranks share until the last has finished, which needs the test cluster's one clock.
 *          Ranks spin until a start that is near, so short calls need a core for each.
 *   alone  the same, without the second
 *   loop   calls that follow each other at once
 *   idle   each call after 50 ms of sleep */
#include <math.h>
#include <mpi.h>
#include <ringd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum kind { ALL_REDUCE, REDUCE, BROADCAST, SEND, BARRIER, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, GATHER, SCATTER, KINDS };
static const char *const kinds[] = {"all-reduce", "reduce",         "broadcast",  "send",   "barrier",
                                    "all-gather", "reduce-scatter", "all-to-all", "gather", "scatter"};
enum pace { ONCE, ALONE, LOOP, IDLE, PACES };
static const char *const paces[] = {"once", "alone", "loop", "idle"};
enum { MOST_TURNS = 21, MOST_CALLS = 200 };
static const double turn_seconds = 1e-3, idle_seconds = 0.05;

static int rank, size;
static ringd_comm_t comm;
static enum pace pace;
/* How far ahead a start must lie for all ranks to have agreed on it. */
static double lead;

/* count is that of one piece, where the collective has a piece for each rank. */
struct call {
    enum kind kind;
    float *in, *out;
    long count, whole;
};
typedef void contender(const struct call *);

static void fail(const char *why) {
    fprintf(stderr, "calls: rank %d: %s\n", rank, why);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static void check(ringd_status_t status) {
    if (status != RINGD_SUCCESS) fail(ringd_last_error()->message);
}

static void ours(const struct call *c) {
    switch (c->kind) {
    case ALL_REDUCE: check(ringd_all_reduce(c->in, c->in, c->count, RINGD_FLOAT32, RINGD_SUM, comm, NULL)); break;
    case REDUCE: check(ringd_reduce(c->in, c->out, c->count, RINGD_FLOAT32, RINGD_SUM, 0, comm, NULL)); break;
    case BROADCAST: check(ringd_broadcast(c->in, c->count, RINGD_FLOAT32, 0, comm, NULL)); break;
    case ALL_GATHER: check(ringd_all_gather(c->in, c->out, c->count, RINGD_FLOAT32, comm, NULL)); break;
    case REDUCE_SCATTER: check(ringd_reduce_scatter(c->in, c->out, c->count, RINGD_FLOAT32, RINGD_SUM, comm, NULL)); break;
    case ALL_TO_ALL: check(ringd_all_to_all(c->in, c->out, c->count, RINGD_FLOAT32, comm, NULL)); break;
    case GATHER: check(ringd_gather(c->in, c->out, c->count, RINGD_FLOAT32, 0, comm, NULL)); break;
    case SCATTER: check(ringd_scatter(c->in, c->out, c->count, RINGD_FLOAT32, 0, comm, NULL)); break;
    case SEND:
        if (rank == 0) check(ringd_send(c->in, c->count, RINGD_FLOAT32, size - 1, 0, comm, NULL));
        if (rank == size - 1) check(ringd_recv(c->out, c->count, RINGD_FLOAT32, 0, 0, NULL, comm, NULL));
        break;
    default: check(ringd_barrier(comm, NULL));
    }
}

#define THROUGH(name, prefix) \
    static void name(const struct call *c) { \
        switch (c->kind) { \
        case ALL_REDUCE: prefix##Allreduce(MPI_IN_PLACE, c->in, c->count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); break; \
        case REDUCE: prefix##Reduce(c->in, c->out, c->count, MPI_FLOAT, MPI_SUM, 0, MPI_COMM_WORLD); break; \
        case BROADCAST: prefix##Bcast(c->in, c->count, MPI_FLOAT, 0, MPI_COMM_WORLD); break; \
        case ALL_GATHER: prefix##Allgather(c->in, c->count, MPI_FLOAT, c->out, c->count, MPI_FLOAT, MPI_COMM_WORLD); break; \
        case REDUCE_SCATTER: prefix##Reduce_scatter_block(c->in, c->out, c->count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); break; \
        case ALL_TO_ALL: prefix##Alltoall(c->in, c->count, MPI_FLOAT, c->out, c->count, MPI_FLOAT, MPI_COMM_WORLD); break; \
        case GATHER: prefix##Gather(c->in, c->count, MPI_FLOAT, c->out, c->count, MPI_FLOAT, 0, MPI_COMM_WORLD); break; \
        case SCATTER: prefix##Scatter(c->in, c->count, MPI_FLOAT, c->out, c->count, MPI_FLOAT, 0, MPI_COMM_WORLD); break; \
        case SEND: \
            if (rank == 0) prefix##Send(c->in, c->count, MPI_FLOAT, size - 1, 0, MPI_COMM_WORLD); \
            if (rank == size - 1) prefix##Recv(c->out, c->count, MPI_FLOAT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE); \
            break; \
        default: prefix##Barrier(MPI_COMM_WORLD); \
        } \
    }
/* Under ringd run --replace-backend, the first names lead to ringd's layer. The second always lead to the MPI itself. */
THROUGH(layer, MPI_)
THROUGH(theirs, PMPI_)

static const char *const names[] = {"api", "layer", "mpi"};
static contender *const known[] = {ours, layer, theirs};
static contender *contenders[2];

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}

static void wait_until(double time) {
    if (time - now() > turn_seconds) {
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &(struct timespec){time, (time - (long)time) * 1e9}, NULL);
    }
    while (now() < time) continue;
}

static void take_latest(double *times, int count) { PMPI_Allreduce(MPI_IN_PLACE, times, count, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD); }

static double latest(double time) {
    take_latest(&time, 1);
    return time;
}

static int ascending(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

static double median(double *values, int count) {
    qsort(values, count, sizeof *values, ascending);
    return values[count / 2];
}

/* Every rank gives 1 + its rank, in every element. */
static int is_right(const struct call *c) {
    if (c->kind == BARRIER || ((c->kind == REDUCE || c->kind == GATHER) && rank != 0) || (c->kind == SEND && rank != size - 1)) return 1;
    const float *result = c->kind == ALL_REDUCE || c->kind == BROADCAST ? c->in : c->out;
    int is_sum = strstr(kinds[c->kind], "reduce") != NULL;
    for (long i = 0; i < (c->kind == REDUCE_SCATTER || c->kind == SCATTER ? c->count : c->whole); i++) {
        if (result[i] != (is_sum ? size * (size + 1) / 2 : 1 + i / c->count)) return 0;
    }
    return 1;
}

/* turn returns the seconds of a call, given those that one is expected to take. */
static double turn(contender *call, const struct call *c, double expected) {
    double period = 2 * expected + 2e-6, times[MOST_CALLS];
    int calls = pace == IDLE || period > turn_seconds ? 1 : period * MOST_CALLS < turn_seconds ? MOST_CALLS : turn_seconds / period;
    double start = latest(now()) + (pace == IDLE ? idle_seconds : lead);
    if (pace == LOOP) {
        wait_until(start);
        for (int i = 0; i < calls; i++) call(c);
        return latest(now() - start) / calls;
    }
    for (int i = 0; i < calls; i++) {
        wait_until(start + i * period);
        double from = pace == IDLE ? now() : start + i * period;
        call(c);
        times[i] = now() - from;
    }
    take_latest(times, calls);
    return median(times, calls);
}

/* warm_up checks a call, which also opens the links, and returns the seconds of another. */
static double warm_up(contender *call, const struct call *c) {
    for (long i = 0; i < c->whole; i++) c->in[i] = 1 + rank;
    if (c->kind != ALL_REDUCE) memset(c->out, 0, 4 * c->whole);
    call(c);
    if (!is_right(c)) fail("a result is wrong");
    /* Repeated sums of anything else would overflow, and zeros alone would pack to nothing. */
    for (long i = 0; i < c->whole; i++) c->in[i] = i % 16 ? 0 : NAN;
    double seconds = turn(call, c, turn_seconds);
    if (seconds > turn_seconds) return seconds;
    for (int i = 0; i < MOST_CALLS / 4; i++) call(c); /* each contender then has touched all its own memory */
    return turn(call, c, seconds);
}

static void measure(const struct call *c) {
    int sides = pace == ALONE ? 1 : 2;
    double expected[2], times[2][MOST_TURNS] = {0}, ratios[MOST_TURNS];
    for (int side = 0; side < sides; side++) expected[side] = warm_up(contenders[side], c);
    int turns = expected[0] + lead > 1 ? 1 : lead > turn_seconds ? 3 : expected[0] > 20 * turn_seconds ? 5 : MOST_TURNS;
    for (int i = 0; i < turns; i++) {
        for (int side = 0; side < sides; side++) times[side][i] = turn(contenders[side], c, expected[side]);
        ratios[i] = times[1][i] / times[0][i];
    }
    if (rank == 0) printf("%.4f %.4f %.4f\n", median(times[0], turns) * 1e6, median(times[1], turns) * 1e6, median(ratios, turns));
}

static int find(const char *name, const char *const *names, int count) {
    while (count-- > 0) {
        if (name && !strcmp(name, names[count])) return count;
    }
    fail("usage: calls once|alone|loop|idle api|layer|mpi api|layer|mpi COLLECTIVE:BYTES...");
    return 0;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    pace = find(argv[1], paces, PACES);
    for (int side = 0; side < 2; side++) contenders[side] = known[find(argc > 3 ? argv[2 + side] : NULL, names, 3)];
    check(ringd_connect(&comm, NULL, NULL));
    double agreements[5];
    for (int i = 0; i < 5; i++) {
        double began = latest(now());
        agreements[i] = latest(now() - began);
    }
    lead = 1.5 * median(agreements, 5) + 50e-6;
    for (int argument = 4; argument < argc; argument++) {
        struct call c = {.kind = find(strtok(argv[argument], ":"), kinds, KINDS)};
        const char *bytes = strtok(NULL, ":");
        long elements = bytes ? atol(bytes) / 4 : 0, pieces = c.kind >= ALL_GATHER ? size : 1;
        c.count = elements < pieces ? 1 : elements / pieces, c.whole = c.count * pieces;
        c.in = malloc(4 * c.whole), c.out = malloc(4 * c.whole);
        if (!c.in || !c.out) fail("out of memory");
        measure(&c);
        free(c.in), free(c.out);
    }
    check(ringd_comm_close(comm));
    return MPI_Finalize();
}
