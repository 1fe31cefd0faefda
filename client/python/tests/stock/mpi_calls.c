/* A correct MPI program, and one that only works, on at least three ranks. Each writes what it gets to rankN.out. */
#define _GNU_SOURCE
#include <mpi.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

/* Elements of 8 bytes: enough for ringd to carry a reduction. Three times as many are enough for any call. */
enum { LARGE = 1 << 20 };

static int rank, size;
static FILE *output;
static char *in, *out;

static void show(const char *what, const void *data, size_t bytes) {
    uint64_t hash = 0;
    for (size_t i = 0; i < bytes / 8; i++) hash = (hash ^ hash >> 32) * 1000003 + ((const uint64_t *)data)[i];
    fprintf(output, "%s %zu: %016lx\n", what, bytes, (unsigned long)hash);
}

/* Small whole numbers, so that the order of a sum changes nothing. */
static void fill(void *data, size_t count, MPI_Datatype type) {
    int bytes;
    MPI_Type_size(type, &bytes);
    for (size_t i = 0; i < count * (type == MPI_C_DOUBLE_COMPLEX ? 2 : 1); i++) {
        int64_t value = (int)((i * 7 + rank * 3) % 5) - 2;
        if (type == MPI_FLOAT) ((float *)data)[i] = value ?: 3;
        else if (type == MPI_DOUBLE || type == MPI_C_DOUBLE_COMPLEX) ((double *)data)[i] = value ?: 3;
        else memcpy((char *)data + i * bytes, &value, bytes);
    }
}

static void reductions(void) {
    struct { MPI_Datatype type; MPI_Op op; } cases[] = {
        {MPI_DOUBLE, MPI_SUM}, {MPI_FLOAT, MPI_MAX}, {MPI_FLOAT, MPI_PROD}, {MPI_INT, MPI_MIN}, {MPI_LONG, MPI_BXOR}, {MPI_SHORT, MPI_BOR},
        {MPI_UNSIGNED, MPI_MAX}, {MPI_UINT64_T, MPI_SUM}, {MPI_INT, MPI_LAND}, {MPI_2INT, MPI_MAXLOC}, {MPI_C_DOUBLE_COMPLEX, MPI_SUM},
        {MPI_C_DOUBLE_COMPLEX, MPI_PROD}, {MPI_INT8_T, MPI_BAND}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        int bytes;
        MPI_Type_size(cases[i].type, &bytes);
        fill(in, 8 * LARGE / bytes, cases[i].type);
        MPI_Allreduce(in, out, 8 * LARGE / bytes, cases[i].type, cases[i].op, MPI_COMM_WORLD);
        show("reduction", out, 8 * LARGE);
    }
}

static void collectives(MPI_Comm comm, int count) {
    int own, members;
    MPI_Comm_rank(comm, &own), MPI_Comm_size(comm, &members);
    int piece = count / members, counts[members], places[members], root = members - 1;
    for (int i = 0; i < members; i++) counts[i] = piece, places[i] = (members - 1 - i) * piece;
#define CALL(bytes, function, ...) fill(in, count, MPI_DOUBLE), fill(out, count, MPI_DOUBLE), function(__VA_ARGS__, comm), show(#function, out, 8L * (bytes))
    CALL(count, MPI_Allreduce, in, out, count, MPI_DOUBLE, MPI_SUM);
    CALL(count, MPI_Allreduce, MPI_IN_PLACE, out, count, MPI_DOUBLE, MPI_SUM);
    CALL(count, MPI_Bcast, out, count, MPI_DOUBLE, root);
    CALL(count, MPI_Reduce, in, out, count, MPI_DOUBLE, MPI_SUM, root);
    CALL(count, MPI_Scan, in, out, count, MPI_DOUBLE, MPI_SUM);
    CALL(piece, MPI_Reduce_scatter_block, in, out, piece, MPI_DOUBLE, MPI_SUM);
    CALL(piece, MPI_Reduce_scatter_block, MPI_IN_PLACE, out, piece, MPI_DOUBLE, MPI_SUM);
    CALL(piece, MPI_Reduce_scatter, in, out, counts, MPI_DOUBLE, MPI_SUM);
    CALL(count, MPI_Allgather, in, piece, MPI_DOUBLE, out, piece, MPI_DOUBLE);
    CALL(count, MPI_Allgather, MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, out, piece, MPI_DOUBLE);
    CALL(count, MPI_Allgatherv, in, piece, MPI_DOUBLE, out, counts, places, MPI_DOUBLE);
    CALL(count, MPI_Alltoall, in, piece, MPI_DOUBLE, out, piece, MPI_DOUBLE);
    CALL(count, MPI_Alltoall, MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, out, piece, MPI_DOUBLE);
    CALL(count, MPI_Alltoallv, in, counts, places, MPI_DOUBLE, out, counts, places, MPI_DOUBLE);
    CALL(count, MPI_Gather, in, piece, MPI_DOUBLE, out, own == root ? piece : -1, own == root ? MPI_DOUBLE : MPI_DATATYPE_NULL, root);
    CALL(count, MPI_Scatter, in, own == root ? piece : 7, own == root ? MPI_DOUBLE : MPI_DATATYPE_NULL, out, piece, MPI_DOUBLE, root);
    MPI_Barrier(comm);
}

