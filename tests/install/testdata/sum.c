#include <ringd.h>
#include <stdio.h>

int main(void) {
    ringd_comm_t comm;
    int rank;
    if (ringd_connect(&comm, NULL, NULL) || ringd_comm_rank(comm, &rank)) goto failed;
    int32_t sum = rank + 1;
    if (ringd_all_reduce(&sum, &sum, 1, RINGD_INT32, RINGD_SUM, comm, NULL) || ringd_comm_close(comm)) goto failed;
    printf("rank %d: %d\n", rank, sum);
    return 0;
failed:
    fprintf(stderr, "%s\n", ringd_last_error()->message);
    return 1;
}
