/* Finds the program or library that an address is in. dladdr would wait for any constructor, which may itself be waiting for ringd. */
#define _GNU_SOURCE
#include <link.h>
#include <pthread.h>

#include "bridge.h"

/* A child that was forked during a search would inherit the loader's lock, and hang in its next dlopen. */
static pthread_mutex_t searching = PTHREAD_MUTEX_INITIALIZER;
static void start_search(void) { pthread_mutex_lock(&searching); }
static void end_search(void) { pthread_mutex_unlock(&searching); }
__attribute__((constructor)) static void keep_forks_out(void) { pthread_atfork(start_search, end_search, end_search); }

int search_objects(int (*visit)(struct dl_phdr_info *, size_t, void *), void *data) {
    start_search();
    int result = dl_iterate_phdr(visit, data);
    end_search();
    return result;
}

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
    search_objects(find_site, &site);
    return site;
}
