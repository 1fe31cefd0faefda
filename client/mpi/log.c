/* Describes each call and writes it to the log, which Go reads behind the program. */
#include "layer.h"

struct mpi_log calls;

static bool is_locked;

static void append_locked(const struct mpi_event *event) {
    bool is_full = calls.written - __atomic_load_n(&calls.drained, __ATOMIC_ACQUIRE) == LOG_EVENTS;
    if (is_full && RINGD(private_mpi_drain()) != RINGD_SUCCESS) return;
    calls.events[calls.written % LOG_EVENTS] = *event;
    __atomic_store_n(&calls.written, calls.written + 1, __ATOMIC_RELEASE);
}

void append(const struct mpi_event *event) {
    lock(&is_locked);
    append_locked(event);
    unlock(&is_locked);
}

/* The log has one current call. So a rank may count as busy, or as in no call, while another of its threads waits. */
void enter(struct mpi_event *event, const struct comm *c, const char *name, uintptr_t caller) {
    /* The caller's address is that of the instruction after the call, which may be on the next line. */
    event->call.name = name, event->site = caller - 1, event->handle = c ? c->handle : 0;
    lock(&is_locked);
    __atomic_store_n(&calls.calls, calls.calls + 1, __ATOMIC_RELAXED);
    if (event->role == ROLE_COLLECTIVE) append_locked(event);
    calls.current = *event;
    __atomic_store_n(&calls.is_inside, 1, __ATOMIC_RELEASE);
    unlock(&is_locked);
}

/* A call with bad arguments was never made. Any other error may be how MPI has met a mismatch. */
void note_error(struct mpi_event *event, int status) {
    int class = 0;
    if (event->role != ROLE_COLLECTIVE || mpi.Error_class(status, &class) != MPI_SUCCESS) return;
    if (class < mpi.first_failure) {
        event->role = ROLE_REFUSAL;
        append(event);
    } else {
        RINGD(private_mpi_explain());
    }
}

int leave(struct mpi_event *event, int status) {
    if (status != MPI_SUCCESS) note_error(event, status);
    __atomic_store_n(&calls.is_inside, 0, __ATOMIC_RELEASE);
    return status;
}

uint64_t bytes_of(int64_t count, word type) {
    if (count <= 0 || is(type, mpi.no_type) || is(type, 0)) return 0;
    const struct builtin *builtin = find_type(type);
    int64_t bytes = builtin ? builtin->bytes : 0;
    if (!builtin) mpi.Type_size_x(type, &bytes);
    return (uint64_t)count * bytes;
}

/* The two sides of an intercommunicator name the root differently, and have sizes of their own. */
struct mpi_event rooted(const struct comm *c, int root) {
    return (struct mpi_event){.call.root = c->is_inter ? NO_RANK : root, .role = ROLE_COLLECTIVE};
}

/* Ranks may describe the same data with different types. A call with no data is not compared, since MPI does not miss a rank that skips it. */
struct mpi_event moving(const struct comm *c, int64_t count, word type, int root) {
    struct mpi_event event = rooted(c, root);
    if (c->is_inter) return event;
    event.call.type = "bytes", event.call.count = bytes_of(count, type);
    return event.call.count ? event : any_wait();
}

struct mpi_event reducing(const struct comm *c, int64_t count, word type, word op, int root) {
    struct mpi_event event = moving(c, count, type, root);
    if (!event.call.count) return event;
    const struct builtin *known_op = find_op(op), *known_type = known_op ? find_type(type) : NULL;
    event.call.op = known_op ? known_op->name : "an op of the program's";
    if (known_type) event.call.type = known_type->name, event.call.count = count;
    return event;
}

/* The two families have swapped the numbers of MPI_ANY_SOURCE and MPI_PROC_NULL. */
struct mpi_event message(int to, int send_tag, int from, int receive_tag) {
    return (struct mpi_event){.call.root = NO_RANK, .role = ROLE_MESSAGE, .to = to < 0 ? NO_RANK : to, .send_tag = send_tag,
                              .from = from == mpi.any_source ? ANY : from < 0 ? NO_RANK : from, .receive_tag = receive_tag};
}

struct mpi_event any_wait(void) { return message(NOBODY, ANY, mpi.any_source, ANY); }
