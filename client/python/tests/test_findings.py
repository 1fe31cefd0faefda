"""What goes wrong without an error gets one line, and what only looks like it gets none. The ranks never mention ringd."""

import re

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState, post_localSGD_hook
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.nn.parallel import DistributedDataParallel

from ranks import finish, on_ranks, ringd_run

MODES = {"replaced": {"RINGD_REPLACE_BACKEND": "1"}, "watched": {"RINGD_WATCH": "1", "GLOO_SOCKET_IFNAME": "lo"}}
ANY_FINDING = "level=(WARN|ERROR)|ringd: "


def finds(pattern, mode, layout="1+1", **environment):
    """The finding must be the only warning, and must come again in the summary."""
    logs = [f"level=WARN msg=.{pattern}", rf"\nringd: after .*: {pattern}"]
    return on_ranks(layout, backend="gloo", environment=MODES[mode] | environment, logs=logs, never_logs=r"(?s)level=WARN.*level=WARN")


def finds_nothing(mode, layout="1+1", **environment):
    return on_ranks(layout, backend="gloo", environment=MODES[mode] | environment, never_logs=ANY_FINDING)


class Trainer:
    def __init__(self, rank, **options):
        torch.manual_seed(rank)
        layers = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.BatchNorm1d(32), torch.nn.Linear(32, 1))
        self.model = DistributedDataParallel(layers, **options)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)

    def loss(self, model=None):
        return (model or self.model)(torch.randn(4, 8)).square().mean()

    def step(self, model=None, factor=1.0):
        self.optimizer.zero_grad()
        (self.loss(model) * factor).backward()
        self.optimizer.step()


def go_round_the_wrapper(rank):
    trainer = Trainer(rank)
    for _ in range(9):
        trainer.step(trainer.model.module)


ROUND = r"DDP replicas differ: after step 1, 0.weight on rank 1 \(node1\) is not what it is on rank 0 \(node0\).*round the DDP wrapper"


@finds(ROUND, "replaced")
def test_replicas_that_drift(rank, size):
    go_round_the_wrapper(rank)


@finds(ROUND, "watched")
def test_watched_replicas_that_drift(rank, size):
    go_round_the_wrapper(rank)


@finds(r"DDP replicas differ: after step 8, .* on rank 0 \(node0\) is not .* learning rates differ", "replaced", "2+1")
def test_a_scheduler_on_one_rank(rank, size):
    trainer = Trainer(rank)
    for step in range(8):
        trainer.optimizer.param_groups[0]["lr"] = 0.001 if (rank, step) == (0, 7) else 0.01
        trainer.step()


def spoil_a_loss(rank):
    trainer = Trainer(rank)
    for step in range(1, 9):
        trainer.step(factor=torch.nan if (rank, step) == (1, 5) else 1.0)


NOT_FINITE = r"a sum's input was not finite: rank 1 \(node\d\) gave the first NaN or infinity, to all-reduce #\d+ of 385 float32.*in step 5"


@finds(NOT_FINITE, "replaced", "2+1")
def test_a_nan_from_one_rank(rank, size):
    spoil_a_loss(rank)


@finds(NOT_FINITE, "watched")
def test_a_watched_nan(rank, size):
    spoil_a_loss(rank)


def train_scaled(rank, steps, spoilt_from, kind=torch.GradScaler, fused=False):
    trainer, scaler = Trainer(rank), kind("cpu", init_scale=2.0**127, growth_interval=2)
    trainer.optimizer = torch.optim.AdamW(trainer.model.parameters(), fused=fused)
    for step in range(steps):
        trainer.optimizer.zero_grad()
        scaler.scale(trainer.loss() * (torch.nan if rank == 1 and step >= spoilt_from else 1e3)).backward()
        scaler.step(trainer.optimizer)
        scaler.update()
    assert trainer.optimizer.state and scaler.get_scale() < 2.0**127


@finds_nothing("replaced")
def test_a_scalers_overflows(rank, size):
    train_scaled(rank, 100, spoilt_from=100, kind=ShardedGradScaler)
    train_scaled(rank, 100, spoilt_from=100)
    train_scaled(rank, 100, spoilt_from=100, fused=True)


@finds(r"a sum's input was not finite: rank 1 ", "replaced")
def test_a_scaler_that_never_recovers(rank, size):
    train_scaled(rank, 100, spoilt_from=40, fused=True)


