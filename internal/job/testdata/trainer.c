/* Does the steps that its argument spells: r resolves the job, i starts MPI, f finalizes MPI.
 * It sends no MPI message: after one over TCP, MPICH 4.0 often hangs in MPI_Finalize, with or without ringd. */
#include <mpi.h>
#include <stdlib.h>

void resolve(void);
void finalize(void);

int main(int argc, char **argv) {
    for (const char *step = argv[1]; *step; step++) {
        int size = 0;
        switch (*step) {
        case 'r':
            resolve();
            atexit(finalize);
            break;
        case 'i':
            MPI_Init(&argc, &argv);
            break;
        case 'f':
            MPI_Comm_size(MPI_COMM_WORLD, &size);
            MPI_Finalize();
            if (size < 2) return 3;
        }
    }
    return 0;
}
