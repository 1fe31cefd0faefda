/* What the C layer and the Go code share. None of it is exported. */
#ifndef RINGD_BRIDGE_H
#define RINGD_BRIDGE_H

#include <stdlib.h>

#include "ringd.h"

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
    const ringd_options_t *options;
};

/* Keeps a copy as this thread's last error. */
void record_error(const ringd_error_t *error);
ringd_status_t refuse_forked_child(void);
char **current_environ(void);
void restore_file_limit(void);

#endif
