/* Undoes what Go's runtime does to a process that it takes for its own. The runtime starts between the two constructors. */
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include "bridge.h"

static sigset_t hosts_mask;
static struct sigaction hosts_sigpipe;
static struct rlimit hosts_files;
static long hosts_slack_ns;

/* Go moves the host's handlers to each thread's signal stack, and gives a thread that has none only 32 KiB. */
static void provide_signal_stack(void) {
    static char room[8 << 20];
    stack_t own;
    if (sigaltstack(NULL, &own) == 0 && own.ss_flags & SS_DISABLE) sigaltstack(&(stack_t){.ss_sp = room, .ss_size = sizeof room}, NULL);
}

/* Go's threads keep the mask that the runtime starts with, so they take no signal of the host's but SIGCHLD and SIGPROF. */
__attribute__((constructor(101))) static void before_go(void) {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &hosts_mask);
    sigaction(SIGPIPE, NULL, &hosts_sigpipe);
    getrlimit(RLIMIT_NOFILE, &hosts_files);
    provide_signal_stack();
    /* Go's threads inherit this too. After each call, its monitor would otherwise take a core from the host fifty times in 4 ms. */
    hosts_slack_ns = prctl(PR_GET_TIMERSLACK, 0L, 0L, 0L, 0L);
    if (hosts_slack_ns > 0) prctl(PR_SET_TIMERSLACK, 1000000L, 0L, 0L, 0L);
    /* The runtime may be about to end the process, without naming the limit. */
    struct rlimit space;
    if (getrlimit(RLIMIT_AS, &space) == 0 && space.rlim_cur < 1200 << 20)
        dprintf(2, "ringd: ulimit -v is %llu KiB, and the library needs 1228800\n", (unsigned long long)space.rlim_cur >> 10);
}

/* The linker puts Go's own constructor ahead of those of C files. */
__attribute__((constructor)) static void after_go(void) {
    sigaction(SIGPIPE, &hosts_sigpipe, NULL);
    if (hosts_slack_ns > 0) prctl(PR_SET_TIMERSLACK, hosts_slack_ns, 0L, 0L, 0L);
    pthread_sigmask(SIG_SETMASK, &hosts_mask, NULL);
}

/* Go's threads take these two signals, and a handler without SA_ONSTACK would overrun a goroutine's stack.
 * Go adds the flag only to the handlers that it finds at its start. */
void move_handlers_to_signal_stack(void) {
    static const int taken[] = {SIGCHLD, SIGPROF};
    for (size_t i = 0; i < sizeof taken / sizeof *taken; i++) {
        struct sigaction found, replaced;
        if (sigaction(taken[i], NULL, &found) != 0 || found.sa_handler == SIG_DFL || found.sa_handler == SIG_IGN || found.sa_flags & SA_ONSTACK) continue;
        found.sa_flags |= SA_ONSTACK;
        /* The host may have installed another in the meantime. */
        if (sigaction(taken[i], &found, &replaced) == 0 && replaced.sa_handler != found.sa_handler) sigaction(taken[i], &replaced, NULL);
    }
}

/* Go raises the limit to one below the hard one. Any other value is the host's own doing. */
void restore_file_limit(void) {
    struct rlimit now;
    if (getrlimit(RLIMIT_NOFILE, &now) == 0 && now.rlim_max == hosts_files.rlim_max && now.rlim_cur == now.rlim_max - 1)
        setrlimit(RLIMIT_NOFILE, &hosts_files);
}