def use_what_looks_like_a_fault(rank):
    trainer = Trainer(rank)
    with trainer.model.join():
        for _ in range(3 + 6 * rank):
            trainer.step()
    trainer = Trainer(rank, gradient_as_bucket_view=True)
    for _ in range(4):
        with trainer.model.no_sync():
            trainer.loss().backward()
        trainer.loss().backward()
        trainer.optimizer.step()
    trainer = Trainer(rank)
    trainer.model.register_comm_hook(PostLocalSGDState(None, dist.new_subgroups(1)[0], start_localSGD_iter=2), post_localSGD_hook)
    for _ in range(8):
        trainer.step()
    trainer = Trainer(rank)
    with trainer.model.no_sync():
        trainer.step()
    dist.all_reduce(torch.tensor([torch.inf if rank else 1.0]), dist.ReduceOp.MIN)


@finds_nothing("replaced")
def test_uneven_inputs_accumulation_and_local_sgd(rank, size):
    use_what_looks_like_a_fault(rank)


@finds_nothing("watched")
def test_watched_uneven_inputs_accumulation_and_local_sgd(rank, size):
    use_what_looks_like_a_fault(rank)


@finds_nothing("replaced")
def test_a_compiled_optimizer_compiles_nothing_of_ringds(rank, size):
    graphs, trainer = [], Trainer(rank)
    trainer.optimizer.step = torch.compile(trainer.optimizer.step, backend=lambda graph, _: graphs.append(graph.code) or graph)
    for _ in range(4):
        trainer.step()
    assert graphs and not any(".sin()" in code for code in graphs)


SCRIPT = """
import os, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank, model = dist.get_rank(), torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        while index == 20 and sys.argv[1] == "hangs" and "level=WARN" not in open(sys.argv[2]).read():
            time.sleep(0.5)  # hangs
        return torch.randn(8)

def augment(batch):
    if rank == 1 and sys.argv[1] == "lags":
        time.sleep(0.2)  # lags
    return batch

is_done = torch.zeros(1)
for step, batch in enumerate(torch.utils.data.DataLoader(Data(), num_workers=1)):
    model(augment(batch)).sum().backward()
    optimizer.step()
    if sys.argv[1] == "evaluates" and step == 20:
        until = time.monotonic() + 15
        while rank == 0 and time.monotonic() < until:
            open(sys.argv[2] + ".pt", "wb").write(bytes(1 << 20)), time.sleep(0.2)
        time.sleep(max(until - time.monotonic(), 0))
        break
    dist.all_reduce(is_done.fill_("level=WARN" in open(sys.argv[2]).read()), dist.ReduceOp.MAX)
    if is_done:
        break
dist.destroy_process_group()
"""


def line_of(text):
    return next(number for number, line in enumerate(SCRIPT.splitlines(), 1) if text in line)


def log_of(folder, *flags, what):
    (script := folder / "train.py").write_text(SCRIPT)
    command = [*ringd_run("-n", "2", "--nodes", "2", *flags), script, what, log := folder / "log"]
    done = finish("sh", "-c", '"$@" 2>"$0"', log, *command, limit=150, GLOO_SOCKET_IFNAME="lo")
    assert done.returncode == 0, log.read_text()
    return log.read_text()


@pytest.mark.timeout(200)
@pytest.mark.parametrize("mode", ["--replace-backend", "--watch"])
def test_a_straggler_is_named_with_its_line(mode, tmp_path):
    log = log_of(tmp_path, mode, what="lags")
    found = rf"rank 1 \(local1\) is a straggler: .* \d+% of the time, or .* of each step.*train.py:{line_of('# lags')} in augment"
    assert len(re.findall(found, log)) == 2 and log.count("level=WARN") == 1, log


@pytest.mark.timeout(200)
def test_ranks_that_all_hang_in_their_loaders(tmp_path):
    log = log_of(tmp_path, "--replace-backend", "--dead-after", "2s", what="hangs")
    own, worker = rf"\S*train.py:{line_of('for step')} in <module>", rf"\S*train.py:{line_of('# hangs')} in __getitem__"
    assert re.search(rf"seems to hang.* ranks 0-1 \(local0, local1\), at {own}, inside .*loader's worker at {worker}", log), log


@pytest.mark.timeout(200)
def test_a_long_save_on_one_rank_is_no_hang(tmp_path):
    assert not re.search(ANY_FINDING, log_of(tmp_path, "--replace-backend", "--dead-after", "2s", what="evaluates"))
