/* Sums a gradient over all ranks, in the background, and checks the result.
 *
 *   cc all_reduce.c -o all_reduce $(pkg-config --cflags --libs ringd)
 *   ringd run -n 4 -- ./all_reduce
 */
#include <ringd.h>
#include <stdio.h>
#include <stdlib.h>

enum { COUNT = 1 << 20 };

static void check(ringd_status_t status) {
    if (status != RINGD_SUCCESS && status != RINGD_IN_PROGRESS) {
        fprintf(stderr, "%s: %s\n", ringd_status_string(status), ringd_last_error()->message);
        exit(1);
    }
}

int main(void) {
    ringd_comm_t comm;
    int rank, size;
    check(ringd_connect(&comm, NULL, NULL));
    check(ringd_comm_rank(comm, &rank));
    check(ringd_comm_size(comm, &size));

    /* Any memory will do. This kind saves a copy. */
    void *memory;
    check(ringd_alloc(comm, COUNT * sizeof(float), &memory));
    float *gradient = memory;
    for (int i = 0; i < COUNT; i++) gradient[i] = (float)(rank + 1);

    ringd_request_t request;
    ringd_options_t options = RINGD_OPTIONS_INIT;
    options.request = &request;
    check(ringd_all_reduce(gradient, gradient, COUNT, RINGD_FLOAT32, RINGD_SUM, comm, &options));
    /* Other work goes here. */
    check(ringd_request_wait(request, RINGD_FOREVER));
    check(ringd_request_free(request));

    int wrong = 0;
    for (int i = 0; i < COUNT; i++) wrong += gradient[i] != (float)(size * (size + 1) / 2);
    printf("rank %d of %d: sum %g, %d wrong\n", rank, size, gradient[0], wrong);

    check(ringd_free(memory));
    check(ringd_comm_close(comm));
    return wrong != 0;
}