static void communicators(void) {
    MPI_Comm half, reversed, grid, row, inter, merged, some, twins[2];
    MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &half);
    MPI_Comm_split(MPI_COMM_WORLD, 0, -rank, &reversed);
    MPI_Cart_create(MPI_COMM_WORLD, 2, (int[]){1, size}, (int[]){0, 1}, 1, &grid);
    MPI_Cart_sub(grid, (int[]){0, 1}, &row);
    MPI_Intercomm_create(half, 0, MPI_COMM_WORLD, 1 - rank % 2, 5, &inter);
    MPI_Intercomm_merge(inter, rank % 2, &merged);
    collectives(half, LARGE), collectives(reversed, LARGE), collectives(row, 12), collectives(merged, 12);

    fill(in, 9, MPI_INT);
    MPI_Bcast(in, 9, MPI_INT, rank == 0 ? MPI_ROOT : rank % 2 ? 0 : MPI_PROC_NULL, inter);
    MPI_Allgather(in, 1 + rank % 2, MPI_INT, out, 2 - rank % 2, MPI_INT, inter);
    show("between two groups", out, 64);

    MPI_Group world, two;
    MPI_Comm_group(MPI_COMM_WORLD, &world), MPI_Group_incl(world, 2, (int[]){2, 0}, &two);
    if (rank == 0 || rank == 2) MPI_Comm_create_group(MPI_COMM_WORLD, two, 1, &some), collectives(some, 12), MPI_Comm_free(&some);

    /* Calls that do not block may be started in any order on two communicators. */
    MPI_Request requests[2];
    MPI_Comm_dup(MPI_COMM_WORLD, &twins[0]), MPI_Comm_idup(MPI_COMM_WORLD, &twins[1], requests), MPI_Wait(requests, MPI_STATUS_IGNORE);
    for (int i = 0, twin = rank % 2; i < 2; i++, twin = 1 - twin) {
        MPI_Iallreduce(in, out + 64 * twin, 3 + twin, MPI_INT, twin ? MPI_MAX : MPI_SUM, twins[twin], &requests[i]);
    }
    MPI_Waitall(2, requests, (MPI_Status[2]){0});
    show("in any order", out, 128);
    for (int i = 0; i < 100; i++) MPI_Comm_dup(half, &some), MPI_Bcast(in, i % 9, MPI_INT, 0, some), MPI_Comm_free(&some);
}

static void one_rank_is_different(void) {
    MPI_Datatype every_other;
    MPI_Type_vector(LARGE, 1, 2, MPI_DOUBLE, &every_other), MPI_Type_commit(&every_other);
    fill(in, 2 * LARGE, MPI_DOUBLE), fill(out, 2 * LARGE, MPI_DOUBLE);
    MPI_Bcast(out, rank == 1 ? 1 : LARGE, rank == 1 ? every_other : MPI_DOUBLE, 0, MPI_COMM_WORLD);
    show("a derived type", out, 16 * LARGE);
    MPI_Allgather(in, rank == 1 ? 1 : LARGE, rank == 1 ? every_other : MPI_DOUBLE, out, LARGE, MPI_DOUBLE, MPI_COMM_WORLD);
    show("a derived type", out, 8L * LARGE * size);
    MPI_Type_free(&every_other);
    MPI_Bcast(out, rank == 1 ? 8 : 2, rank == 1 ? MPI_BYTE : MPI_INT, 0, MPI_COMM_WORLD);
    memmove(in + (rank == 1 ? 4 : 0), in, 8 * LARGE);
    MPI_Allreduce(in + (rank == 1 ? 4 : 0), out, LARGE, MPI_INT64_T, MPI_BOR, MPI_COMM_WORLD);
    show("an odd address", out, 8 * LARGE);
}

