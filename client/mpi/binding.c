/* Finds the functions that a program or library would have been linked to without ringd. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <string.h>

#include "layer.h"

/* musl lacks this, and would refuse to start even a program that has nothing to do with MPI. */
#pragma weak _r_debug

struct binding *bindings;

/* The loaded segment that holds an address. place counts the objects that were loaded before its own. */
struct segment {
    uintptr_t start, end;
    const char *file;
    int place;
};

static int claim_segment(struct dl_phdr_info *object, size_t size, void *data) {
    struct segment *found = data;
    for (int i = 0; i < object->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &object->dlpi_phdr[i];
        uintptr_t start = object->dlpi_addr + segment->p_vaddr;
        if (segment->p_type == PT_LOAD && found->start - start < segment->p_memsz) {
            *found = (struct segment){start, start + segment->p_memsz, object->dlpi_name, found->place};
            return 1;
        }
    }
    found->place++;
    return 0;
}

/* dladdr would read all of the object's symbols. */
static struct segment segment_of(const void *address) {
    struct segment found = {(uintptr_t)address, (uintptr_t)address + 1, "", 0};
    dl_iterate_phdr(claim_segment, &found);
    return found;
}

const char *file_of(const void *address) { return segment_of(address).file; }

/* Looks in an object and its dependencies. The program's own would include this library. */
static void *find_below(const char *file, const char *name) {
    void *object = file && *file ? dlopen(file, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    if (!object) return NULL;
    void *symbol = dlsym(object, name);
    /* An object that has the symbol stays open, so that the symbol stays valid. */
    if (symbol && file_of(symbol) != file_of(&bindings)) return symbol;
    dlclose(object);
    return NULL;
}

void *find_next(const struct binding *b, const char *name) {
    /* The object was linked as it was loaded, and so not to a global MPI that has come since. */
    void *global = dlsym(RTLD_NEXT, name), *own = find_below(b->object, name);
    void *symbol = !global || (own && segment_of(own).place < segment_of(global).place) ? own : global;
    /* A caller that has looked the name up at run time may have no MPI among its own dependencies. */
    for (struct link_map *object = _r_debug.r_map; object && !symbol && !b->has_own; object = object->l_next) {
        symbol = find_below(object->l_name, name);
    }
    dlerror();
    return symbol;
}

void *find_symbol(const struct binding *b, const char *name) { return dlsym(RTLD_DEFAULT, name) ?: find_next(b, name); }

struct binding *bind_object(uintptr_t caller) {
    static struct binding without_memory;
    struct binding *b = calloc(1, sizeof *b);
    if (!b) return &without_memory;
    struct segment code = segment_of((void *)caller);
    b->start = code.start, b->end = code.end, b->object = code.file;
    /* The object stays loaded, or another could take its addresses. */
    if (*b->object) dlopen(b->object, RTLD_LAZY | RTLD_NOLOAD);
    b->has_own = find_below(b->object, "MPI_Init");
    b->init = find_next(b, "MPI_Init");
    b->older = __atomic_load_n(&bindings, __ATOMIC_RELAXED);
    while (!__atomic_compare_exchange_n(&bindings, &b->older, b, true, __ATOMIC_RELEASE, __ATOMIC_RELAXED)) continue;
    return b;
}

bool path_beside(const char *name, char *path, size_t room) {
    const char *own = file_of(&bindings), *slash = strrchr(own, '/');
    return slash && (size_t)snprintf(path, room, "%.*s/%s", (int)(slash - own), own, name) < room;
}
