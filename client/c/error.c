/* Each thread's last error. Nothing here enters Go, so it works in a forked child too. */
#include <pthread.h>
#include <string.h>

#include "bridge.h"

#define FIXED_ERROR(code, text) {.status = code, .message = text, .cause_name = "", .host = "", .reason = ""}

static const ringd_error_t no_error = FIXED_ERROR(RINGD_SUCCESS, "no error");
static const ringd_error_t no_memory = FIXED_ERROR(RINGD_ERROR_SYSTEM, "no memory is left to describe the error");
static const ringd_error_t forked = FIXED_ERROR(RINGD_ERROR_FORKED,
    "this process was forked from one that had loaded ringd, and cannot call it: "
    "communicate in the parent, or start the child with exec (in Python, the spawn method)");

static __thread const ringd_error_t *last;
/* Owns the block that last may point to, and frees it when the thread ends. */
static pthread_key_t owner;
static int has_owner;

__attribute__((constructor)) static void make_owner(void) { has_owner = pthread_key_create(&owner, free) == 0; }

static const char *append(char **end, const char *text) {
    char *start = *end;
    *end = stpcpy(start, text) + 1;
    return start;
}

void record_error(const ringd_error_t *error) {
    size_t rank_bytes = error->rank_count * sizeof(int);
    size_t text_bytes = strlen(error->message) + strlen(error->cause_name) + strlen(error->host) + strlen(error->reason) + 4;
    void *previous = has_owner ? pthread_getspecific(owner) : NULL;
    ringd_error_t *copy = malloc(sizeof *copy + rank_bytes + text_bytes);
    if (!copy || !has_owner || pthread_setspecific(owner, copy) != 0) {
        free(copy);
        last = &no_memory;
        return;
    }
    free(previous);
    *copy = *error;
    if (rank_bytes > 0) copy->ranks = memcpy(copy + 1, error->ranks, rank_bytes);
    char *end = (char *)(copy + 1) + rank_bytes;
    copy->message = append(&end, error->message);
    copy->cause_name = append(&end, error->cause_name);
    copy->host = append(&end, error->host);
    copy->reason = append(&end, error->reason);
    last = copy;
}

ringd_status_t refuse_forked_child(void) {
    last = &forked;
    return RINGD_ERROR_FORKED;
}

const ringd_error_t *ringd_last_error(void) { return last ? last : &no_error; }

const char *ringd_status_string(ringd_status_t status) {
    switch (status) {
    case RINGD_SUCCESS: return "success";
    case RINGD_IN_PROGRESS: return "in progress";
    case RINGD_ERROR_INVALID: return "invalid argument";
    case RINGD_ERROR_FAULT: return "the group has failed";
    case RINGD_ERROR_CLOSED: return "the communicator is closed";
    case RINGD_ERROR_FORKED: return "called in a forked child";
    case RINGD_ERROR_SYSTEM: return "system error";
    case RINGD_ERROR_INTERNAL: return "internal error";
    }
    return "unknown status";
}
