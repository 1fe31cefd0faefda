"""A process group that has each call compared, and then passes it to the group that torch has made."""

import collections
import ctypes
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ringd import _library
from ringd._elements import OPS, element
from ringd._errors import Fault
from ringd._handle import Handle
from ringd._torch import patch, reduction
from ringd._torch.collectives import Collectives
from ringd._torch.lookup import backend_of
from ringd._torch.watcher import COLLECTIVE, MESSAGE, Watcher, check, failed

# As in client/c/bridge.h.
_ALL_REDUCE, _BARRIER, _BROADCAST, _REDUCE, _ALL_GATHER, _REDUCE_SCATTER, _ALL_TO_ALL, _, _GATHER, _SCATTER, _SEND, _RECEIVE = range(12)

# The kind of each method, the argument whose elements all ranks must agree on, and the one with its options.
_COLLECTIVES = {
    name: (kind, data, options)
    for kind, data, options, names in [
        (_ALL_REDUCE, 0, 1, "allreduce allreduce_coalesced"),
        (_BROADCAST, 0, 1, "broadcast"),
        (_REDUCE, 0, 1, "reduce"),
        (_ALL_GATHER, 0, 2, "allgather allgather_coalesced all_gather_single all_gather_single_coalesced"),
        (_ALL_GATHER, 0, 2, "_allgather_base allgather_into_tensor_coalesced"),
        (_REDUCE_SCATTER, 1, 2, "reduce_scatter reduce_scatter_single reduce_scatter_single_coalesced"),
        (_REDUCE_SCATTER, 1, 2, "_reduce_scatter_base reduce_scatter_tensor_coalesced"),
        (_ALL_TO_ALL, 1, 2, "alltoall alltoall_base all_to_all_single"),
        (_GATHER, 1, 2, "gather gather_single"),
        (_SCATTER, 0, 2, "scatter"),
        (_SEND, 0, 1, "send"),
        (_RECEIVE, 0, 1, "recv recv_anysource"),
    ]
    for name in names.split()
    if hasattr(dist.ProcessGroup, name)
}
_OPS = {kind: OPS[name] for name, kind in reduction.KINDS.items()}
# The library's type for each of torch's, and how many of it make an element.
_ELEMENTS: dict[torch.dtype, tuple[int, int]] = {}
# No program has a negative tag.
_UNEVEN_TAG = -1


def _element(dtype: torch.dtype) -> tuple[int, int]:
    found = element(str(dtype).removeprefix("torch."), dtype.itemsize)
    return _ELEMENTS.setdefault(dtype, (found.dtype, found.parts))


def _measure(data: Any) -> tuple[Tensor | None, int]:
    """Returns the first tensor in some lists, and the elements of all."""
    if isinstance(data, Tensor):
        return data, data.numel()
    measured = [_measure(part) for part in data]
    return (measured[0][0] if measured else None), sum(count for _, count in measured)


class Work(dist.Work):
    def __init__(self, work: Any, watcher: Watcher, device: torch.device | None, awaits: int) -> None:
        """``device`` is None for one whose wait blocks the host."""
        super().__init__()
        self._work, self._watcher, self._device, self._awaits = work, watcher, device, awaits

    def wait(self, *timeout: Any, **named: Any) -> bool:
        watcher = self._watcher
        watcher.inside = self._awaits
        try:
            try:
                done = self._work.wait(*timeout, **named)
            finally:
                watcher.inside = 0
        except RuntimeError as error:
            raise watcher.explain(error, launched=True) from None
        check()
        if self._device is not None:
            watcher.follow_stream(self._device)
        elif watcher.latest is self._work:
            watcher.latest = None
        return bool(done)

    def get_future(self) -> "torch.futures.Future[Any]":
        if self._device is None and torch._C._current_graph_task_id() != -1:
            # DDP would wait in C++, and turn a fault into text. This runs just before it does.
            torch.autograd.Variable._execution_engine.queue_callback(self.wait)  # type: ignore[arg-type, unused-ignore]
        return self._work.get_future()  # type: ignore[no-any-return]


