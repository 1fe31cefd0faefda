"""ringd.elastic, on ranks that are forked from a warm torch and kill themselves at chosen moments."""

import copy
import os
import secrets
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler

import ringd
from ranks import clean_environment, on_ranks, run_processes
from ringd import elastic
from ringd.elastic import DistributedDataParallel


def run_job(body, folder, nodes, lives, killed, min_ranks=1):
    """Runs body(life, folder) for each life. "1" is rank 1; "1b" takes its place once the file "start-1b" exists."""
    job = {"RINGD_JOB": secrets.token_hex(8), "RINGD_SECRET": secrets.token_hex(16), "RINGD_MIN_RANKS": str(min_ranks)}
    job |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "WORLD_SIZE": str(len(nodes))}
    bodies = []
    for life in lives.split():
        rank = int(life[0])
        place = {"LOCAL_RANK": str(nodes[:rank].count(nodes[rank])), "LOCAL_WORLD_SIZE": str(nodes.count(nodes[rank]))}
        bodies.append((live, (body, life, folder), clean_environment(RANK=life[0], RINGD_NODE_NAME=nodes[rank], **place, **job)))
    run_processes(bodies, killed=[lives.split().index(life) for life in killed.split()])


def live(body, life, folder):
    while life[1:] and not (folder / f"start-{life}").exists():
        time.sleep(0.02)
    dist.init_process_group("ringd")
    body(life, folder)
    dist.destroy_process_group()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def exactly(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def rows_of(step, rank):
    return torch.randn(5, 4, generator=torch.Generator().manual_seed(100 * step + rank))


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.rare, self.never, self.last = (nn.Linear(4, 4) for _ in range(4))
        self.wide = nn.Linear(4, 1).double()
        self.first.bias.requires_grad = False

    def forward(self, rows, take_rare):
        rows = self.first(rows).tanh()
        if take_rare:
            rows = self.rare(rows)
        for _ in range(2):
            rows = checkpoint(self.last, rows, use_reentrant=True)
        return {"loss": self.wide(rows.double()).square().mean()}


@on_ranks("2+1")
def test_gradients_match_one_process(rank, size):
    for cap in 1e-6, 25:
        torch.manual_seed(0)
        twin = Branches()
        torch.manual_seed(rank)
        model = DistributedDataParallel(Branches(), bucket_cap_mb=cap)
        optimizers = [torch.optim.SGD(net.parameters(), lr=0.1, weight_decay=0.1) for net in (model, twin)]
        for step in model.steps(4, optimizers[0]):
            with model.no_sync():
                model(rows_of(step + 50, rank), step == rank == 1)["loss"].backward()
            own = twin(rows_of(step + 50, rank), step == rank == 1)["loss"]
            torch.testing.assert_close(model.module.wide.bias.grad, torch.autograd.grad(own, twin.wide.bias)[0])
            model(rows_of(step, rank), step == rank == 2)["loss"].backward()
            for peer in range(size):
                (twin(rows_of(step + 50, peer), step == peer == 1)["loss"] / size).backward()
                (twin(rows_of(step, peer), step == peer == 2)["loss"] / size).backward()
            assert [mine.grad is None for mine in model.parameters()] == [other.grad is None for other in twin.parameters()]
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        assert model.step == 4
        torch.testing.assert_close(model.module.state_dict(), twin.state_dict())


@on_ranks("2")
def test_a_bucket_is_summed_while_backward_runs(rank, size):
    model = DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), bucket_cap_mb=1e-6)
    waited = []
    model.module[0].weight.register_hook(lambda _: waited.append(model._reducer._buckets[0].work.wait()))
    for step in model.steps(1):
        model(rows_of(step, rank)).sum().backward()
    assert waited == [True]


@on_ranks("3")
def test_batches_are_the_loaders_own(rank, size):
    for length, shuffle, cut_sampler, cut_loader in [
        (20, True, False, False),
        (20, False, True, False),
        (23, True, False, True),
        (2, True, False, False),
    ]:
        sampler = DistributedSampler(range(length), shuffle=shuffle, seed=7, drop_last=cut_sampler)
        loader = DataLoader(
            range(length), batch_size=3, sampler=sampler, drop_last=cut_loader, collate_fn=tuple, num_workers=int(length == 23)
        )
        model, steps = DistributedDataParallel(nn.Linear(1, 1)), 0
        for epoch in model.epochs(2):
            sampler.set_epoch(epoch)
            assert list(model.batches(loader)) == list(loader)
            steps += len(loader)
        assert (model.epoch, model.step) == (2, steps)


@on_ranks("2")
def test_misuse_is_named(rank, size):
    with pytest.raises(ValueError, match="no parameter"):
        DistributedDataParallel(nn.ReLU())
    model = DistributedDataParallel(nn.Embedding(2, 2, sparse=True))
    for error, text, call in [
        (ringd.Error, "only inside the loop", lambda: model(torch.tensor([0])).sum().backward()),
        (ringd.Error, "only inside the loop", lambda: model.shard([1, 2])),
        (ringd.Error, "only inside the loop", lambda: next(model.batches(DataLoader([1])))),
        (TypeError, "cannot carry a dict", lambda: next(model.steps(1, {}))),
    ]:
        with pytest.raises(error, match=text):
            call()
    for _ in model.epochs(1):
        assert model.shard([5, 6, 7]) == [[5, 7], [6]][rank]
        with pytest.raises(ValueError, match="1 rows among 2 ranks"):
            model.shard([1])
        with pytest.raises(TypeError, match="DistributedSampler"):
            next(model.batches(DataLoader([1])))
        with pytest.raises(TypeError, match="sparse"):
            model(torch.tensor([0])).sum().backward()


