/* A host with ideas of its own about signals and limits. It prints what the library has changed. */
#define _GNU_SOURCE
#include <ringd.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <unistd.h>

#define CHECK(holds) do { if (!(holds)) return printf("line %d: %s\n", __LINE__, #holds), 1; } while (0)

static volatile sig_atomic_t alarms;

static void checkpoint(int number) {
    volatile char locals[64 << 10];
    for (size_t i = 0; i < sizeof locals; i += 64) locals[i] = number;
    alarms++;
}

int main(void) {
    static char handlers_stack[256 << 10];
    static float data[1 << 18];
    sigset_t set;
    struct sigaction action = {.sa_handler = checkpoint, .sa_flags = SA_ONSTACK | SA_RESTART};
    CHECK(!sigaltstack(&(stack_t){.ss_sp = handlers_stack, .ss_size = sizeof handlers_stack}, NULL) && !sigaction(SIGALRM, &action, NULL));
    CHECK(!sigprocmask(SIG_BLOCK, NULL, &set) && sigisemptyset(&set));
    sigaddset(&set, SIGUSR1);
    sigprocmask(SIG_BLOCK, &set, NULL);
    CHECK(!sigaction(SIGPIPE, NULL, &action) && action.sa_handler == SIG_DFL);
    CHECK(prctl(PR_GET_TIMERSLACK, 0L, 0L, 0L, 0L) < 1000000);
    cpu_set_t cores, cores_after;
    sched_getaffinity(0, sizeof cores, &cores);
    /* Nobody reads standard error any more. */
    int ends[2];
    CHECK(!pipe(ends) && !close(ends[0]) && dup2(ends[1], 2) == 2);

    ringd_comm_t comm;
    int rank;
    CHECK(!ringd_connect(&comm, NULL, NULL) && !ringd_comm_rank(comm, &rank));
    kill(getpid(), SIGUSR1);
    if (rank == 1) sleep(2); /* so that ringd warns */
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 300}, {0, 300}}, NULL);
    for (int call = 0; call < 200; call++) {
        data[call] = 1;
        CHECK(!ringd_all_reduce(data, data, 1 << 18, RINGD_FLOAT32, RINGD_SUM, comm, NULL) && data[call] == 2);
        data[call] = 0;
    }
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
    CHECK(alarms > 0 && !sigpending(&set) && sigismember(&set, SIGUSR1));

    struct rlimit files;
    CHECK(!getrlimit(RLIMIT_NOFILE, &files) && files.rlim_cur == 300);
    CHECK(!sched_getaffinity(0, sizeof cores, &cores_after) && CPU_EQUAL(&cores, &cores_after));
    CHECK(!ringd_comm_close(comm));
    return printf("rank %d is as it was\n", rank), 0;
}
