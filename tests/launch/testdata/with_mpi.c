/* A trainer that uses MPI too. Its argument is mpi-first, ringd-first or mpi-only. It prints as testdata/rank does.
 * It sends no MPI message: after one over TCP, MPICH 4.0 often hangs in MPI_Finalize, with or without ringd. */
#include <mpi.h>
#include <ringd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void check(ringd_status_t status) {
    if (status != RINGD_SUCCESS) {
        fprintf(stderr, "%s\n", ringd_last_error()->message);
        exit(1);
    }
}

static void report(const char *step, int rank, int size) {
    char host[256] = "";
    gethostname(host, sizeof host - 1);
    printf("%s %d/%d %s\n", step, rank, size, host);
    fflush(stdout);
}

int main(int argc, char **argv) {
    ringd_comm_t comm = NULL;
    int rank, size;
    if (!strcmp(argv[1], "ringd-first")) check(ringd_connect(&comm, NULL, NULL));
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (!strcmp(argv[1], "mpi-first")) check(ringd_connect(&comm, NULL, NULL));
    if (comm) {
        int32_t sum = rank + 1;
        int ringd_rank;
        check(ringd_all_reduce(&sum, &sum, 1, RINGD_INT32, RINGD_SUM, comm, NULL));
        check(ringd_comm_rank(comm, &ringd_rank));
        check(ringd_comm_close(comm));
        if (sum == size * (size + 1) / 2 && ringd_rank == rank) report("sum", rank, size);
    }
    /* Once any rank has finalized, it may exit, and a restart may end the others. */
    report("mpi", rank, size);
    return MPI_Finalize();
}
