/* mpi_faults CASE: an MPI program on three ranks, with one mistake. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { LARGE = 1 << 20 };

static double in[LARGE], out[LARGE];

int main(int argc, char **argv) {
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm world = MPI_COMM_WORLD, pair;
    MPI_Comm_split(world, rank == 0 ? MPI_UNDEFINED : 0, 0, &pair);
    for (int i = 0; i < 20; i++) MPI_Allreduce(in, out, 1 + i % 3, MPI_DOUBLE, MPI_SUM, world);
#define CASE(name) if (!strcmp(argv[1], name))
    CASE("count") MPI_Allreduce(in, out, rank == 1 ? 600 : 300, MPI_DOUBLE, MPI_SUM, world);
    CASE("large") MPI_Allreduce(in, out, rank == 1 ? LARGE : 300, MPI_DOUBLE, MPI_SUM, world);
    CASE("kind") rank == 1 ? MPI_Recv(in, 0, MPI_INT, MPI_PROC_NULL, 0, world, MPI_STATUS_IGNORE), MPI_Barrier(world)
                           : MPI_Allreduce(in, out, 4, MPI_DOUBLE, MPI_SUM, world);
    CASE("op") if (rank > 0) MPI_Allreduce(in, out, 4, MPI_DOUBLE, rank == 1 ? MPI_MAX : MPI_SUM, pair);
    CASE("finalize") if (rank != 1) MPI_Allreduce(in, out, 4, MPI_DOUBLE, MPI_SUM, world);
    CASE("size") MPI_Bcast(in, rank == 0 ? 3 : 100, MPI_DOUBLE, 0, world);
    CASE("killed") rank == 1 ? raise(SIGKILL) : MPI_Barrier(world);
    CASE("chain") {
        if (rank == 2) while (access("go", F_OK)) usleep(10000);
        if (rank == 2) MPI_Send(in, 1, MPI_INT, 0, 7, pair);
        if (rank == 1) MPI_Recv(in, 1, MPI_INT, 1, 7, pair, MPI_STATUS_IGNORE);
        MPI_Barrier(world);
    }
    CASE("deadlock") {
        if (rank > 0) MPI_Ssend(in, 1, MPI_INT, 3 - rank, 4, world);
        MPI_Barrier(world);
    }
    CASE("unwatched") {
        MPI_Allreduce(in, out, LARGE, MPI_DOUBLE, MPI_SUM, world);
        MPI_Barrier(world);
        fclose(fopen("ready", "w"));
        while (access("go", F_OK)) usleep(10000);
        in[LARGE - 1] = rank;
        MPI_Allreduce(in, out, LARGE, MPI_DOUBLE, MPI_SUM, world);
        printf("sum %g\n", out[LARGE - 1]);
    }
    return MPI_Finalize();
}
