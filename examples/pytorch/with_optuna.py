"""Optuna over DDP, where one rank alone can end a trial: mpirun -np 3 python with_optuna.py"""

import contextlib

import optuna
import torch
import torch.distributed as dist
from optuna_integration import TorchDistributedTrial
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ringd

TRIALS = [{"lr": 0.01, "batch": 16}, {"lr": 10.0, "batch": 16}, {"lr": 0.1, "batch": 64}, {"lr": 0.1, "batch": 16}]

dist.init_process_group("ringd")
rank, last_rank = dist.get_rank(), dist.get_world_size() - 1


def objective(single_trial: optuna.Trial | None) -> float:
    # What one rank raises in this block is raised on all, and the group goes on.
    with ringd.scope():
        trial = TorchDistributedTrial(single_trial)
        lr, batch = trial.suggest_float("lr", 0.001, 10, log=True), trial.suggest_int("batch", 8, 64)
        torch.manual_seed(0)
        model = DistributedDataParallel(nn.Linear(8, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=lr)
        torch.manual_seed(1 + rank)
        for _ in range(20):
            inputs = torch.randn(batch, 8)
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
            # Only the last rank watches the loss, and rank 1 plays a machine with little memory.
            if rank == last_rank and loss > 1000:
                raise optuna.TrialPruned("the loss has diverged")
            if rank == 1 and batch > 32:
                raise MemoryError(f"a batch of {batch} does not fit")
            loss.backward()
            optimizer.step()
        dist.all_reduce(mean := loss.detach(), dist.ReduceOp.AVG)
        return mean.item()


def reported(single_trial: optuna.Trial | None) -> float:
    try:
        value = objective(single_trial)
    except Exception as error:
        print(f"rank {rank}: {error!r}")
        raise
    print(f"rank {rank}: loss {value}")
    return value


if rank == 0:
    study = optuna.create_study()
    for parameters in TRIALS:
        study.enqueue_trial(parameters)
    study.optimize(reported, n_trials=len(TRIALS), catch=MemoryError)
    print("study:", *(trial.state.name for trial in study.trials))
else:
    for _ in TRIALS:
        with contextlib.suppress(optuna.TrialPruned, MemoryError):
            reported(None)
dist.destroy_process_group()
