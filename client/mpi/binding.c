/* Finds the functions that a program or library would have been linked to without ringd. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <string.h>

#include "layer.h"

/* musl lacks these, and would refuse to start even a program that has nothing to do with MPI. */
#pragma weak _r_debug
#pragma weak dladdr1

struct binding *bindings;

static bool is_own(void *symbol) {
    Dl_info own, other;
    return dladdr(&bindings, &own) && dladdr(symbol, &other) && own.dli_fbase == other.dli_fbase;
}

/* Looks in an object and its dependencies. The program's own would include this library. */
static void *find_below(const char *file, const char *name) {
    void *object = file && *file ? dlopen(file, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    if (!object) return NULL;
    void *symbol = dlsym(object, name);
    /* An object that has the symbol stays open, so that the symbol stays valid. */
    if (symbol && !is_own(symbol)) return symbol;
    dlclose(object);
    return NULL;
}

static bool is_loaded_before(void *symbol, void *other) {
    Dl_info unused;
    struct link_map *object, *later;
    if (!dladdr1(symbol, &unused, (void **)&object, RTLD_DL_LINKMAP) || !dladdr1(other, &unused, (void **)&later, RTLD_DL_LINKMAP)) return false;
    while (object && object != later) object = object->l_next;
    return object;
}

void *find_next(const struct binding *b, const char *name) {
    /* The object was linked as it was loaded, and so not to a global MPI that has come since. */
    void *global = dlsym(RTLD_NEXT, name), *own = find_below(b->object, name);
    void *symbol = !global || (own && is_loaded_before(own, global)) ? own : global;
    /* A caller that has looked the name up at run time may have no MPI among its own dependencies. */
    for (struct link_map *object = _r_debug.r_map; object && !symbol && !b->has_own; object = object->l_next) {
        symbol = find_below(object->l_name, name);
    }
    dlerror();
    return symbol;
}

void *find_symbol(const struct binding *b, const char *name) { return dlsym(RTLD_DEFAULT, name) ?: find_next(b, name); }

static int claim_segment(struct dl_phdr_info *object, size_t size, void *data) {
    struct binding *b = data;
    for (int i = 0; i < object->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &object->dlpi_phdr[i];
        uintptr_t start = object->dlpi_addr + segment->p_vaddr;
        if (segment->p_type == PT_LOAD && b->start - start < segment->p_memsz) {
            b->start = start, b->end = start + segment->p_memsz, b->object = object->dlpi_name;
            return 1;
        }
    }
    return 0;
}

struct binding *bind_object(uintptr_t caller) {
    static struct binding without_memory;
    struct binding *b = calloc(1, sizeof *b);
    if (!b) return &without_memory;
    b->start = caller, b->end = caller + 1;
    dl_iterate_phdr(claim_segment, b);
    /* The object stays loaded, or another could take its addresses. */
    if (b->object && *b->object) dlopen(b->object, RTLD_LAZY | RTLD_NOLOAD);
    b->has_own = find_below(b->object, "MPI_Init");
    b->init = find_next(b, "MPI_Init");
    b->older = __atomic_load_n(&bindings, __ATOMIC_RELAXED);
    while (!__atomic_compare_exchange_n(&bindings, &b->older, b, true, __ATOMIC_RELEASE, __ATOMIC_RELAXED)) continue;
    return b;
}

bool path_beside(const char *name, char *path, size_t room) {
    Dl_info own;
    const char *slash = dladdr(&bindings, &own) ? strrchr(own.dli_fname, '/') : NULL;
    return slash && (size_t)snprintf(path, room, "%.*s/%s", (int)(slash - own.dli_fname), own.dli_fname, name) < room;
}
