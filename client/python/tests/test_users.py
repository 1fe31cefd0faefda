"""Runs examples/pytorch under real launchers, and checks each against one process that knows nothing of ringd."""

import copy
import re
import sys

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

from cluster import need_tools
from ranks import ROOT

EXAMPLES = ROOT / "examples/pytorch"


def launch(cluster, launcher, example, ranks):
    """Returns the output, and the weights, which must have the same bits on all ranks."""
    folder = cluster.folder()
    output = cluster.on("head", *launcher.split(), sys.executable, EXAMPLES / example, cwd=folder)
    return output, common_weights(folder, ranks)


def common_weights(folder, ranks):
    first, *others = (torch.load(folder / f"weights{rank}.pt") for rank in range(ranks))
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
    return first


def regression_alone():
    """Returns the weights, and the mean loss of the last epoch."""
    torch.manual_seed(0)
    points = torch.randn(480, 8)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9), []
    for epoch in range(5):
        for rows in torch.randperm(480, generator=torch.Generator().manual_seed(epoch)).split(48):
            optimizer.zero_grad()
            losses.append(mse_loss(model(points[rows]), points[rows].sum(1, keepdim=True).sin()))
            losses[-1].backward()
            optimizer.step()
    return model.state_dict(), sum(losses[-10:]).item() / 10


def train_alone(model, lr, steps, ranks, loss_of):
    """Plays all ranks in turn, each with its own random numbers. Returns the weights and the last loss."""
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    generators = [torch.Generator().manual_seed(1 + rank) for rank in range(ranks)]
    for _ in range(steps):
        optimizer.zero_grad()
        loss = sum(loss_of(model, generator) for generator in generators) / ranks
        loss.backward()
        optimizer.step()
    return model.state_dict(), loss.item()


def sum_loss(rows, columns):
    def loss_of(model, generator):
        inputs = torch.randn(rows, columns, generator=generator)
        return mse_loss(model(inputs), inputs.sum(1, keepdim=True))

    return loss_of


def assert_loss_fell_on_cpu(output, ranks):
    for rank in range(ranks):
        first, last = map(float, re.findall(rf"rank {rank} on cpu: loss ([\d.]+)", output))
        assert last < first / 10


def test_ddp_under_plain_srun(cluster):
    _, weights = launch(cluster, "srun -N3 -n4", "train.py", 4)
    torch.testing.assert_close(weights, regression_alone()[0])


def test_optuna_under_mpirun(cluster):
    need_tools("mpirun.openmpi")
    mpirun = "mpirun.openmpi -H node01:2,node02:1 --bind-to none -x OMP_NUM_THREADS -x CUDA_VISIBLE_DEVICES"
    output = cluster.on("head", *mpirun.split(), sys.executable, EXAMPLES / "with_optuna.py", cwd=cluster.folder())
    assert "study: COMPLETE PRUNED FAIL COMPLETE" in output
    ends = [re.findall(rf"rank {rank}: (loss [\d.e-]+|\w+\(.*?\))", output) for rank in range(3)]
    assert ends[0] == ends[1] == ends[2]
    before, pruned, failed, after = ends[0]
    assert (pruned, failed) == ("TrialPruned('the loss has diverged')", "MemoryError('a batch of 64 does not fit')")
    # Nothing of the two broken trials has been summed into the next.
    torch.manual_seed(0)
    model = nn.Linear(8, 1)
    for end, lr in (before, 0.01), (after, 0.1):
        assert float(end.split()[1]) == pytest.approx(train_alone(model, lr, 20, 3, sum_loss(16, 8))[1], rel=1e-3)


def test_lightning_under_srun(cluster):
    output, weights = launch(cluster, "srun -N2 --ntasks-per-node=1", "with_lightning.py", 2)
    wanted_weights, wanted_loss = regression_alone()
    torch.testing.assert_close(weights, wanted_weights)
    assert list(map(float, re.findall(r"mean loss ([\d.]+) over ringd", output))) == pytest.approx([wanted_loss] * 2, abs=1e-5)


def test_pot_loss(cluster):
    from scipy.optimize import linear_sum_assignment

    def distance(model, generator):
        noise, samples = torch.randn(64, 2, generator=generator), torch.randn(64, 2, generator=generator) / 2 + 3
        costs = (model(noise)[:, None] - samples).square().sum(2)
        return costs[linear_sum_assignment(costs.detach())].mean()

    output, weights = launch(cluster, "srun -N2 -n2 ringd run --bind-gpu --", "with_pot.py", 2)
    assert_loss_fell_on_cpu(output, 2)
    torch.manual_seed(0)
    # Rounding can tip the choice between two plans that cost nearly the same.
    torch.testing.assert_close(weights, train_alone(nn.Linear(2, 2), 0.1, 30, 2, distance)[0], rtol=0, atol=2e-3)


def test_taichi_kernel(cluster):
    class Snake(nn.Module):
        def forward(self, x):
            return x + x.sin() ** 2

    output, weights = launch(cluster, "srun -N2 -n2 ringd run --bind-gpu --", "with_taichi.py", 2)
    assert_loss_fell_on_cpu(output, 2)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 16), Snake(), nn.Linear(16, 1))
    torch.testing.assert_close(weights, train_alone(model, 0.05, 30, 2, sum_loss(64, 4))[0])
