/* mpi_signals CASE: an MPI program whose signal handlers know nothing of Go. */
#include <mpi.h>
#include <signal.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>

static float values[1 << 20];

static void use_much_stack(int number) { explicit_bzero((char[1 << 17]){0}, 1 << 17); }

/* gperftools needs less. */
static void take_sample(int number) { explicit_bzero((char[12 << 10]){0}, 12 << 10); }

int main(int argc, char **argv) {
#define CASE(name) if (!strcmp(argv[1], name))
    const struct itimerval often = {{0, 500}, {0, 500}};
    CASE("early") signal(SIGALRM, use_much_stack);
    MPI_Init(&argc, &argv);
    CASE("early") setitimer(ITIMER_REAL, &often, NULL);
    CASE("late") signal(SIGALRM, use_much_stack), setitimer(ITIMER_REAL, &often, NULL);
    CASE("profiler") signal(SIGPROF, take_sample), setitimer(ITIMER_PROF, &often, NULL);
    /* As PETSc does. */
    CASE("urgent") signal(SIGURG, _exit);
    for (int i = 0; i < 300; i++) {
        MPI_Allreduce(MPI_IN_PLACE, values, 1 << 20, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        /* These give Go's collector work. */
        for (int j = 0; j < 20; j++) {
            MPI_Comm twin;
            MPI_Comm_dup(MPI_COMM_WORLD, &twin), MPI_Barrier(twin), MPI_Comm_free(&twin);
        }
    }
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
    return MPI_Finalize();
}