def lose_a_rank_in_backward(life, folder):
    rank = int(life)
    torch.manual_seed(rank)
    model = DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)), bucket_cap_mb=1e-6)
    for step in model.steps(3):
        twin = copy.deepcopy(model.module)
        if (rank, step) == (0, 1):
            model.module[0].weight.register_hook(lambda _: model._reducer._buckets[1].wait() or die())
        model.zero_grad()
        model(rows_of(step, rank)).square().mean().backward()
        # Rank 0 dies between the last layer's buckets and the first's.
        for layer, ranks in (2, [0, 1, 2] if step < 2 else [1, 2]), (0, [0, 1, 2] if step < 1 else [1, 2]):
            loss = sum(twin(rows_of(step, peer)).square().mean() for peer in ranks) / len(ranks)
            torch.testing.assert_close(model.module[layer].weight.grad, torch.autograd.grad(loss, twin[layer].weight)[0])
    assert model.members == [1, 2] and model.shard(range(4)) == range(rank - 1, 4, 2)
    torch.save(model.module.state_dict(), folder / life)


@pytest.mark.parametrize("nodes", ["aaa", "abc"])
def test_each_bucket_is_the_mean_of_its_contributors(nodes, tmp_path):
    run_job(lose_a_rank_in_backward, tmp_path, nodes, "0 1 2", killed="0")
    exactly(torch.load(tmp_path / "1"), torch.load(tmp_path / "2"))


def die_at_piece(armed):
    """Kills this process at the third broadcast after armed() has become true."""
    broadcast, seen = elastic._broadcast, []

    def counted(group, source, tensor):
        if tensor.dtype == torch.uint8 and armed():
            seen.append(source)
            if len(seen) == 3:
                die()
        return broadcast(group, source, tensor)

    elastic._broadcast = counted


def train_through_transfers(life, folder):
    """Rank 3 dies. Its first successor dies in mid-transfer, and so does rank 0, the source of the second."""
    elastic._PIECE_BYTES = 512
    model = DistributedDataParallel(nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Linear(16, 1)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    loader = DataLoader(range(24), batch_size=2, sampler=DistributedSampler(range(24)))
    if life == "3b":
        die_at_piece(lambda: (folder / "3b-came").touch() or True)
    if life == "0":
        die_at_piece((folder / "start-3c").exists)
    for epoch in model.epochs(10**6, optimizer, scheduler):
        scheduler.step()
        for batch in model.batches(loader):
            with open(folder / f"seen-{epoch}", "a") as seen:
                seen.write(" ".join(map(str, batch.tolist())) + "\n")
            if (life, model.step) == ("3", 1):
                die()
            if 3 not in model.members:
                (folder / ("start-3c" if came(folder) else "start-3b")).touch()
            optimizer.zero_grad()
            model(rows_of(model.step, int(batch[0]))).square().mean().backward()
            optimizer.step()
        if model.members == [1, 2, 3]:
            model.epoch = 10**6
    torch.save([model.step, model.state_dict(), optimizer.state_dict()["state"], scheduler.get_last_lr()], folder / life)


def came(folder):
    """Is read at a step's start, so it counts only a transfer that is over."""
    return (folder / "3b-came").exists()


@pytest.mark.parametrize("nodes", ["aaaa", "abcc"])
def test_state_reaches_a_newcomer_although_its_source_dies(nodes, tmp_path):
    run_job(train_through_transfers, tmp_path, nodes, "0 1 2 3 3b 3c", killed="0 3 3b")
    for life in "2", "3c":
        exactly(torch.load(tmp_path / life), torch.load(tmp_path / "1"))
    epochs = [list(map(int, path.read_text().split())) for path in tmp_path.glob("seen-*")]
    assert len(epochs) > 1
    for seen in epochs:
        # Only the padding of the last step repeats a sample.
        assert set(seen) == set(range(24)) and len(seen) < 24 + 4


def lose_the_only_source(life, folder):
    elastic._PIECE_BYTES = 64
    model = DistributedDataParallel(nn.Linear(4, 4))
    if life == "0":
        die_at_piece((folder / "start-1b").exists)
    with pytest.raises(ringd.Error, match="all ranks that had the training state were lost"):
        for _ in model.steps(10**9):
            assert life != "1b"
            if life == "1":
                die()
            if model.members == [0]:
                (folder / "start-1b").touch()
            time.sleep(0.01)


def test_a_newcomer_never_trains_from_its_own_weights(tmp_path):
    run_job(lose_the_only_source, tmp_path, "aa", "0 1 1b", killed="0 1")


def fall_below_the_minimum(life, folder):
    model = DistributedDataParallel(nn.Linear(4, 4))
    with pytest.raises(ringd.Fault, match="--min-ranks is 2"):
        for step in model.steps(2):
            if life == "1":
                die()
            model(rows_of(step, 0)).sum().backward()


def test_too_few_ranks_fail(tmp_path):
    run_job(fall_below_the_minimum, tmp_path, "aa", "0 1", killed="1", min_ranks=2)
