/* libringd-mpi.so, which ringd run preloads into every process of a job. It stands in front of the program's own MPI, and
 * hands on whatever it does not take. Until a process has called MPI_Init, it does nothing else, and loads nothing.
 *
 * It is built without an MPI. Every handle fits a word, and both kinds of processor pass a smaller argument in a word's place. */
#ifndef RINGD_LAYER_H
#define RINGD_LAYER_H

#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdlib.h>

#include "../c/private.h"

#define EXPORT __attribute__((visibility("default")))
#define CALLER ((uintptr_t)__builtin_return_address(0))

/* A handle or a pointer. */
typedef uintptr_t word;

/* Whatever a status means to an MPI, only 0 is success. */
enum { MPI_SUCCESS = 0, NO_MPI = 16 };
/* A partner that no MPI takes for MPI_ANY_SOURCE. */
enum { NOBODY = INT32_MIN };

static inline bool try_lock(bool *is_locked) { return !__atomic_test_and_set(is_locked, __ATOMIC_ACQUIRE); }
static inline void unlock(bool *is_locked) { __atomic_clear(is_locked, __ATOMIC_RELEASE); }
static inline void lock(bool *is_locked) {
    while (!try_lock(is_locked)) sched_yield();
}

/* ---- binding.c: the functions that the program would have called without ringd ---- */

/* The places in a binding's table. The generated stubs have those from FIRST_STUB on. */
enum { STUB_SET_HANDLER, STUB_GET_HANDLER, STUB_TEST_INTER, STUB_SIZE, STUB_REMOTE_SIZE, FIRST_STUB, MOST_STUBS = 96 };

/* Each program or library has its own, since Python loads them apart, and one may bring a make-believe MPI with it. */
struct binding {
    uintptr_t start, end;
    /* has_own says that the object's dependencies include an MPI. */
    const char *object;
    bool has_own;
    void *init, *next[MOST_STUBS];
    struct binding *older;
};

extern struct binding *bindings;

struct binding *bind_object(uintptr_t caller);
/* Both return NULL if there is no such name. find_next passes over this library's own. */
void *find_next(const struct binding *, const char *name);
void *find_symbol(const struct binding *, const char *name);
/* Returns "" for the program itself. */
const char *file_of(const void *address);
/* Writes the path of a file that lies beside this library, and reports whether it fits. */
bool path_beside(const char *name, char *path, size_t room);

static inline struct binding *binding_of(uintptr_t caller) {
    for (struct binding *b = __atomic_load_n(&bindings, __ATOMIC_ACQUIRE); b; b = b->older) {
        if (caller >= b->start && caller < b->end) return b;
    }
    return bind_object(caller);
}

static inline void *next_of(struct binding *b, int stub, const char *name) {
    static char absent;
    void *next = __atomic_load_n(&b->next[stub], __ATOMIC_RELAXED);
    if (!next) __atomic_store_n(&b->next[stub], next = find_next(b, name) ?: &absent, __ATOMIC_RELAXED);
    return next == &absent ? NULL : next;
}

/* ---- abi.c: the handles and functions of the two families of MPI ---- */

#define MPI_FUNCTIONS(F) \
    F(Comm_rank, word, int *) F(Comm_size, word, int *) F(Comm_remote_size, word, int *) F(Comm_test_inter, word, int *) \
    F(Comm_group, word, word *) F(Comm_remote_group, word, word *) F(Comm_get_parent, word *) F(Group_free, word *) \
    F(Group_translate_ranks, word, int, const int *, word, int *) F(Type_size_x, word, int64_t *) \
    F(Comm_create_keyval, void *, void *, int *, void *) F(Comm_set_attr, word, int, void *) F(Comm_get_attr, word, int, void *, int *) \
    F(Comm_create_errhandler, void *, word *) F(Comm_set_errhandler, word, word) F(Comm_get_errhandler, word, word *) \
    F(Errhandler_free, word *) F(Comm_call_errhandler, word, int) F(Error_class, int, int *) \
    F(Allreduce, const void *, void *, int, word, word, word) F(Iprobe, int, int, word, int *, void *)

/* A built-in type or op. ringd is 0 for one that ringd does not have. */
struct builtin {
    word handle;
    const char *name;
    int ringd;
    /* A type's size, and how many of ringd's elements it holds. */
    int bytes, parts;
    bool is_unsigned;
};

