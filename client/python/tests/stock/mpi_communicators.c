/* mpi_communicators WAY: three ranks make a communicator in one way, and rank 1 then makes another collective on it than the others. */
#include <mpi.h>
#include <string.h>

int main(int argc, char **argv) {
    int rank, value = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm world = MPI_COMM_WORLD, side, both, made;
    MPI_Group all;
    MPI_Request request;
    MPI_Comm_rank(world, &rank), MPI_Comm_group(world, &all);
    MPI_Comm_split(world, rank == 2, 0, &side);
    MPI_Intercomm_create(side, 0, world, rank == 2 ? 0 : 2, 5, &both);
#define WAY(name) if (!strcmp(argv[1], name))
    WAY("dup") MPI_Comm_dup(world, &made);
    WAY("idup") MPI_Comm_idup(world, &made, &request), MPI_Wait(&request, MPI_STATUS_IGNORE);
    WAY("shared") MPI_Comm_split_type(world, MPI_COMM_TYPE_SHARED, -rank, MPI_INFO_NULL, &made);
    WAY("create") MPI_Comm_create(world, all, &made);
    WAY("group") MPI_Comm_create_group(world, all, 3, &made);
    WAY("cartesian") MPI_Cart_create(world, 2, (int[]){3, 1}, (int[]){1, 0}, 1, &made), MPI_Cart_sub(made, (int[]){1, 0}, &made);
    WAY("graph") MPI_Dist_graph_create_adjacent(world, 1, &rank, &rank, 1, &rank, &rank, MPI_INFO_NULL, 0, &made);
    WAY("inter") made = both;
    WAY("merged") MPI_Intercomm_merge(both, rank == 2, &made);
    MPI_Barrier(made);
    rank == 1 ? MPI_Barrier(made) : MPI_Allreduce(&rank, &value, 1, MPI_INT, MPI_SUM, made);
    return MPI_Finalize();
}
