"""Data-parallel training with Flax and Optax, which resumes from its newest Orbax checkpoint. It knows nothing of ringd.

Usage: srun python train.py FOLDER [STEPS]
"""

import os
import sys

import flax.linen as nn
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

folder, steps = os.path.abspath(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 300
jax.distributed.initialize()
mesh = Mesh(jax.devices(), ("data",))
replicated, by_rows = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("data"))

model = nn.Sequential([nn.Dense(256), nn.relu, nn.Dense(256), nn.relu, nn.Dense(1)])
optimizer = optax.adam(1e-3)


def batch(step):
    """Each process makes its own share, which depends only on the step."""
    rows = np.random.default_rng([step, jax.process_index()]).normal(size=(64, 8)).astype("float32")
    return [jax.make_array_from_process_local_data(by_rows, part) for part in (rows, np.sin(rows).sum(axis=1, keepdims=True))]


def begin():
    weights = model.init(jax.random.key(0), np.zeros((1, 8), "float32"))
    return {"weights": weights, "moments": optimizer.init(weights)}


@jax.jit
def train(state, inputs, targets):
    loss, gradients = jax.value_and_grad(lambda weights: optax.l2_loss(model.apply(weights, inputs), targets).mean())(state["weights"])
    updates, moments = optimizer.update(gradients, state["moments"])
    return {"weights": optax.apply_updates(state["weights"], updates), "moments": moments}, loss


state = jax.jit(begin, out_shardings=replicated)()
options = ocp.CheckpointManagerOptions(save_interval_steps=100, max_to_keep=2, cleanup_tmp_directories=True)
with ocp.CheckpointManager(folder, options=options) as checkpoints:
    if (done := checkpoints.latest_step()) is not None:
        state = checkpoints.restore(done, args=ocp.args.StandardRestore(state))
        if jax.process_index() == 0:
            print(f"resumed after step {done}", flush=True)
    for step in range((done or 0) + 1, steps + 1):
        state, loss = train(state, *batch(step))
        checkpoints.save(step, args=ocp.args.StandardSave(state))
        if step % 100 == 0 and jax.process_index() == 0:
            print(f"step {step} loss {loss:.6f}", flush=True)
