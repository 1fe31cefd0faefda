// mpibench BYTES...: what "ringd bench --json" measures, for any MPI: a sum in place, of float32 on the heap. The time is the
// median over batches of the slowest rank's mean. Compiled as C++ with -DONECCL, it gives the all-reduce to oneCCL.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BATCHES = 9, BYTES_PER_BATCH = 32 << 20, MAX_ITERATIONS = 200 };

static int rank, world;

#ifdef ONECCL
#include <oneapi/ccl.hpp>

static ccl::communicator connect() {
  ccl::init();
  auto store = rank == 0 ? ccl::create_main_kvs() : nullptr;
  auto address = rank == 0 ? store->get_address() : ccl::kvs::address_type();
  MPI_Bcast(address.data(), address.size(), MPI_BYTE, 0, MPI_COMM_WORLD);
  return ccl::create_communicator(world, rank, rank == 0 ? store : ccl::create_kvs(address));
}

static void sum(float *x, long count) {
  static auto *comm = new ccl::communicator(connect());
  ccl::allreduce(x, x, count, ccl::reduction::sum, *comm).wait();
}
#else
static void sum(float *x, long count) { MPI_Allreduce(MPI_IN_PLACE, x, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); }
#endif

static int ascending(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void fail(const char *why) {
  fprintf(stderr, "mpibench: rank %d: %s\n", rank, why);
  MPI_Abort(MPI_COMM_WORLD, 1);
}

static double measure(long bytes) {
  if (bytes < 4 || bytes > 1L << 32) fail("a size must be 4 bytes to 4 GiB");
  long count = bytes / 4;
  float *x = (float *)malloc(4 * count);
  if (!x) fail("out of memory");
  for (long i = 0; i < count; i++) x[i] = rank + i % 251;
  sum(x, count);
  for (long i = 0; i < count; i++)
    if (x[i] != world * (world - 1) / 2 + world * (i % 251)) fail("wrong result");
  memset(x, 0, 4 * count);

  long iterations = BYTES_PER_BATCH / bytes;
  iterations = iterations < 1 ? 1 : iterations > MAX_ITERATIONS ? (long)MAX_ITERATIONS : iterations;
  double times[BATCHES];
  for (int batch = 0; batch < BATCHES; batch++) {
    MPI_Barrier(MPI_COMM_WORLD);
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
  for (int i = 1; i < argc; i++) {
    long bytes = atol(argv[i]);
    double seconds = measure(bytes);
    if (rank == 0) printf("{\"bytes\": %ld, \"time_us\": %.4f}\n", bytes, seconds * 1e6), fflush(stdout);
  }
  return MPI_Finalize();
}
