/* One rank may have a derived type or device memory where the others have not. So they vote on each large call, through MPI.
 * That also keeps MPI's pending sends moving until all ranks are here, and leaves only calls to ringd that no rank is missing from. */
#include <string.h>

#include "layer.h"

enum { MOST_TEAMS = 64 };

/* The lowest vote wins. */
enum vote { NEVER, NOT_NOW, ONCE_FORMED, YES };

/* All communicators with the same members share one group, which one call at a time may use. */
static struct team {
    int size, *members;
    ringd_comm_t group;
    bool is_busy;
} teams[MOST_TEAMS];

static struct team *team_of(word comm, int size) {
    static bool is_locked;
    int *members = world_ranks(comm, size, false);
    struct team *found = NULL;
    lock(&is_locked);
    for (struct team *t = teams; members && !found && t < teams + MOST_TEAMS; t++) {
        if (!t->members) *t = (struct team){.size = size, .members = members};
        if (t->size == size && !memcmp(t->members, members, size * sizeof *members)) found = t;
    }
    unlock(&is_locked);
    if (!found || found->members != members) free(members);
    return found;
}

void close_teams(void) {
    for (struct team *t = teams; t < teams + MOST_TEAMS && t->members; t++) RINGD(comm_close(t->group));
}

static enum vote count_votes(word comm, int vote) {
    return mpi.Allreduce((void *)mpi.in_place, &vote, 1, mpi.integer, mpi.min, comm) == MPI_SUCCESS ? vote : NEVER;
}

/* MPI may let a rank leave a vote while its own is still queued behind its earlier sends, and moves those only during a call.
 * So the first call of ringd's after a vote has this as its options, and is ended by await_beside_mpi. */
#define BRIEFLY(stored) (&(ringd_options_t){.struct_size = sizeof(ringd_options_t), .request = stored, .patience_ms = 1})

static ringd_status_t await_beside_mpi(const struct comm *c, word comm, ringd_status_t result, const ringd_request_t *request) {
    /* A probe moves nothing if it finds a message, so it looks for an unlikely one. */
    enum { UNLIKELY_TAG = 32749 };
    for (; result == RINGD_IN_PROGRESS; result = RINGD(request_test(*request))) {
        mpi.Iprobe(c->rank, UNLIKELY_TAG, comm, &(int){0}, (word[8]){0});
        sched_yield();
    }
    if (*request) RINGD(request_free(*request));
    return result;
}

static enum vote form(const struct comm *c, word comm) {
    struct team *t = c->team;
    ringd_request_t request = NULL;
    ringd_status_t started = t->group ? RINGD_SUCCESS : RINGD(comm_subgroup(job.group, t->members, t->size, 0, &t->group, BRIEFLY(&request)));
    if (await_beside_mpi(c, comm, started, &request) != RINGD_SUCCESS) return NEVER;
    RINGD(private_stand_in(t->group, "MPI"));
    return YES;
}

/* Returns the group once all ranks have left the vote. After a fault here, the carried call fails too, and reports it. */
static ringd_comm_t meet(const struct comm *c, word comm) {
    ringd_request_t request = NULL;
    await_beside_mpi(c, comm, RINGD(barrier(c->team->group, BRIEFLY(&request))), &request);
    return c->team->group;
}

ringd_comm_t agree(struct comm *c, word comm, bool is_able) {
    struct team *t = c->team = c->team ?: team_of(comm, c->size);
    bool has_team = t && is_able && try_lock(&t->is_busy);
    enum vote vote = !t ? NEVER : !has_team ? NOT_NOW : t->group ? YES : ONCE_FORMED;
    /* If ringd has had trouble, such as a dead daemon, MPI goes on without it. */
    if (has_team && RINGD(private_check_group(t->group ?: job.group)) != RINGD_SUCCESS) vote = NEVER;
    vote = count_votes(comm, vote);
    if (vote == ONCE_FORMED && has_team) vote = count_votes(comm, form(c, comm));
    if (vote == YES && has_team) return meet(c, comm);
    if (has_team) release(c);
    c->may_carry = vote != NEVER;
    return NULL;
}

void release(struct comm *c) { unlock(&c->team->is_busy); }
