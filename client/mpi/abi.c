/* Open MPI's handles are the addresses of its variables. Those of MPICH, Intel MPI, MVAPICH and Cray MPICH are fixed numbers. */
#define _GNU_SOURCE
#include <stdio.h>
#include <string.h>

#include "layer.h"

struct mpi mpi;

struct named {
    const char *open_mpi;
    word mpich;
    struct builtin builtin;
};

#define NUMBER(open_mpi, mpich, name, dtype, bytes) {open_mpi, mpich, {0, name, dtype, bytes, 1, false}}
#define UNSIGNED(open_mpi, mpich, bits) {open_mpi, mpich, {0, "int" #bits, RINGD_INT##bits, bits / 8, 1, true}}
#define SIGNED(open_mpi, mpich, bits) NUMBER(open_mpi, mpich, "int" #bits, RINGD_INT##bits, bits / 8)

/* The commonest come first. Types that hold the same bits have the same name, since programs mix them. */
static struct named types[] = {
    NUMBER("double", 0x4c00080b, "float64", RINGD_FLOAT64, 8),
    NUMBER("float", 0x4c00040a, "float32", RINGD_FLOAT32, 4),
    SIGNED("int", 0x4c000405, 32),
    NUMBER("byte", 0x4c00010d, "int8", 0, 1),
    NUMBER("char", 0x4c000101, "int8", 0, 1),
    SIGNED("long", 0x4c000807, 64),
    SIGNED("long_long_int", 0x4c000809, 64),
    SIGNED("int64_t", 0x4c00083a, 64),
    SIGNED("int32_t", 0x4c000439, 32),
    SIGNED("short", 0x4c000203, 16),
    SIGNED("int16_t", 0x4c000238, 16),
    SIGNED("signed_char", 0x4c000118, 8),
    SIGNED("int8_t", 0x4c000137, 8),
    UNSIGNED("unsigned", 0x4c000406, 32),
    UNSIGNED("unsigned_long", 0x4c000808, 64),
    UNSIGNED("unsigned_long_long", 0x4c000819, 64),
    UNSIGNED("uint64_t", 0x4c00083e, 64),
    UNSIGNED("uint32_t", 0x4c00043d, 32),
    UNSIGNED("unsigned_short", 0x4c000204, 16),
    UNSIGNED("uint16_t", 0x4c00023c, 16),
    UNSIGNED("unsigned_char", 0x4c000102, 8),
    UNSIGNED("uint8_t", 0x4c00013b, 8),
    {"c_float_complex", 0x4c000840, {0, "complex64", RINGD_FLOAT32, 8, 2, false}},
    {"c_double_complex", 0x4c001041, {0, "complex128", RINGD_FLOAT64, 16, 2, false}},
    {0},
};

#define OP(open_mpi, mpich, text, op) {"op_" open_mpi, mpich, {.name = text, .ringd = op}}

static struct named ops[] = {
    OP("sum", 0x58000003, "MPI_SUM", RINGD_SUM),   OP("max", 0x58000001, "MPI_MAX", RINGD_MAX),
    OP("min", 0x58000002, "MPI_MIN", RINGD_MIN),   OP("prod", 0x58000004, "MPI_PROD", RINGD_PROD),
    OP("land", 0x58000005, "MPI_LAND", 0),         OP("band", 0x58000006, "MPI_BAND", RINGD_AND),
    OP("lor", 0x58000007, "MPI_LOR", 0),           OP("bor", 0x58000008, "MPI_BOR", RINGD_OR),
    OP("lxor", 0x58000009, "MPI_LXOR", 0),         OP("bxor", 0x5800000a, "MPI_BXOR", RINGD_XOR),
    OP("minloc", 0x5800000b, "MPI_MINLOC", 0),     OP("maxloc", 0x5800000c, "MPI_MAXLOC", 0),
    {0},
};

static const struct builtin *find(const struct named *table, word handle) {
    for (; table->open_mpi; table++) {
        if (is(handle, table->builtin.handle)) return &table->builtin;
    }
    return NULL;
}

