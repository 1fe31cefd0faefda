// mpibench [--idle MILLISECONDS] BYTES...: what "ringd bench --json" measures, for any MPI.
// An in-place float32 sum on heap memory; the time is the median over batches of the slowest rank's mean.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { BATCHES = 9, BYTES_PER_BATCH = 32 << 20, MAX_ITERATIONS = 200 };

static int rank, world;

static int ascending(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void fail(const char *why) {
  fprintf(stderr, "mpibench: rank %d: %s\n", rank, why);
  MPI_Abort(MPI_COMM_WORLD, 1);
}

static void sum(float *x, long count) { MPI_Allreduce(MPI_IN_PLACE, x, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); }

static double measure(long bytes, long idle_ms) {
  long count = bytes / 4;
  if (count < 1 || count > 1L << 30) fail("a size must be 4 bytes to 4 GiB");
  float *x = malloc(bytes);
  if (!x) fail("out of memory");
  for (long i = 0; i < count; i++) x[i] = rank + i % 251;
  sum(x, count);
  for (long i = 0; i < count; i++)
    if (x[i] != world * (world - 1) / 2 + world * (i % 251)) fail("wrong result");
  memset(x, 0, bytes);

  long iterations = BYTES_PER_BATCH / bytes;
  iterations = idle_ms || iterations < 1 ? 1 : iterations > MAX_ITERATIONS ? MAX_ITERATIONS : iterations;
  double times[BATCHES];
  for (int batch = 0; batch < BATCHES; batch++) {
    MPI_Barrier(MPI_COMM_WORLD);
    if (idle_ms) nanosleep(&(struct timespec){idle_ms / 1000, idle_ms % 1000 * 1000000}, NULL);
    double start = MPI_Wtime();
    for (long i = 0; i < iterations; i++) sum(x, count);
    times[batch] = (MPI_Wtime() - start) / iterations;
  }
  free(x);
  MPI_Allreduce(MPI_IN_PLACE, times, BATCHES, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  qsort(times, BATCHES, sizeof *times, ascending);
  return times[BATCHES / 2];
}

int main(int argc, char **argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &world);
  long idle_ms = argc > 2 && !strcmp(argv[1], "--idle") ? atol(argv[2]) : 0;
  for (int i = idle_ms ? 3 : 1; i < argc; i++) {
    long bytes = atol(argv[i]);
    double seconds = measure(bytes, idle_ms);
    if (rank == 0) printf("{\"bytes\": %ld, \"time_us\": %.4f}\n", bytes, seconds * 1e6), fflush(stdout);
  }
  return MPI_Finalize();
}
