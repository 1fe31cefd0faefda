"""JAX's collectives on meshes of four processes. Each writes what it gets to rankN.out."""

import os
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

# JAX numbers its processes the other way round from the launcher.
rank = 3 - int(os.environ["RANK"])
jax.config.update("jax_enable_x64", True)
jax.distributed.initialize(f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}", 4, rank, cluster_detection_method="deactivate")
devices = np.array(jax.devices())
lines = []


def show(name, results):
    for result in jax.tree.leaves(results):
        own = np.asarray(result.addressable_data(0))
        lines.append(f"{name} {own.dtype} {own.shape} {zlib.crc32(own.tobytes())}\n")


def numbers(mesh, dtype, rows=16, columns=4):
    """Small whole ones, so that the order of a sum changes nothing. Unsigned ones have their highest bit set."""
    whole = np.arange(rows * columns).reshape(rows, columns) * 7 % 5 - 2
    whole = (whole + 1j * whole[::-1] if np.dtype(dtype).kind == "c" else whole).astype(dtype)
    return jax.make_array_from_callback(whole.shape, NamedSharding(mesh, P(mesh.axis_names)), lambda index: whole[index])


def run(name, mesh, function, *arrays):
    spec = P(mesh.axis_names)
    show(name, jax.jit(jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))(*arrays))


def all_six(x, axis):
    size = lax.axis_size(axis)
    return (
        lax.psum(x, axis),
        lax.pmean(x, axis),
        lax.all_gather(x, axis, tiled=True),
        lax.psum_scatter(x, axis, tiled=True),
        lax.all_to_all(x, axis, 0, 1, tiled=True),
        lax.ppermute(x, axis, [(i, (i + 1) % size) for i in range(size)]),
        lax.ppermute(x, axis, [(0, 1)]),
    )


# The first process starts both a row and a column, and comes to the columns first.
grid, line = Mesh(devices.reshape(2, 2), ("x", "y")), Mesh(devices, ("x",))
run(
    "grid", grid, lambda x: ([all_six(x, axis) for axis in ("x", "y", ("x", "y"))], lax.all_gather(x, ("y", "x"))), numbers(grid, "float32")
)

# Only one of these two cliques is new, so only two processes make one. Then the others have nothing to do with a mesh.
twisted = Mesh(devices[[0, 1, 3, 2]].reshape(2, 2), ("x", "y"))
run("twisted", twisted, lambda x: all_six(x, "y"), numbers(twisted, "int32"))
if rank != 0:
    three = Mesh(devices[[3, 1, 2]], ("x",))
    run("three", three, lambda x: all_six(x, "x"), numbers(three, "float64", rows=18))

TYPES = ["float16", "bfloat16", "float8_e4m3fn", "int8", "uint8", "int16", "uint16", "uint32", "int64", "uint64", "complex64", "complex128"]


def on_each(*arrays):
    ordered = [x for x in arrays if x.dtype.kind != "c"]
    sums = [(lax.psum((x, x[:2]), "x"), lax.psum_scatter(x, "x", tiled=True), lax.all_gather(x, "x", tiled=True)) for x in arrays]
    return sums, [(lax.pmin(x, "x"), lax.pmax(x, "x")) for x in ordered], lax.pmax(arrays[0] > 0, "x")


run("types", line, on_each, *(numbers(line, jnp.dtype(name)) for name in TYPES))
run("large", line, lambda x: all_six(x, "x"), numbers(line, "float32", rows=1 << 12, columns=1 << 8))
run("loop", grid, lambda x: lax.fori_loop(0, 3, lambda _, y: lax.psum(y, "y") - x, x), numbers(grid, "float16"))

# Here the compiler chooses the collectives. The weights are a large constant, and the input's memory is given up.
weights = np.arange(4 * 64).reshape(4, 64).astype("float16") % 3
columns, rows = NamedSharding(grid, P(None, "y")), NamedSharding(grid, P(("x", "y")))
product = jax.jit(lambda x: (x.T @ x, x @ weights, x + 1), out_shardings=(columns, columns, rows), donate_argnums=0)
show("jit", product(numbers(grid, "float16")))
show("product", jax.jit(lambda x: jnp.prod(x + 3, axis=0), out_shardings=NamedSharding(line, P()))(numbers(line, "complex64", rows=4)))
show("pmap", jax.pmap(lambda x: all_six(x, "i"), "i")(np.full((1, 4, 4), rank, "float32")))
lines.append(f"{multihost_utils.process_allgather(rank * 2)} {multihost_utils.broadcast_one_to_all(np.arange(3) + rank)}\n")

# Only the first process waits for this sum, which the others have left running as they end.
last = jax.jit(jnp.sum)(numbers(line, "float32", rows=1 << 20))
if rank == 0:
    show("last", last)
with open(f"rank{rank}.out", "w") as output:
    output.writelines(lines)
