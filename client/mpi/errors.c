/* MPI often meets a mismatch first, as a truncated message, and would end the job before ringd could name it. So a patient handler
 * takes the place of MPI_ERRORS_ARE_FATAL, which is what the program still sees. */
#include "layer.h"

static word patient;

static void on_error(word *comm, int *code, const char *open_mpi_function) {
    struct mpi_event current = calls.current;
    if (mpi.watched && calls.is_inside) note_error(&current, *code);
    if (mpi.die) mpi.die(comm, code, open_mpi_function, NULL);
    mpi.Comm_set_errhandler(*(uint32_t *)comm, mpi.fatal);
    mpi.Comm_call_errhandler(*(uint32_t *)comm, *code);
}

static bool has_handler(word comm, word wanted) {
    word handler = 0;
    if (mpi.Comm_get_errhandler(comm, &handler) != MPI_SUCCESS) return false;
    bool has_it = handler == wanted;
    mpi.Errhandler_free(&handler);
    return has_it;
}

void delay_fatal_errors(void) {
    if (mpi.Comm_create_errhandler(on_error, &patient) == MPI_SUCCESS && has_handler(mpi.world, mpi.fatal)) {
        mpi.Comm_set_errhandler(mpi.world, patient);
    }
}

EXPORT int MPI_Comm_set_errhandler(word comm, word handler) {
    struct binding *b = binding_of(CALLER);
    int (*next)(word, word) = next_of(b, STUB_SET_HANDLER, "MPI_Comm_set_errhandler");
    return next ? next(comm, is_watched(b) && patient && is(handler, mpi.fatal) ? patient : handler) : NO_MPI;
}

EXPORT int MPI_Comm_get_errhandler(word comm, word handler) {
    struct binding *b = binding_of(CALLER);
    int (*next)(word, word) = next_of(b, STUB_GET_HANDLER, "MPI_Comm_get_errhandler");
    if (!next) return NO_MPI;
    if (!is_watched(b) || is(comm, mpi.no_comm) || !has_handler(comm, patient)) return next(comm, handler);
    /* The program may free what it gets, so MPI must count that reference. */
    mpi.Comm_set_errhandler(comm, mpi.fatal);
    int status = next(comm, handler);
    mpi.Comm_set_errhandler(comm, patient);
    return status;
}
