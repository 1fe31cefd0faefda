/* Each communicator that is followed has a struct comm as an attribute. So MPI itself tells of its duplicates and of its end. */
#include "layer.h"

static struct comm world;
static word world_group;
static int key;
__thread const struct comm *duplicated;

struct comm *find_comm(word comm) {
    if (is(comm, mpi.world)) return &world;
    struct comm *found;
    int has_it = 0;
    /* The program's own call is to refuse a communicator that is none. */
    if (!is(comm, mpi.no_comm) && !is(comm, 0)) mpi.Comm_get_attr(comm, key, &found, &has_it);
    return has_it ? found : NULL;
}

static struct comm *numbered(const struct comm *described) {
    static uint64_t last_handle = WORLD_HANDLE;
    struct comm *c = malloc(sizeof *c);
    if (c) *c = *described, c->handle = __atomic_add_fetch(&last_handle, 1, __ATOMIC_RELAXED);
    return c;
}

static int on_duplicate(word comm, int key, void *state, struct comm *old, struct comm **new, int *has_it) {
    *has_it = old == duplicated && (*new = numbered(old));
    if (*has_it) append(&(struct mpi_event){.handle = (*new)->handle, .parent = old->handle, .role = ROLE_MADE});
    return MPI_SUCCESS;
}

static int on_free(word comm, int key, struct comm *c, void *state) {
    if (c == &world) return MPI_SUCCESS;
    append(&(struct mpi_event){.handle = c->handle, .role = ROLE_FREED});
    free(c);
    return MPI_SUCCESS;
}

static void place(struct comm *c, const int *members) {
    int on_first_node = 1;
    for (int i = 1; i < c->size; i++) on_first_node += job.nodes[members ? members[i] : i] == job.nodes[members ? members[0] : 0];
    c->layout = on_first_node == c->size ? ONE_NODE : on_first_node > 1 ? SEVERAL_PER_NODE : ONE_PER_NODE;
    c->may_carry = !c->is_inter && job.reach >= (c->layout == ONE_NODE ? REACH_ONE_NODE : REACH_ALL_NODES);
}

void follow_world(void) {
    world = (struct comm){.handle = WORLD_HANDLE, .rank = job.rank, .size = job.size};
    place(&world, NULL);
    mpi.Comm_group(mpi.world, &world_group);
    mpi.Comm_create_keyval(on_duplicate, on_free, &key, NULL);
    mpi.Comm_set_attr(mpi.world, key, &world);
}

int *world_ranks(word comm, int size, bool is_remote) {
    int *ranks = calloc(2 * (size_t)size, sizeof *ranks);
    word group = 0;
    bool is_known = ranks && (is_remote ? mpi.Comm_remote_group : mpi.Comm_group)(comm, &group) == MPI_SUCCESS;
    if (is_known) {
        for (int i = 0; i < size; i++) ranks[size + i] = i;
        is_known = mpi.Group_translate_ranks(group, size, ranks + size, world_group, ranks) == MPI_SUCCESS;
        mpi.Group_free(&group);
    }
    /* A process that was spawned or has connected has no rank in the world. */
    for (int i = 0; is_known && i < size; i++) is_known = ranks[i] >= 0;
    return is_known ? ranks : (free(ranks), NULL);
}

void adopt(const struct comm *parent, int tag, word stored) {
    word comm = mpi.mask == UINT32_MAX ? *(uint32_t *)stored : *(word *)stored;
    if (comm == mpi.no_comm) return;
    struct comm described = {0};
    int is_inter = 0, remotes = 0;
    mpi.Comm_rank(comm, &described.rank), mpi.Comm_size(comm, &described.size), mpi.Comm_test_inter(comm, &is_inter);
    if ((described.is_inter = is_inter)) mpi.Comm_remote_size(comm, &remotes);
    if (described.size + remotes == 1) return;
    int *local = world_ranks(comm, described.size, false), *remote = is_inter ? world_ranks(comm, remotes, true) : NULL;
    struct mpi_sides *sides = local && (remote || !is_inter) ? malloc(sizeof *sides) : NULL;
    struct comm *c = sides ? numbered(&described) : NULL;
    if (!c) {
        free(local), free(remote), free(sides);
        return;
    }
    place(c, local);
    *sides = (struct mpi_sides){tag, c->size, remotes, local, remote};
    append(&(struct mpi_event){.handle = c->handle, .parent = parent ? parent->handle : 0, .sides = sides, .role = ROLE_MADE});
    mpi.Comm_set_attr(comm, key, c);
}
