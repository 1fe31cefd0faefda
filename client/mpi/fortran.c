/* MPI's Fortran bindings may go straight to PMPI_. A collective that only some ranks make through them would look like a mismatch,
 * and would never meet the others' vote. So ringd takes care with any program that can call them. */
#define _GNU_SOURCE
#include <link.h>
#include <string.h>

#include "layer.h"

#pragma weak _r_debug

/* The loader has made most objects' addresses absolute. */
static const void *table_of(const struct link_map *object, ElfW(Sxword) tag) {
    for (const ElfW(Dyn) *entry = object->l_ld; entry && entry->d_tag != DT_NULL; entry++) {
        if (entry->d_tag == tag) return (void *)(entry->d_un.d_ptr + (entry->d_un.d_ptr < object->l_addr ? object->l_addr : 0));
    }
    return NULL;
}

static bool imports_binding(const struct link_map *object) {
    const ElfW(Sym) *symbols = table_of(object, DT_SYMTAB);
    const char *names = table_of(object, DT_STRTAB);
    /* The second word of either table is a number of symbols that takes in all the imported ones. */
    const uint32_t *hashes = table_of(object, DT_HASH) ?: table_of(object, DT_GNU_HASH);
    for (uint32_t i = 0; symbols && names && hashes && i < hashes[1]; i++) {
        const char *name = names + symbols[i].st_name;
        if (symbols[i].st_shndx == SHN_UNDEF && !strncmp(name, "mpi_", 4) && name[strlen(name) - 1] == '_') return true;
    }
    return false;
}

bool has_fortran_calls(void) {
    for (const struct link_map *object = _r_debug.r_map; object; object = object->l_next) {
        /* The kernel's own object has no path, and its addresses may be anything. */
        bool is_file = !*object->l_name || strchr(object->l_name, '/');
        if (is_file && strncmp(basename(object->l_name), "libmpi", 6) && imports_binding(object)) return true;
    }
    return false;
}