extern struct mpi {
    /* The MPI_Init of the MPI that is watched, or NULL. */
    void *watched;
    /* The bits of a word that a handle has. */
    word mask;
    word world, self, no_comm, no_type, integer, min, fatal, in_place;
    int any_source, first_failure, other_error;
    void (*die)(word *comm, int *code, const char *function, void *end);
#define DECLARE(name, ...) int (*name)(__VA_ARGS__);
    MPI_FUNCTIONS(DECLARE)
#undef DECLARE
} mpi;

/* Fills that in, and returns NULL, or else the name of an MPI that ringd does not know. */
const char *identify(const struct binding *);
const struct builtin *find_type(word), *find_op(word);
/* Gives a list of 64-bit counts, one for each rank, as ints. The caller frees it. */
int *narrow_list(struct binding *, word list, word comm, bool is_local);

static inline bool is(word handle, word other) { return (handle & mpi.mask) == other; }
static inline bool is_watched(const struct binding *b) { return mpi.watched && b->init == mpi.watched; }
/* MPI refuses a count that is negative. */
static inline int narrow(int64_t count) { return count == (int)count ? count : -1; }

/* ---- start.c: from MPI_Init to MPI_Finalize ---- */

#define RINGD_FUNCTIONS(F) \
    F(private_mpi_open) F(private_mpi_drain) F(private_mpi_explain) F(private_mpi_close) F(private_stand_in) \
    F(private_check_group) F(comm_subgroup) F(comm_close) F(last_error) F(all_reduce) F(all_gather) F(reduce_scatter) \
    F(all_to_all) F(barrier) F(request_test) F(request_free)

extern struct ringd {
#define DECLARE(name) __typeof__(ringd_##name) *name;
    RINGD_FUNCTIONS(DECLARE)
#undef DECLARE
} ringd;

extern struct mpi_job job;

/* Makes a call of ringd's with the program's signals held back. Their handlers know nothing of Go, and would overrun its small stacks. */
#define RINGD(call) \
    ({ \
        sigset_t mask = hold_signals(); \
        ringd_status_t result_ = ringd.call; \
        sigprocmask(SIG_SETMASK, &mask, NULL); \
        result_; \
    })
sigset_t hold_signals(void);

/* ---- communicators.c ---- */

struct comm {
    uint64_t handle;
    int rank, size;
    bool is_inter, may_carry;
    /* The node of the first member stands for all. */
    enum { ONE_NODE, SEVERAL_PER_NODE, ONE_PER_NODE } layout;
    struct team *team;
};

/* It is set while this thread duplicates a communicator. Open MPI also copies attributes in calls that only some ranks make. */
extern __thread const struct comm *duplicated;

void follow_world(void);
/* Returns NULL for a communicator that is not followed. */
struct comm *find_comm(word comm);
/* Follows the communicator that a call has stored. Duplicates are followed without it. */
void adopt(const struct comm *parent, int tag, word stored);
/* Lists one side of a communicator as ranks of the world, or returns NULL. The caller frees it. */
int *world_ranks(word comm, int size, bool is_remote);

/* ---- log.c: what ringd is told of each call ---- */

extern struct mpi_log calls;

void append(const struct mpi_event *);
void enter(struct mpi_event *, const struct comm *, const char *name, uintptr_t caller);
int leave(struct mpi_event *, int status);
void note_error(struct mpi_event *, int status);
uint64_t bytes_of(int64_t count, word type);

/* These describe a call, for calls.txt. */
struct mpi_event rooted(const struct comm *, int root), moving(const struct comm *, int64_t count, word type, int root),
    reducing(const struct comm *, int64_t count, word type, word op, int root), message(int to, int send_tag, int from, int receive_tag),
    any_wait(void);

/* ---- errors.c ---- */

void delay_fatal_errors(void);

/* ---- carry.c: each reports whether ringd has made the call, and then sets its status ---- */

bool carry_all_reduce(struct comm *, word comm, word in, word out, int64_t count, word type, word op, int *status);
bool carry_reduce_scatter(struct comm *, word comm, word in, word out, int64_t count, word type, word op, int *status);
bool carry_all_gather(struct comm *, word comm, word in, int64_t in_count, word in_type, word out, int64_t count, word type, int *status);
bool carry_all_to_all(struct comm *, word comm, word in, int64_t in_count, word in_type, word out, int64_t count, word type, int *status);

/* ---- vote.c ---- */

/* Returns a group if all ranks are able to use it, and the caller must then release it. */
ringd_comm_t agree(struct comm *, word comm, bool is_able);
void release(struct comm *);
void close_teams(void);

#endif
