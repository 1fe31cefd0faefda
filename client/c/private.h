/* What libringd.so offers the layers for MPI and JAX of the same release. None of it is part of the API. */
#ifndef RINGD_PRIVATE_H
#define RINGD_PRIVATE_H

#include "ringd.h"

/* These are the numbers of the package mpi, and of wire.NoRank and wire.Any. */
enum mpi_role { ROLE_COLLECTIVE = 1, ROLE_REFUSAL, ROLE_MADE, ROLE_FREED, ROLE_MESSAGE, ROLE_FINALIZE };
enum { NO_RANK = -2, ANY = -1, WORLD_HANDLE = 1 };

/* What the ranks must agree on about a collective. The texts are static, and type and op may be NULL. */
struct mpi_signature {
    const char *name, *type, *op;
    uint64_t count;
    int64_t root;
};

/* The members of a new communicator, as ranks of the world. Whoever drains it from the log frees it and its lists. */
struct mpi_sides {
    int tag, locals, remotes;
    int *local, *remote;
};

struct mpi_event {
    struct mpi_signature call;
    uintptr_t site;
    uint64_t handle, parent;
    /* A duplicate has none. */
    struct mpi_sides *sides;
    uint16_t role, is_non_blocking;
    int32_t to, from, send_tag, receive_tag;
};

enum { LOG_EVENTS = 1024 };

/* The program's threads write it, and Go reads it behind them, so that a call need not enter Go. */
struct mpi_log {
    /* Event n is in events[n % LOG_EVENTS]. Only Go writes drained. */
    uint64_t written, drained;
    /* current is the newest of all calls, and is_inside says that it has not returned. */
    uint64_t calls, is_inside;
    struct mpi_event current;
    struct mpi_event events[LOG_EVENTS];
};

/* What ringd may carry. All ranks get the least that any has. With REACH_UNSURE, even a mismatch is only a suspicion. */
enum mpi_reach { REACH_UNSURE, REACH_NOTHING, REACH_ONE_NODE, REACH_ALL_NODES };

struct mpi_job {
    /* These are those of MPI_COMM_WORLD. nodes has room for each rank's. */
    int rank, size;
    int *nodes;
    enum mpi_reach reach;
    ringd_comm_t group;
};

/* Joins the job, and starts to read the log. If it does not, it has told the user why. */
ringd_status_t ringd_private_mpi_open(struct mpi_log *log, struct mpi_job *job);
/* These are the methods of mpi.Watcher. */
ringd_status_t ringd_private_mpi_drain(void);
ringd_status_t ringd_private_mpi_explain(void);
ringd_status_t ringd_private_mpi_close(void);

/* Shows in ringd status which backend a group stands in for. The whole job's group also says so in the log. */
ringd_status_t ringd_private_stand_in(ringd_comm_t comm, const char *replaced);
/* Fails if any fault is known, although no call may have met it yet. */
ringd_status_t ringd_private_check_group(ringd_comm_t comm);

#endif