class Group(dist.ProcessGroup):
    """``stock`` may also have a backend of ringd's, whose tensors are not watched."""

    def __init__(self, stock: Any, watcher: Watcher, store: dist.Store) -> None:
        try:
            super().__init__(store, stock.rank(), stock.size())
        except TypeError:  # older releases cannot make a Python group with a store
            super().__init__(stock.rank(), stock.size())  # type: ignore[call-arg, arg-type, unused-ignore]
        self._stock, self._watcher, self._own, self._size = stock, watcher, backend_of(stock), stock.size()
        # DDP's join keeps only the C++ half of a scalar all-reduce's Work, which would hang.
        self._scalar_works: collections.deque[Work] = collections.deque(maxlen=16)

    @property
    def _handle(self) -> Handle:
        return self._watcher.handle

    @property
    def _inner(self) -> Any:
        return self._watcher.group if self._own is None else self._stock

    def _group_for(self, device: torch.device) -> Any:
        return self._watcher.group if self._own is None or torch.device(device).type in self._watcher.devices else self._stock

    def _get_backend(self, device: torch.device) -> Any:
        return self._group_for(device)._get_backend(device)

    def _launch(self, name: str, device: torch.device | None, awaits: int, arguments: Any, named: Any, blocks: bool = False) -> Any:
        """A call that ``blocks`` the host anyway is waited for here, which saves a wrapper."""
        watcher, work = self._watcher, None
        watcher.inside = awaits
        watcher.launches += 1
        try:
            try:
                work = getattr(watcher.group, name)(*arguments, **named)
                if blocks and work is not None:
                    work.wait()
            finally:
                watcher.inside = 0
        except RuntimeError as error:
            raise watcher.explain(error, launched=work is not None) from None
        if blocks or work is None:
            check()
            if device is not None:
                watcher.follow_stream(device)
            return work
        if awaits == COLLECTIVE and (device is None or not torch.cuda.is_current_stream_capturing()):
            watcher.latest = work
        return Work(work, watcher, device, awaits)

    def barrier(self, *arguments: Any, **named: Any) -> Any:
        device = getattr(arguments[0] if arguments else named.get("opts"), "device", None) or torch.device("cpu")
        if self._own is not None and device.type not in self._watcher.devices:
            return self._stock.barrier(*arguments, **named)
        self._watcher.compare(_BARRIER, 0, 0, 0, 0)
        return self._launch("barrier", None, COLLECTIVE, arguments, named)

    def _start_coalescing(self, device: torch.device) -> None:
        self._group_for(device)._start_coalescing(device)

    def _end_coalescing(self, device: torch.device) -> Any:
        if self._group_for(device) is not self._watcher.group or (self._own is not None and device.type not in self._watcher.devices):
            return self._stock._end_coalescing(device)
        return self._launch("_end_coalescing", device if device.type == "cuda" else None, MESSAGE, (device,), {})

    def _compare_splits(self, given: tuple[Any, ...], dtype: int, parts: int) -> None:
        """The ranks sum a digest that cancels if each pair agrees. Otherwise they compare pair by pair, to name one."""
        taken, sent = (_splits(given[side], given[side + 2] if isinstance(given[0], Tensor) else (), self._size) for side in (0, 1))
        watcher, own = self._watcher, self._handle.rank
        terms = sum(hash((own, peer, sent[peer])) - hash((peer, own, taken[peer])) for peer in range(self._size))
        digest = ctypes.c_uint64(terms)
        try:
            self._handle.call("all_reduce", ctypes.byref(digest), ctypes.byref(digest), 1, _library.INT64, _library.SUM)
        except Fault as fault:
            raise failed(fault) from None
        if digest.value:
            for peer in range(self._size):
                watcher.compare(_SEND, sent[peer] * parts, dtype, 0, peer, _UNEVEN_TAG, may_wait=False)
                watcher.compare(_RECEIVE, taken[peer] * parts, dtype, 0, peer, _UNEVEN_TAG, may_wait=False)
            while (named := watcher.await_fault(1)) is None:
                pass  # the sends have the group's timeout
            raise named

    def set_timeout(self, timeout: Any) -> None:
        self._handle.set_timeout(_library.milliseconds(timeout.total_seconds()))
        self._inner.set_timeout(timeout)

    def abort(self) -> None:
        if not self._handle.closed:
            self._handle.abort("the process group was aborted")
            self._watcher.close()
        self._inner.abort()

    def shutdown(self) -> None:
        watcher = self._watcher
        if not self._handle.is_ours():
            return
        try:
            if not watcher.aborted:
                watcher.group.shutdown()
        finally:
            watcher.close()
            if self._own is not None:
                Collectives.shutdown(self._own)


