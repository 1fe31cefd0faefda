/* Gloo aborts the process, from a thread of its own, when a message is longer than its receive. That is how most mismatches
 * end, within microseconds of the launch. Holding that thread up lets the comparison name the cause first. */
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <time.h>

#include "bridge.h"

static struct sigaction hosts_action;

static void on_abort(int number) {
    char thread[16] = "";
    prctl(PR_GET_NAME, thread);
    /* Any other abort, such as that of NCCL's watchdog, must stop the program at once. */
    if (strstr(thread, "gloo")) {
        struct timespec left = {.tv_sec = 1, .tv_nsec = 500000000};
        while (nanosleep(&left, &left) != 0) continue;
    }
    sigaction(number, &hosts_action, NULL);
    raise(number);
}

void delay_gloo_aborts(void) {
    struct sigaction action = {.sa_handler = on_abort, .sa_flags = SA_ONSTACK};
    sigaction(SIGABRT, &action, &hosts_action);
}
