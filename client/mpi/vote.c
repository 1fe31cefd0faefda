/* One rank may have a derived type or device memory where the others have not. So they vote on each large call, through MPI.
 * That also keeps MPI's pending sends moving until all ranks are here, and leaves only calls to ringd that no rank is missing from. */
#include <string.h>
#include <time.h>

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

/* It is a call that does not block, so that MPI can never match it with one of the program's that does. */
static enum vote count_votes(word comm, int vote) {
    word request = 0;
    int status = mpi.Iallreduce((void *)mpi.in_place, &vote, 1, mpi.integer, mpi.min, comm, &request);
    return (status ?: mpi.Wait(&request, mpi.no_status)) == MPI_SUCCESS ? vote : NEVER;
}

static enum vote form(struct team *t) {
    if (!t->group && RINGD(comm_subgroup(job.group, t->members, t->size, 0, &t->group, NULL)) != RINGD_SUCCESS) return NEVER;
    RINGD(private_stand_in(t->group, "MPI"));
    return YES;
}

static ringd_comm_t agree_with(struct comm *c, word comm, bool is_able, enum vote lowest) {
    struct team *t = c->team = c->team ?: team_of(comm, c->size);
    bool has_team = t && is_able && try_lock(&t->is_busy);
    enum vote vote = !t ? lowest : !has_team ? NOT_NOW : t->group ? YES : ONCE_FORMED;
    /* If ringd has had trouble, such as a dead daemon, MPI goes on without it. */
    if (has_team && RINGD(private_check_group(t->group ?: job.group)) != RINGD_SUCCESS) vote = lowest;
    vote = count_votes(comm, vote);
    if (vote == ONCE_FORMED) vote = count_votes(comm, form(t));
    if (vote == YES) return t->group;
    if (has_team) release(c);
    c->may_carry = vote != NEVER;
    return NULL;
}

ringd_comm_t agree(struct comm *c, word comm, bool is_able) { return agree_with(c, comm, is_able, NEVER); }

void release(struct comm *c) { unlock(&c->team->is_busy); }

/* MPI lets a rank leave a broadcast before another has come, and some programs lean on that. So a rank that has waited too long
 * for the others votes against, which it need not wait for either. Its ballot is what MPI still has to finish for that. */
static struct ballot {
    word arrival, count;
    int vote;
    struct ballot *older;
} *ballots;

static bool are_ballots_locked;

static bool has_ended(word *request) {
    int is_done = 0;
    return mpi.Test(request, &is_done, mpi.no_status) != MPI_SUCCESS || is_done;
}

/* Frees those that have ended, and reports whether any is left. */
static bool collect_ballots(struct ballot *added) {
    lock(&are_ballots_locked);
    if (added) added->older = ballots, ballots = added;
    for (struct ballot **place = &ballots, *b; (b = *place);) {
        if (has_ended(&b->arrival) && has_ended(&b->count)) *place = b->older, free(b);
        else place = &b->older;
    }
    bool is_any_left = ballots;
    unlock(&are_ballots_locked);
    return is_any_left;
}

void finish_votes(void) {
    while (collect_ballots(NULL)) continue;
}

static uint64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ULL + now.tv_nsec;
}

ringd_comm_t agree_soon(struct comm *c, word comm, bool is_able, uint64_t patience_ns) {
    word arrival = 0;
    if (mpi.Ibarrier(comm, &arrival) != MPI_SUCCESS) return NULL;
    for (uint64_t deadline = now_ns() + patience_ns; !has_ended(&arrival);) {
        struct ballot *b = now_ns() > deadline ? malloc(sizeof *b) : NULL;
        if (!b) continue;
        *b = (struct ballot){.arrival = arrival, .vote = NOT_NOW};
        mpi.Iallreduce((void *)mpi.in_place, &b->vote, 1, mpi.integer, mpi.min, comm, &b->count);
        collect_ballots(b);
        return NULL;
    }
    /* Such a rank would not hear of a NEVER. */
    return agree_with(c, comm, is_able, NOT_NOW);
}