def _splits(data: Any, rows: Any, size: int) -> list[int]:
    """The elements for each rank. A list that is too short is the backend's to refuse."""
    if not isinstance(data, Tensor):
        counts = [tensor.numel() for tensor in data]
    elif rows:
        counts = [row * (data.numel() // max(len(data), 1)) for row in rows]
    else:
        counts = [data.numel() // size] * size
    return (counts + [0] * size)[:size]


def _watching(name: str, kind: int, data: int, options: int) -> Callable[..., Any]:
    pieces, reduces = kind in (_ALL_GATHER, _REDUCE_SCATTER), kind in (_ALL_REDUCE, _REDUCE, _REDUCE_SCATTER)
    rooted = kind in (_BROADCAST, _REDUCE, _GATHER, _SCATTER)

    def call(self: Group, *arguments: Any, **named: Any) -> Any:
        given = (*arguments, *named.values()) if named else arguments
        tensors = given[data]
        # Most calls have one tensor in a list.
        if type(tensors) is list and len(tensors) == 1 and type(tensor := tensors[0]) is Tensor:
            count = tensor.numel()
        else:
            tensor, count = _measure(tensors)
        watcher = self._watcher
        if tensor is None or (self._own is not None and tensor.device.type not in watcher.devices):
            return getattr(self._inner, name)(*arguments, **named)
        dtype, parts = _ELEMENTS.get(tensor.dtype) or _element(tensor.dtype)
        device, chosen = tensor.device if tensor.is_cuda else None, given[options] if len(given) > options else None
        if kind >= _SEND:
            peer, tag = (_library.ANY_RANK, given[1]) if name == "recv_anysource" else given[1:3]
            # A send must not wait for its receive here. On a GPU, tags count for nothing.
            watcher.compare(kind, count * parts, dtype, 0, peer, 0 if device else tag, may_wait=False)
            return self._launch(name, device, MESSAGE, arguments, named)
        op = _OPS.get(hash(getattr(chosen, "reduceOp", chosen)), _library.SUM) if reduces and type(chosen) is not int else _library.SUM
        root = (chosen if type(chosen) is int else getattr(chosen, "rootRank", 0)) if rooted else 0
        watcher.compare(kind, 0 if kind == _ALL_TO_ALL else count * parts // (self._size if pieces else 1), dtype, op, root)
        if kind == _ALL_TO_ALL and not watcher.behind:
            self._compare_splits(given, dtype, parts)
        work = self._launch(name, device, COLLECTIVE, arguments, named, device is None and not getattr(chosen, "asyncOp", True))
        if count == 1 and type(work) is Work:
            self._scalar_works.append(work)
        return work

    return call


def _forward(wrapper: type, stock: type, target: str) -> None:
    """Passes on every method and property that the wrapper does not have itself. A boxed one must stay the wrapper."""

    def forwarded(name: str) -> Any:
        if isinstance(vars(stock)[name], property):
            return property(lambda self: getattr(getattr(self, target), name), lambda self, new: setattr(getattr(self, target), name, new))
        return lambda self, *arguments, **named: getattr(getattr(self, target), name)(*arguments, **named)

    for name, member in vars(stock).items():
        is_own = name in vars(wrapper) or name in ("boxed", "unbox", "rank", "size") or name.startswith(("__", "_pybind"))
        if not is_own and not isinstance(member, type) and (callable(member) or isinstance(member, property)):
            setattr(wrapper, name, forwarded(name))


for _name, _described in _COLLECTIVES.items():
    setattr(Group, _name, _watching(_name, *_described))
_forward(Group, dist.ProcessGroup, "_inner")
_forward(Work, dist.Work, "_work")
patch.hide_from_dynamo(Group, Work)
