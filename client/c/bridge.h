/* What the C layer and the Go code share. None of it is exported. */
#ifndef RINGD_BRIDGE_H
#define RINGD_BRIDGE_H

#include <stdlib.h>

#include "private.h"

enum call_kind {
    CALL_ALL_REDUCE,
    CALL_BARRIER,
    CALL_BROADCAST,
    CALL_REDUCE,
    CALL_ALL_GATHER,
    CALL_REDUCE_SCATTER,
    CALL_ALL_TO_ALL,
    CALL_ALL_TO_ALL_V,
    CALL_GATHER,
    CALL_SCATTER,
    CALL_SEND,
    CALL_RECV,
};

/* What the Python package says of a watched backend. */
enum {
    BACKEND_IN_COLLECTIVE = 1,
    BACKEND_IN_MESSAGE = 2,
    BACKEND_FAILED = 4,
    BACKEND_TIMED_OUT = 8,
    BACKEND_REFUSED = 16,
    BACKEND_CAPTURED = 32,
    BACKEND_URGENT = 64,
    BACKEND_LAUNCHED = 128,
};

/* Handles travel as integers, since Go aborts on a pointer with a small value. */
struct call {
    enum call_kind kind;
    uintptr_t comm;
    const void *in;
    void *out;
    size_t count;
    int dtype, op, root;
    int64_t tag;
    const size_t *in_counts, *out_counts;
    int *sender;
    /* A watched call has these in place of its buffers and options. */
    int fit;
    const char *site;
    const ringd_options_t *options;
};

/* Keeps a copy as this thread's last error. */
void record_error(const ringd_error_t *error);
ringd_status_t refuse_forked_child(void);
char **current_environ(void);
void restore_file_limit(void);
void move_handlers_to_signal_stack(void);
void exit_with_failure(void);
void delay_gloo_aborts(void);

/* Takes the place of dl_iterate_phdr. */
struct dl_phdr_info;
int search_objects(int (*visit)(struct dl_phdr_info *, size_t, void *), void *data);

/* file is "" for the program, and NULL for an address in no file. */
struct site {
    const char *file;
    uintptr_t offset;
};
struct site site_of(uintptr_t address);
/* Reports whether this call or an earlier one has found code that calls MPI from Fortran. Only one thread at a time may ask. */
int has_loaded_fortran(void);

#endif
