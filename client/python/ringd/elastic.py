"""Data-parallel training that outlives a lost rank or node. Run it with ``ringd run --min-ranks K``."""

import contextlib
import copy
import io
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler

from ringd._errors import Error, Fault
from ringd._handle import Handle
from ringd._torch import private
from ringd._torch.lookup import backend_of, default_group
from ringd._torch.private import tree_leaves, tree_map_only

__all__ = ["DistributedDataParallel"]

# The state travels in pieces, so a rank that has it already needs room for only one.
_PIECE_BYTES = 16 << 20
# How good a rank's state is. A newcomer's is stale. That of a rank from the launch is initial, until the ranks have chosen one.
_STALE, _INITIAL, _CURRENT = 1, 2, 3

_Rows = TypeVar("_Rows", bound=Sequence[Any] | Tensor)


class _Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


class DistributedDataParallel(nn.Module):
    """Takes the place of torch's class, on the default group. Train inside ``steps``, or ``epochs`` and ``batches``.

    It makes no collective call until that loop begins, and a script that may be restarted must not either.
    Unused parameters are always found, whatever ``find_unused_parameters`` says.
    """

    def __init__(
        self,
        module: nn.Module,
        device_ids: Sequence[int | torch.device] | None = None,
        *,
        broadcast_buffers: bool = True,
        bucket_cap_mb: float = 25,
        find_unused_parameters: bool = True,
    ) -> None:
        super().__init__()
        backend = backend_of(default_group())
        if backend is None:
            raise TypeError('ringd.elastic needs torch.distributed.init_process_group("ringd") first')
        if device_ids and len(device_ids) > 1:
            raise ValueError(f"device_ids takes one device per rank, not {len(device_ids)}")
        self.module = module
        # What the job has finished. Unlike a counter of the script's own, these are right on a newcomer.
        self.step = self.epoch = 0
        # The ranks that began this step, which is the same list on all of them.
        self.members: list[int] = []
        self._handle: Handle = backend._handle
        self._broadcast_buffers = broadcast_buffers
        self._input_device = torch.device(device_ids[0]) if device_ids else None
        self._reducer = _Reducer(self._handle, module, bucket_cap_mb * 2**20)
        self._carried: Sequence[_Stateful] = ()
        self._quality = _INITIAL
        self._samples_done = 0
        self._syncing = True
        self._at_boundary = self._in_epochs = False
        # What a newcomer got from a peer in mid-epoch, until it has reached the same place.
        self._handed_over: io.BytesIO | None = None

    def forward(self, *inputs: Any, **named: Any) -> Any:
        if self._input_device is not None:
            inputs, named = tree_map_only(Tensor, lambda tensor: tensor.to(self._input_device), (inputs, named))
        output = self.module(*inputs, **named)
        if torch.is_grad_enabled():
            self._reducer.expect(output, syncing=self._syncing, admitted=self._quality == _CURRENT)
        return output

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Lets the gradients of the block's forward passes add up on this rank, until a later one averages them."""
        before, self._syncing = self._syncing, False
        try:
            yield
        finally:
            self._syncing = before

    def steps(self, count: int, *carried: _Stateful) -> Iterator[int]:
        """Yields step numbers until the job has done ``count``. A newcomer starts where the others are.

        It gets the module's state from a peer, and that of ``carried``: the optimizer, a scheduler and the like.
        """
        self._begin(carried)
        while self.step < count:
            self._at_boundary = False
            yield self.step
            self.step += 1
            self._meet()

    def shard(self, rows: _Rows) -> _Rows:
        """Gives this rank's part of a batch that is the same on all. The ranks that are present share all of it."""
        if self._quality != _CURRENT:
            raise Error("shard works only inside the loop of steps or epochs")
        if len(rows) < len(self.members):
            raise ValueError(f"cannot share {len(rows)} rows among {len(self.members)} ranks")
        return rows[self.members.index(self._handle.rank) :: len(self.members)]  # type: ignore[return-value]

    def epochs(self, count: int, *carried: _Stateful) -> Iterator[int]:
        """Is like ``steps``, for a loop with one pass over ``batches`` in it. A newcomer starts in mid-epoch."""
        self._begin(carried)
        self._in_epochs = True
        try:
            while self.epoch < count:
                yield self.epoch
                self.epoch, self._samples_done = self.epoch + 1, 0
        finally:
            self._in_epochs = False
        if not self._at_boundary:
            self._meet()

    def batches(self, loader: DataLoader[Any]) -> Iterator[Any]:
        """Yields this rank's batches of what is left of the epoch. With all ranks present they are the loader's own.

        The loader needs a DistributedSampler. Batches keep their size, so an epoch has more steps with fewer ranks.
        """
        if not self._in_epochs:
            raise Error("batches works only inside the loop of epochs")
        if type(loader.sampler) is not DistributedSampler or loader.batch_size is None:
            raise TypeError(
                "batches needs a DataLoader with a batch_size and torch's own DistributedSampler; otherwise use steps and shard"
            )
        if self._handed_over is not None:
            # The top of the epoch's body has just run on a state that had been through it, perhaps with a scheduler's step.
            self._restore(self._handed_over)
            self._handed_over = None
        order, planned_for = _order(loader.sampler, self.epoch), None
        loaded: Iterator[Any] = iter(())
        while self._samples_done < len(order):
            if not self._at_boundary:
                self._meet(mid_epoch=True)
            if planned_for != self.members:
                planned_for = self.members
                loaded = _load(loader, order, self._samples_done, planned_for.index(self._handle.rank), len(planned_for))
            self._at_boundary = False
            try:
                batch = next(loaded)
            except StopIteration:
                return
            self._samples_done += loader.batch_size * len(planned_for)
            try:
                yield batch
            finally:
                self.step += 1

    def _begin(self, carried: Sequence[_Stateful]) -> None:
        for thing in carried:
            if not (hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")):
                raise TypeError(f"cannot carry a {type(thing).__name__} to a newcomer: it needs state_dict and load_state_dict")
        self._carried = carried
        if not self._at_boundary:
            self._meet()

    def _meet(self, *, mid_epoch: bool = False) -> None:
        """Is the step boundary. A newcomer's first one is any later one of the others."""
        handle = self._handle
        newcomers = handle.admit()
        if handle.rank in newcomers:
            self._quality = _STALE
        if newcomers or self._quality != _CURRENT:
            self._sync_state(mid_epoch)
        # Not members(), which changes at a different moment on each rank.
        self.members = handle.contributors() if handle.elastic else list(range(handle.size))
        if self._broadcast_buffers:
            self._sync_buffers()
        self._at_boundary = True

    def _sync_state(self, mid_epoch: bool) -> None:
        """Returns when all ranks have the same state. Each call ends alike on all, so all take the same turns."""
        while True:
            votes = torch.zeros(self._handle.size, dtype=torch.uint8)
            votes[self._handle.rank] = self._quality
            dist.all_reduce(votes, dist.ReduceOp.MAX)
            qualities = votes.tolist()
            if max(qualities) == _STALE:
                raise Error("all ranks that had the training state were lost before they could pass it on; restart the job")
            if _STALE not in qualities and _INITIAL not in qualities:
                return
            source = qualities.index(max(qualities))
            is_source = source == self._handle.rank
            state = io.BytesIO() if is_source or self._quality != _CURRENT else None
            if state is not None and is_source:
                self._save(state, mid_epoch)
            if _stream(self._handle, source, state):
                if state is not None and not is_source:
                    self._restore(state)
                self._quality = _CURRENT

    def _save(self, file: io.BytesIO, mid_epoch: bool) -> None:
        states = [thing.state_dict() for thing in (self.module, *self._carried)]
        torch.save((states, self.step, self.epoch, self._samples_done, mid_epoch), file)

    def _restore(self, file: io.BytesIO) -> None:
        file.seek(0)
        states, self.step, self.epoch, self._samples_done, mid_epoch = torch.load(file, map_location="cpu", weights_only=True)
        self._handed_over = file if mid_epoch else None
        if len(states) != 1 + len(self._carried):
            raise Error(f"the other ranks carry {len(states) - 1} objects beside the model, and this one {len(self._carried)}")
        for thing, state in zip((self.module, *self._carried), states, strict=True):
            thing.load_state_dict(state)

    @torch.no_grad()
    def _sync_buffers(self) -> None:
        for alike in _by_kind(list(self.module.buffers())):
            flat = torch.cat([buffer.flatten() for buffer in alike])
            for source in self.members:
                # A broadcast that fails may have written a part.
                if _broadcast(self._handle, source, received := flat.clone()):
                    break
            for buffer, values in zip(alike, received.split([buffer.numel() for buffer in alike]), strict=True):
                buffer.copy_(values.view_as(buffer))


def _by_kind(tensors: list[Tensor]) -> list[list[Tensor]]:
    kinds: dict[object, list[Tensor]] = {}
    for tensor in tensors:
        kinds.setdefault((tensor.dtype, tensor.device), []).append(tensor)
    return list(kinds.values())


def _broadcast(handle: Handle, source: int, tensor: Tensor) -> bool:
    """Returns False, on all ranks, if the source was lost."""
    try:
        dist.broadcast(tensor, source)
    except Fault as fault:
        if handle.elastic and fault.cause == "rank-lost" and source not in handle.members():
            return False
        raise
    return True


def _stream(handle: Handle, source: int, file: io.BytesIO | None) -> bool:
    """Broadcasts the source's file into the others. Ranks with none drop what they get."""
    is_source = source == handle.rank
    length = torch.tensor([file.tell() if file else 0])
    if not _broadcast(handle, source, length):
        return False
    total = int(length)
    memory = bytearray(min(total, _PIECE_BYTES))
    if file:
        file.seek(0)
    for start in range(0, total, _PIECE_BYTES):
        piece = memoryview(memory)[: total - start]
        if file and is_source:
            file.readinto(piece)
        if not _broadcast(handle, source, torch.frombuffer(piece, dtype=torch.uint8)):
            return False
        if file and not is_source:
            file.write(piece)
    return True


def _order(sampler: DistributedSampler[Any], epoch: int) -> list[int]:
    whole: DistributedSampler[Any] = DistributedSampler(sampler.dataset, 1, 0, shuffle=sampler.shuffle, seed=sampler.seed)
    whole.set_epoch(epoch)
    return list(whole)


def _load(loader: DataLoader[Any], order: list[int], done: int, place: int, ranks: int) -> Iterator[Any]:
    """Deals the rest of an epoch as DistributedSampler would, and loads one rank's share as the loader would."""
    rest = order[done:]
    if loader.sampler.drop_last:  # type: ignore[attr-defined]
        del rest[len(rest) - len(rest) % ranks :]
    else:
        rest += [order[index % len(order)] for index in range(-len(rest) % ranks)]
    # DataLoader refuses a new sampler once it is built, and its arguments vary with the release.
    twin = copy.copy(loader)
    share = torch.utils.data.BatchSampler(rest[place::ranks], loader.batch_size or 1, loader.drop_last)
    vars(twin).update(batch_sampler=share)
    private.forget_workers(twin)
    return iter(twin)


class _Bucket:
    """The gradients of some parameters, and after them a mark for each that is not 0 if any rank had one."""

    def __init__(self, handle: Handle, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        sizes = [parameter.numel() for parameter in parameters]
        like, count = parameters[0], sum(sizes) + len(sizes)
        if like.is_cpu:
            self.flat = torch.frombuffer(handle.alloc(count * like.element_size()), dtype=like.dtype)
        else:
            self.flat = like.new_zeros(count)
        *pieces, self.marks = self.flat.split([*sizes, len(sizes)])
        self.views = [piece.view(parameter.shape) for piece, parameter in zip(pieces, parameters, strict=True)]
        self.ready: set[int] = set()
        self.work: dist.Work | None = None
        # A parameter that is shared between reentrant checkpoints gets its gradient in parts.
        self.outdated = False

    @torch.no_grad()
    def start(self) -> None:
        self.marks.fill_(1)
        for index, (parameter, view) in enumerate(zip(self.parameters, self.views, strict=True)):
            if parameter.grad is None:
                view.zero_()
                self.marks[index] = 0
            elif parameter.grad.is_sparse:
                raise TypeError("ringd.elastic takes no sparse gradients; make the embedding with sparse=False")
            else:
                view.copy_(parameter.grad)
        self.work, self.outdated = dist.all_reduce(self.flat, dist.ReduceOp.AVG, async_op=True), False

    def wait(self) -> None:
        if self.work is not None:
            self.work.wait()

    @torch.no_grad()
    def deliver(self) -> None:
        self.wait()
        if self.outdated:
            self.start()
            self.wait()
        for index, (parameter, view) in enumerate(zip(self.parameters, self.views, strict=True)):
            if parameter.grad is not None:
                parameter.grad.copy_(view)
            elif self.marks[index] != 0:
                parameter.grad = torch.empty_like(parameter).copy_(view)


class _Reducer:
    """Averages gradients while backward runs. The buckets depend only on the module, so a newcomer has the same."""

    def __init__(self, handle: Handle, module: nn.Module, bucket_bytes: float) -> None:
        # Backward reaches the last parameters first.
        trained: list[Tensor] = [parameter for parameter in reversed([*module.parameters()]) if parameter.requires_grad]
        if not trained:
            raise ValueError("the module has no parameter that needs a gradient")
        runs: list[list[Tensor]] = []
        for alike in _by_kind(trained):
            room = 0.0
            for parameter in alike:
                if room <= 0:
                    runs.append([])
                    room = bucket_bytes
                runs[-1].append(parameter)
                room -= parameter.nbytes
        places = {id(parameter): place for place, parameter in enumerate(trained)}
        self._buckets = [_Bucket(handle, run) for run in sorted(runs, key=lambda run: places[id(run[-1])])]
        self._bucket_of = {id(parameter): bucket for bucket in self._buckets for parameter in bucket.parameters}
        self._started = 0
        self._syncing = self._admitted = self._running = False
        # Autograd has a thread for each device.
        self._lock = threading.Lock()
        # The module must not keep this object's buckets, or feed them, once its wrapper is gone.
        take = weakref.WeakMethod(self._take)
        for parameter in trained:
            hook = parameter.register_post_accumulate_grad_hook(lambda done: (method := take()) and method(done))
            weakref.finalize(self, hook.remove)

    def expect(self, output: Any, *, syncing: bool, admitted: bool) -> None:
        """Prepares for the backward pass of a forward pass."""
        self._syncing, self._admitted = syncing, admitted
        if self._running and not private.is_in_backward():
            self._reset()  # the last pass raised
        for tensor in tree_leaves(output) if syncing else ():
            if isinstance(tensor, Tensor) and tensor.grad_fn is not None:
                # A parameter's hook may first run in a checkpoint's inner pass, which ends too early.
                tensor.register_hook(lambda _: self._take(None))

    def _take(self, parameter: Tensor | None) -> None:
        if not self._syncing:
            return
        if not self._admitted:
            raise Error("backward works only inside the loop of steps or epochs, where the ranks have the same weights")
        with self._lock:
            if not self._running:
                self._running = True
                private.at_end_of_backward(self._finish)
            if parameter is not None:
                bucket = self._bucket_of[id(parameter)]
                bucket.ready.add(id(parameter))
                bucket.outdated = bucket.work is not None
                self._start(everything=False)

    def _start(self, *, everything: bool) -> None:
        """Keeps to the buckets' order, whatever order this rank's gradients come in."""
        while self._started < len(self._buckets):
            bucket = self._buckets[self._started]
            if not everything and len(bucket.ready) < len(bucket.parameters):
                return
            bucket.start()
            self._started += 1

    def _finish(self) -> None:
        self._start(everything=True)
        for bucket in self._buckets:
            bucket.deliver()
        self._reset()

    def _reset(self) -> None:
        for bucket in self._buckets:
            # The backward pass has raised any fault, or else the next call does.
            with contextlib.suppress(Fault):
                bucket.wait()
            bucket.ready, bucket.work = set(), None
        self._started, self._running = 0, False
