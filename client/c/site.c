/* Finds the program or library that an address is in. dladdr would wait for any constructor, which may itself be waiting for ringd. */
#define _GNU_SOURCE
#include <link.h>

#include "bridge.h"

static int find_site(struct dl_phdr_info *object, size_t size, void *data) {
    struct site *site = data;
    for (int i = 0; i < object->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &object->dlpi_phdr[i];
        if (segment->p_type == PT_LOAD && site->offset - object->dlpi_addr - segment->p_vaddr < segment->p_memsz) {
            *site = (struct site){object->dlpi_name, site->offset - object->dlpi_addr};
            return 1;
        }
    }
    return 0;
}

struct site site_of(uintptr_t address) {
    struct site site = {NULL, address};
    dl_iterate_phdr(find_site, &site);
    return site;
}
