/* Makes a group for each clique.
 *
 * XLA asks for one with MPI_Comm_split of the world, but only the clique's members do so, and they give only its first device and
 * their own place. That is too little: a mesh's first row and first column look alike, and a real MPI hangs or mixes them up unless
 * all ranks split in step. XLA does have the members at hand, in the CpuCliqueKey that its frame points at, so they are read from there.
 * The plugin tries that on each jaxlib before it relies on it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#include "trampoline.h"

struct ringd ringd;

static struct {
    /* It is NULL during the plugin's trial. */
    ringd_comm_t group;
    /* Each rank's device, by its global id. */
    int *devices, size;
    int trials_passed;
} job;

/* The start of an xla::CliqueKey: its table of virtual functions, and a vector of devices. */
struct key {
    uintptr_t table;
    const int32_t *begin, *end;
};

/* Reads through the kernel, so that what is no pointer only fails. */
static bool peek(uintptr_t address, void *into, size_t bytes) {
    return process_vm_readv(getpid(), &(struct iovec){into, bytes}, 1, &(struct iovec){(void *)address, bytes}, 1, 0) == (ssize_t)bytes;
}

/* The C++ ABI puts a class's type_info before its table, and the class's name second in that. */
static bool read_key(uintptr_t address, struct key *key) {
    static const char wanted[] = "N3xla3cpu12CpuCliqueKeyE";
    char name[sizeof wanted];
    uintptr_t info, text;
    return peek(address, key, sizeof *key) && peek(key->table - sizeof info, &info, sizeof info) && peek(info + sizeof info, &text, sizeof text) &&
           peek(text, name, sizeof name) && !memcmp(name, wanted, sizeof name);
}

static __thread struct key asked;

/* Where a function saves the registers that calls preserve, in words from its frame pointer. */
#ifdef __x86_64__
enum { FIRST_SAVED = -5, LAST_SAVED = -1 };
#else
enum { FIRST_SAVED = 2, LAST_SAVED = 13 };
#endif

/* This is XLA's first call for a new clique. XLA needs its pointer to the key afterwards, so that is in a register that calls
 * preserve. The builtin has this function save all those at the top of its frame. */
EXPORT int MPIABI_Is_thread_main(int *flag) {
    __builtin_unwind_init();
    const uintptr_t *frame = __builtin_frame_address(0);
    bool is_found = false;
    for (int i = FIRST_SAVED; i <= LAST_SAVED && !is_found; i++) is_found = read_key(frame[i], &asked);
    if (!is_found) asked = (struct key){0};
    *flag = 1;
    return 0;
}

static int rank_of(int device) {
    for (int rank = 0; rank < job.size; rank++) {
        if (job.devices[rank] == device) return rank;
    }
    return -1;
}

/* Returns why the clique cannot form, or NULL. */
static const char *form(struct clique *clique, int first, int place) {
    ptrdiff_t size = asked.end - asked.begin;
    if (place >= size || size > (job.group ? job.size : 2) || asked.begin[0] != first) return "ringd cannot tell which devices XLA means";
    clique->size = size;
    if (!job.group) {
        if (size == 2 && first == 0 && asked.begin[1] == 1) __atomic_add_fetch(&job.trials_passed, 1, __ATOMIC_RELAXED);
        return "this is only a trial";
    }
    int *ranks = malloc(size * sizeof *ranks);
    if (!ranks) return "no memory is left";
    bool is_whole = size == job.size;
    for (int i = 0; i < size; i++) is_whole &= (ranks[i] = rank_of(asked.begin[i])) == i;
    clique->group = is_whole ? job.group : NULL;
    ringd_status_t status = is_whole ? RINGD_SUCCESS : ringd.comm_subgroup(job.group, ranks, size, 0, &clique->group, NULL);
    free(ranks);
    return status == RINGD_SUCCESS ? NULL : ringd.last_error()->message;
}

/* XLA ignores what this returns, so a clique that has failed says so in its first call. */
EXPORT int MPIABI_Comm_split(void *world, int first, int place, struct clique **made) {
    struct clique *clique = *made = calloc(1, sizeof *clique);
    if (!clique) return refuse("no memory is left");
    clique->rank = place, clique->size = place + 1;
    const char *failure = form(clique, first, place);
    clique->failure = failure ? strdup(failure) : NULL;
    return 0;
}

int check_clique(const struct clique *clique) { return clique && clique->group ? 0 : refuse(clique && clique->failure ? clique->failure : "no memory is left"); }

/* The world is NULL. XLA only logs its rank and size. */
EXPORT int MPIABI_Comm_rank(const struct clique *clique, int *rank) { return *rank = clique ? clique->rank : 0, 0; }

EXPORT int MPIABI_Comm_size(const struct clique *clique, int *size) { return *size = clique ? clique->size : 1, 0; }

EXPORT int MPIABI_Comm_free(struct clique **clique) {
    if (!*clique) return 0;
    if ((*clique)->group && (*clique)->group != job.group) ringd.comm_close((*clique)->group);
    free((*clique)->failure), free(*clique);
    return 0;
}

/* ---- For the plugin ---- */

/* Counts the trial's devices that have found their clique since the last time. */
EXPORT int ringd_jax_trials_passed(void) { return __atomic_exchange_n(&job.trials_passed, 0, __ATOMIC_RELAXED); }

/* Python's own handlers come too early for this: JAX's last collectives may still be running behind them. */
static void leave(int code, void *unused) { ringd.comm_close(job.group); }

/* Takes libringd.so's handle, the whole job's group, and each rank's device. It reports success. */
EXPORT int ringd_jax_serve(void *library, ringd_comm_t group, const int *devices, int size) {
#define FIND(name) && (ringd.name = dlsym(library, "ringd_" #name))
    if (!((job.devices = realloc(job.devices, size * sizeof *devices)) RINGD_FUNCTIONS(FIND))) return false;
    if (!job.group) on_exit(leave, NULL);
    memcpy(job.devices, devices, size * sizeof *devices);
    job.group = group, job.size = size;
    return true;
}
