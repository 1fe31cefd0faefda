"""Data-parallel training of a small network with NumPy and mpi4py. It knows nothing of ringd.

Usage: mpirun python train.py [STEPS]
"""

import sys

import numpy as np
from mpi4py import MPI

INPUTS, HIDDEN, ROWS, RATE = 1024, 2048, 8, 0.05

world = MPI.COMM_WORLD
steps = world.bcast(int(sys.argv[1]) if len(sys.argv) > 1 else 100)
random = np.random.default_rng(world.rank)

# All weights lie in one array, and so do their gradients, which one call can then sum.
weights = random.normal(scale=INPUTS**-0.5, size=(INPUTS + 1, HIDDEN)).astype("float32")
world.Bcast(weights)
gradients = np.empty_like(weights)

for step in range(1, steps + 1):
    inputs = random.normal(size=(ROWS, INPUTS)).astype("float32")
    inputs[:, 8:] *= 0.01
    hidden = np.tanh(inputs @ weights[:-1])
    errors = hidden @ weights[-1] - inputs[:, :8].sum(axis=1)
    gradients[-1] = errors @ hidden
    np.matmul(inputs.T, np.outer(errors, weights[-1]) * (1 - hidden**2), out=gradients[:-1])

    world.Allreduce(MPI.IN_PLACE, gradients)
    weights -= RATE / (ROWS * world.size) * gradients
    losses = world.gather(float(np.mean(errors**2)))
    if step % 10 == 0 and world.rank == 0:
        print(f"step {step} loss {np.mean(losses):.6f}", flush=True)
