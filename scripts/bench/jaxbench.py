"""Times a jitted psum of float32 for each size in bytes, until its result is ready. ringd run supplies the rank."""

import json
import os
import statistics
import sys
import time

import jax
import numpy as np

BATCHES, BATCH_SECONDS = 9, 0.05

rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
jax.distributed.initialize(f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}", ranks, rank, cluster_detection_method="deactivate")
mesh, rows = jax.sharding.Mesh(jax.devices(), ("x",)), jax.P("x")
psum = jax.jit(jax.shard_map(lambda x: jax.lax.psum(x, "x"), mesh=mesh, in_specs=rows, out_specs=jax.P()))


def spread(own: np.ndarray) -> jax.Array:
    return jax.make_array_from_process_local_data(jax.NamedSharding(mesh, rows), own)


def mean_seconds(data: jax.Array, repeats: int) -> float:
    """It is the mean over the ranks too, so that all choose the same number of repeats."""
    start = time.perf_counter()
    for _ in range(repeats):
        psum(data).block_until_ready()
    return float(psum(spread(np.array([time.perf_counter() - start], "float32")))[0]) / ranks / repeats


for size in map(int, sys.argv[1:]):
    own = np.random.default_rng(0).random(size // 4, "float32")
    data = spread(own)
    np.testing.assert_allclose(psum(data), own * ranks, rtol=1e-5)
    mean_seconds(data, 2)
    repeats = max(1, int(BATCH_SECONDS / mean_seconds(data, 5)))
    median = statistics.median(mean_seconds(data, repeats) for _ in range(BATCHES))
    if rank == 0:
        print("\n" + json.dumps({"time_us": median * 1e6}), flush=True)  # Gloo leaves its own lines unfinished
