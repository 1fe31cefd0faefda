/* delay MICROSECONDS NODE...: the wire of scripts/testcluster, for kernels without netem.
 * It passes frames between the taps nNODE, on the node's side, and sNODE, on the switch's. Those that leave a node are held back. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

enum { SECOND = 1000000000 };

/* All are held for as long, so the first in the queue is the first that is due. */
static struct frame {
    struct frame *next;
    long due;
    int tap, length;
    char data[];
} *first, *last;

static long now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * SECOND + t.tv_nsec;
}

static void die(const char *what) {
    perror(what);
    exit(1);
}

static int open_tap(char side, const char *node) {
    struct ifreq request = {.ifr_flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR};
    snprintf(request.ifr_name, IFNAMSIZ, "%c%s", side, node);
    int tap = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
    if (tap < 0 || ioctl(tap, TUNSETIFF, &request) || ioctl(tap, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4)) die(node);
    return tap;
}

/* A frame that a tap refuses is lost, as on a wire. */
static void pass(int tap, const char *data, int length) { (void)!write(tap, data, length); }

static void hold(int tap, const char *data, int length, long due) {
    struct frame *held = malloc(sizeof *held + length);
    if (!held) die("malloc");
    *held = (struct frame){NULL, due, tap, length};
    memcpy(held->data, data, length);
    *(first ? &last->next : &first) = held;
    last = held;
}

int main(int argc, char **argv) {
    static char buffer[1 << 17];
    long delay = atol(argv[1]) * 1000;
    int count = 2 * (argc - 2);
    struct pollfd taps[count];
    for (int i = 0; i < count; i++) taps[i] = (struct pollfd){open_tap("ns"[i % 2], argv[2 + i / 2]), POLLIN, 0};
    for (;;) {
        long left = first ? first->due - now() : SECOND;
        if (left <= 0) {
            struct frame *due = first;
            first = due->next;
            pass(due->tap, due->data, due->length);
            free(due);
            continue;
        }
        ppoll(taps, count, &(struct timespec){left / SECOND, left % SECOND}, NULL);
        for (int i = 0; i < count; i++) {
            for (int length; taps[i].revents && (length = read(taps[i].fd, buffer, sizeof buffer)) > 0;) {
                if (i % 2) pass(taps[i - 1].fd, buffer, length);
                else hold(taps[i + 1].fd, buffer, length, now() + delay);
            }
        }
    }
}
