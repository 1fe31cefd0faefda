/* Loads libringd.so once MPI has started, and lets go of it once MPI has ended. */
#include <ctype.h>
#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "layer.h"

struct ringd ringd;
struct mpi_job job;
static uintptr_t finalized_from = 1;

/* AddressSanitizer ends a program in which any library comes before its own, although this one takes none of its functions. */
EXPORT const char *__asan_default_options(void) { return "verify_asan_link_order=0"; }

/* Only the launcher's first rank speaks. */
static void leave_alone(const char *why, const char *detail) {
    const char *rank = getenv("RINGD_TASK_RANK");
    int length = 0;
    while (length < 200 && (isprint((unsigned char)detail[length]) || detail[length] == '\t')) length++;
    if (!rank || !strcmp(rank, "0")) fprintf(stderr, "ringd: this job's MPI is left alone, since %s%s%.*s\n", why, length ? ": " : "", length, detail);
}

/* Go needs those that a thread raises itself. */
sigset_t hold_signals(void) {
    static const int needed[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS};
    sigset_t held, before;
    sigfillset(&held);
    for (size_t i = 0; i < sizeof needed / sizeof *needed; i++) sigdelset(&held, needed[i]);
    sigprocmask(SIG_BLOCK, &held, &before);
    return before;
}

/* Go's runtime would end the process. */
static bool lacks_addresses(void) {
    const size_t needed = 1200 << 20;
    void *trial = mmap(NULL, needed, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return trial == MAP_FAILED || munmap(trial, needed);
}

static bool load_library(void) {
    char path[PATH_MAX];
    void *library = path_beside("libringd.so.1", path, sizeof path) ? dlopen(path, RTLD_NOW) : NULL;
#define FIND(name) && (ringd.name = dlsym(library, "ringd_" #name))
    return library RINGD_FUNCTIONS(FIND);
}

/* MPI_Finalize starts with the callbacks on MPI_COMM_SELF, the oldest last. Until this one, the others may still make collectives. */
static int on_finalize(word comm, int key, void *value, void *state) {
    enter(&(struct mpi_event){.call.root = NO_RANK, .role = ROLE_FINALIZE}, find_comm(mpi.world), "MPI_Finalize", finalized_from);
    return MPI_SUCCESS;
}

static int copy_nothing(word comm, int key, void *state, void *old, void *new, int *has_it) { return *has_it = 0; }

static int started(const struct binding *b, int status) {
    static bool has_tried;
    if (status != MPI_SUCCESS || has_tried) return status;
    const char *unknown = identify(b);
    if (unknown) {
        leave_alone("ringd does not know it", unknown);
        return status;
    }
    has_tried = true;
    word parent = 0;
    mpi.Comm_get_parent(&parent), mpi.Comm_rank(mpi.world, &job.rank), mpi.Comm_size(mpi.world, &job.size);
    /* A process on its own, or one that a rank has spawned, is no rank of the job. */
    if (job.size == 1 || parent != mpi.no_comm || !(job.nodes = calloc(job.size, sizeof *job.nodes))) return status;
    if (lacks_addresses()) {
        leave_alone("ulimit -v leaves no 1200 MiB for ringd", "");
    } else if (!load_library()) {
        leave_alone("ringd's library cannot be loaded", dlerror() ?: "");
    } else if (ringd.private_mpi_open(&calls, &job) == RINGD_SUCCESS) {
        int key;
        mpi.Comm_create_keyval(copy_nothing, on_finalize, &key, NULL), mpi.Comm_set_attr(mpi.self, key, NULL);
        follow_world();
        delay_fatal_errors();
        mpi.watched = b->init;
    }
    return status;
}

EXPORT int MPI_Init(word argc, word argv) {
    const struct binding *b = binding_of(CALLER);
    int (*next)(word, word) = b->init;
    return next ? started(b, next(argc, argv)) : NO_MPI;
}

EXPORT int MPI_Init_thread(word argc, word argv, int required, word provided) {
    const struct binding *b = binding_of(CALLER);
    int (*next)(word, word, int, word) = find_next(b, "MPI_Init_thread");
    return next ? started(b, next(argc, argv, required, provided)) : NO_MPI;
}

EXPORT int MPI_Finalize(void) {
    const struct binding *b = binding_of(CALLER);
    int (*next)(void) = find_next(b, "MPI_Finalize");
    if (!next) return NO_MPI;
    if (!is_watched(b)) return next();
    struct mpi_event event = any_wait();
    enter(&event, NULL, "MPI_Finalize", finalized_from = CALLER);
    int status = leave(&event, next());
    mpi.watched = NULL;
    close_teams();
    RINGD(private_mpi_close());
    return status;
}