const struct builtin *find_type(word type) { return find(types, type); }

const struct builtin *find_op(word op) { return find(ops, op); }

/* A variable that Open MPI lacks gets an address that no handle has. */
static word handle_of(const struct binding *b, const char *open_mpi, word mpich) {
    if (!mpi.die) return mpich;
    char name[64];
    snprintf(name, sizeof name, "ompi_mpi_%s", open_mpi);
    return (word)(find_symbol(b, name) ?: &mpi);
}

/* A library with MPI 5's standard ABI, or one that translates for another, may give that other's name and have other handles. */
static bool is_native(void *function) {
    const char *path = file_of(function), *file = basename(path);
    return !strncmp(file, "libmpi", 6) && !strstr(file, "abi") && !strstr(file, "trampoline") && !strstr(path, "wi4mpi");
}

const char *identify(const struct binding *b) {
    static char version[1 << 15]; /* the most that any MPI writes */
    int length, (*get_version)(char *, int *) = find_symbol(b, "PMPI_Get_library_version");
    if (!get_version || get_version(version, &length) != MPI_SUCCESS) return "";
    bool is_mpich = strstr(version, "MPICH") || strstr(version, "MVAPICH") || strstr(version, "Intel(R) MPI");
    mpi.die = is_mpich ? NULL : find_symbol(b, "ompi_mpi_errors_are_fatal_comm_handler");
    bool is_known = is_native(get_version) && (is_mpich || mpi.die);
#define FIND(name, ...) is_known = is_known && (mpi.name = find_symbol(b, "PMPI_" #name));
    MPI_FUNCTIONS(FIND)
    if (!is_known) return version;

    mpi.mask = is_mpich ? UINT32_MAX : UINTPTR_MAX;
    mpi.world = handle_of(b, "comm_world", 0x44000000), mpi.no_comm = handle_of(b, "comm_null", 0x04000000);
    mpi.self = handle_of(b, "comm_self", 0x44000001);
    mpi.integer = handle_of(b, "int", 0x4c000405), mpi.no_type = handle_of(b, "datatype_null", 0x0c000000);
    mpi.min = handle_of(b, "op_min", 0x58000002), mpi.fatal = handle_of(b, "errors_are_fatal", 0x54000000);
    mpi.in_place = is_mpich ? -1 : 1, mpi.any_source = is_mpich ? -2 : -1;
    /* The classes of errors below MPI_ERR_UNKNOWN are those of bad arguments. */
    mpi.first_failure = is_mpich ? 13 : 14, mpi.other_error = is_mpich ? 15 : 16;
    for (struct named *type = types; type->open_mpi; type++) type->builtin.handle = handle_of(b, type->open_mpi, type->mpich);
    for (struct named *op = ops; op->open_mpi; op++) op->builtin.handle = handle_of(b, op->open_mpi, op->mpich);
    return NULL;
}

/* This also serves an MPI that ringd does not know. */
int *narrow_list(struct binding *b, word list, word comm, bool is_local) {
    int is_inter = 0, size = 0, (*ask)(word, int *) = next_of(b, STUB_TEST_INTER, "MPI_Comm_test_inter");
    if (!list || !ask || ask(comm, &is_inter) != MPI_SUCCESS) return NULL;
    ask = is_inter && !is_local ? next_of(b, STUB_REMOTE_SIZE, "MPI_Comm_remote_size") : next_of(b, STUB_SIZE, "MPI_Comm_size");
    int *narrowed = ask && ask(comm, &size) == MPI_SUCCESS ? calloc(size, sizeof *narrowed) : NULL;
    for (int i = 0; narrowed && i < size; i++) {
        narrowed[i] = ((const int64_t *)list)[i];
        if (narrowed[i] != ((const int64_t *)list)[i]) return free(narrowed), NULL; /* MPI refuses that */
    }
    return narrowed;
}
