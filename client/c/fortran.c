/* MPI's Fortran bindings may go straight to PMPI_. A collective that only some ranks make through them would look like a mismatch,
 * and would never meet the others' vote. So ringd carries nothing for a program that can call them, and only warns. */
#define _GNU_SOURCE
#include <link.h>
#include <stdbool.h>
#include <string.h>

#include "bridge.h"

/* The loader has made most objects' addresses absolute. */
static const void *table_of(const struct dl_phdr_info *object, ElfW(Sxword) tag) {
    for (const ElfW(Phdr) *segment = object->dlpi_phdr; segment < object->dlpi_phdr + object->dlpi_phnum; segment++) {
        if (segment->p_type != PT_DYNAMIC) continue;
        for (const ElfW(Dyn) *entry = (void *)(object->dlpi_addr + segment->p_vaddr); entry->d_tag != DT_NULL; entry++) {
            if (entry->d_tag == tag) return (void *)(entry->d_un.d_ptr + (entry->d_un.d_ptr < object->dlpi_addr ? object->dlpi_addr : 0));
        }
    }
    return NULL;
}

static bool imports_binding(const struct dl_phdr_info *object) {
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

enum { GO_ON, FOUND, NOTHING_NEW };

/* The loader counts the objects that it has added. These are that count at the last search, and at this one. */
static unsigned long long adds_before, adds_now;

static int search(struct dl_phdr_info *object, size_t size, void *data) {
    if ((adds_now = object->dlpi_adds) == adds_before) return NOTHING_NEW;
    /* The kernel's own object has no path, and its addresses may be anything. */
    bool is_file = !*object->dlpi_name || strchr(object->dlpi_name, '/');
    return is_file && strncmp(basename(object->dlpi_name), "libmpi", 6) && imports_binding(object) ? FOUND : GO_ON;
}

int has_loaded_fortran(void) {
    static bool has_found;
    has_found = has_found || search_objects(search, NULL) == FOUND;
    adds_before = adds_now;
    return has_found;
}
