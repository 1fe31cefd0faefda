// mpibench COLLECTIVE IDLE_MILLISECONDS BYTES...: what "ringd bench --json" measures, for any MPI.
// The data is float32 on the heap, and BYTES is the largest buffer. An all-reduce sums in place. The time is the median
// over batches of the slowest rank's mean. Compiled as C++ with -DONECCL, it gives the all-reduce to oneCCL.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { BATCHES = 9, BYTES_PER_BATCH = 32 << 20, MAX_ITERATIONS = 200 };
enum { ALL_REDUCE, BROADCAST, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, COLLECTIVES };
static const char *const names[] = {"all-reduce", "broadcast", "all-gather", "reduce-scatter", "all-to-all"};

static int rank, world, collective;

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

// count is that of one piece, where the collective has a piece for each rank.
static void call(float *in, float *out, long count) {
  switch (collective) {
  case ALL_REDUCE: sum(in, count); break;
  case BROADCAST: MPI_Bcast(in, count, MPI_FLOAT, 0, MPI_COMM_WORLD); break;
  case ALL_GATHER: MPI_Allgather(in, count, MPI_FLOAT, out, count, MPI_FLOAT, MPI_COMM_WORLD); break;
  case REDUCE_SCATTER: MPI_Reduce_scatter_block(in, out, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); break;
  case ALL_TO_ALL: MPI_Alltoall(in, count, MPI_FLOAT, out, count, MPI_FLOAT, MPI_COMM_WORLD); break;
  }
}

static float given(int by, long i) { return by + i % 251; }

static float summed(long i) { return world * (world - 1) / 2 + world * (i % 251); }

static int is_right(const float *in, const float *out, long count, long i) {
  switch (collective) {
  case ALL_REDUCE: return in[i] == summed(i);
  case BROADCAST: return in[i] == given(0, i);
  case ALL_GATHER: return out[i] == given(i / count, i % count);
  case REDUCE_SCATTER: return i >= count || out[i] == summed(rank * count + i);
  default: return out[i] == given(i / count, rank * count + i % count);
  }
}

static double measure(long bytes, long idle_ms) {
  if (bytes < 4 || bytes > 1L << 32) fail("a size must be 4 bytes to 4 GiB");
  long pieces = collective >= ALL_GATHER ? world : 1, count = bytes / 4 < pieces ? 1 : bytes / 4 / pieces, all = count * pieces;
  float *in = (float *)malloc(4 * all), *out = (float *)malloc(4 * all);
  if (!in || !out) fail("out of memory");
  for (long i = 0; i < all; i++) in[i] = given(rank, i);
  call(in, out, count);
  for (long i = 0; i < all; i++)
    if (!is_right(in, out, count, i)) fail("wrong result");
  memset(in, 0, 4 * all);

  long iterations = BYTES_PER_BATCH / bytes;
  iterations = idle_ms || iterations < 1 ? 1 : iterations > MAX_ITERATIONS ? (long)MAX_ITERATIONS : iterations;
  const struct timespec idle = {idle_ms / 1000, idle_ms % 1000 * 1000000};
  double times[BATCHES];
  for (int batch = 0; batch < BATCHES; batch++) {
    MPI_Barrier(MPI_COMM_WORLD);
    if (idle_ms) nanosleep(&idle, NULL);
    double start = MPI_Wtime();
    for (long i = 0; i < iterations; i++) call(in, out, count);
    times[batch] = (MPI_Wtime() - start) / iterations;
  }
  free(in), free(out);
  MPI_Allreduce(MPI_IN_PLACE, times, BATCHES, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  qsort(times, BATCHES, sizeof *times, ascending);
  return times[BATCHES / 2];
}

int main(int argc, char **argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &world);
  while (argc > 2 && collective < COLLECTIVES && strcmp(argv[1], names[collective])) collective++;
  if (argc <= 2 || collective == COLLECTIVES) fail("usage: mpibench COLLECTIVE IDLE_MILLISECONDS BYTES...");
  for (int i = 3; i < argc; i++) {
    long bytes = atol(argv[i]);
    double seconds = measure(bytes, atol(argv[2]));
    if (rank == 0) printf("{\"bytes\": %ld, \"time_us\": %.4f}\n", bytes, seconds * 1e6), fflush(stdout);
  }
  return MPI_Finalize();
}
