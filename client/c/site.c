/* Finds the program or library that an address is in. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>

#include "bridge.h"

const char *object_at(uintptr_t address, uintptr_t *offset) {
    Dl_info symbol;
    struct link_map *object;
    if (!dladdr1((void *)address, &symbol, (void **)&object, RTLD_DL_LINKMAP)) return NULL;
    *offset = address - object->l_addr;
    return object->l_name;
}