static void others_wait_for_this_rank(void) {
    /* Rank 1 joins only once it has a large message, which MPI must move while rank 0 waits. */
    MPI_Request request = MPI_REQUEST_NULL;
    fill(in, 2 * LARGE, MPI_DOUBLE);
    if (rank == 0) MPI_Isend(in + 8 * LARGE, LARGE, MPI_DOUBLE, 1, 0, MPI_COMM_WORLD, &request);
    if (rank == 1) usleep(50000), MPI_Recv(in, LARGE, MPI_DOUBLE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Allreduce(in, out, LARGE, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    show("behind a send", out, 8 * LARGE);

    /* The standard forbids leaning on a root that leaves early. */
    if (rank == 1) MPI_Recv(in, 1, MPI_INT, 0, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Bcast(out, 4, MPI_INT, 0, MPI_COMM_WORLD);
    if (rank == 0) MPI_Send(in, 1, MPI_INT, 1, 1, MPI_COMM_WORLD);

    /* It also forbids these: the two kinds of collective in different orders, and skipping one that is empty. */
    if (rank == 0) MPI_Ibarrier(MPI_COMM_WORLD, &request);
    MPI_Allreduce(in, out, LARGE, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    if (rank != 0) MPI_Ibarrier(MPI_COMM_WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
#ifdef OPEN_MPI
    if (rank == 0) MPI_Bcast(out, 0, MPI_INT, 0, MPI_COMM_WORLD);
#endif
    MPI_Allreduce(in, out, LARGE, rank ? MPI_UNSIGNED_CHAR : MPI_BYTE, MPI_BOR, MPI_COMM_WORLD);
    show("two names for a byte", out, LARGE);
}

static void errors(void) {
    MPI_Errhandler handler;
    MPI_Comm_get_errhandler(MPI_COMM_WORLD, &handler);
    fprintf(output, "errors are fatal: %d\n", handler == MPI_ERRORS_ARE_FATAL);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    int class = 0;
    if (rank == 1) MPI_Error_class(MPI_Bcast(in, LARGE, MPI_DOUBLE, size, MPI_COMM_WORLD), &class);
    fprintf(output, "a bad root: %d\n", class == MPI_ERR_ROOT);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, handler), MPI_Errhandler_free(&handler);
}

static void *sum_often(void *comm) {
    int64_t *own = calloc(LARGE, sizeof *own), total = 0;
    for (int i = 0; i < 5; i++) {
        own[i] = rank + i;
        MPI_Allreduce(MPI_IN_PLACE, own, i % 2 ? LARGE : 8, MPI_INT64_T, MPI_SUM, *(MPI_Comm *)comm);
        total += own[0];
    }
    return (void *)total;
}

static void threads_and_children(void) {
    MPI_Comm comms[2];
    pthread_t threads[2];
    void *totals[2];
    for (int i = 0; i < 2; i++) MPI_Comm_dup(MPI_COMM_WORLD, &comms[i]);
    for (int i = 0; i < 2; i++) pthread_create(&threads[i], NULL, sum_often, &comms[i]);
    for (int i = 0; i < 2; i++) pthread_join(threads[i], &totals[i]);
    show("threads", totals, sizeof totals);
    fprintf(output, "a child has loaded Go: %d\n", system("grep -q libringd.so /proc/$$/maps") == 0);
}

static int clean_up(MPI_Comm self, int key, void *value, void *state) {
    if (rank == 0) usleep(1200000);
    return MPI_Barrier(MPI_COMM_WORLD);
}

int main(int argc, char **argv) {
    int level, key;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank), MPI_Comm_size(MPI_COMM_WORLD, &size);
    char name[32];
    snprintf(name, sizeof name, "rank%d.out", rank);
    output = fopen(name, "w"), in = calloc(8L * LARGE, size), out = calloc(8L * LARGE, size);
    collectives(MPI_COMM_WORLD, 12), collectives(MPI_COMM_WORLD, 3 * LARGE);
    reductions(), communicators(), one_rank_is_different(), others_wait_for_this_rank(), errors(), threads_and_children();
    fclose(output);
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, clean_up, &key, NULL), MPI_Comm_set_attr(MPI_COMM_SELF, key, NULL);
    return MPI_Finalize();
}
