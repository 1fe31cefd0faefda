"""ringd as a whole ProcessGroup, which is all that torch offers to Python before 2.14."""

import collections
import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ringd._handle import Handle
from ringd._torch import patch, private
from ringd._torch.carry import devices
from ringd._torch.carry.collectives import Collectives
from ringd._torch.carry.work import Work
from ringd._torch.lookup import default_group

CALLS = (
    *("allreduce", "allreduce_coalesced", "broadcast", "reduce", "gather", "scatter", "send", "recv", "recv_anysource"),
    *("allgather", "allgather_coalesced", "all_gather_single", "all_gather_single_coalesced"),
    *("reduce_scatter", "reduce_scatter_single", "reduce_scatter_single_coalesced", "alltoall", "all_to_all_single"),
)
EARLIER_NAMES = {
    "_allgather_base": "all_gather_single",
    "allgather_into_tensor_coalesced": "all_gather_single_coalesced",
    "_reduce_scatter_base": "reduce_scatter_single",
    "reduce_scatter_tensor_coalesced": "reduce_scatter_single_coalesced",
    "alltoall_base": "all_to_all_single",
}

# Before 2.8, torch's C++ keeps only its own half of a Work that it gets from Python, and waits on that for ever.
# So the newest are kept here until someone has asked for their result.
_DROPS_WORK = torch.__version__ < "2.8"
_MAX_UNCLAIMED = 256
_unclaimed: "collections.OrderedDict[int, Work]" = collections.OrderedDict()


class KeptWork(Work):
    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        if _DROPS_WORK:
            _unclaimed[id(self)] = self
            if len(_unclaimed) > _MAX_UNCLAIMED:
                _unclaimed.popitem(last=False)

    @torch.compiler.disable
    def wait(self, timeout: timedelta | None = None) -> bool:
        _unclaimed.pop(id(self), None)
        return super().wait(timeout)

    @torch.compiler.disable
    def get_future(self) -> "torch.futures.Future[Any]":
        _unclaimed.pop(id(self), None)
        return super().get_future()


# What a blocking call returns: torch only waits on it.
_FINISHED = KeptWork([], [])


class ProcessGroup(Collectives, dist.ProcessGroup):
    # torch asks a group's backend for these, and this group is its own backend.
    supports_splitting = supports_coalescing = supports_time_estimate = supports_shrinking = False
    _new_work = KeptWork

    def __init__(self, handle: Handle, timeout: timedelta, replaced: str | None, store: dist.Store) -> None:
        dist.ProcessGroup.__init__(self, handle.rank, handle.size)  # type: ignore[call-arg, arg-type, unused-ignore]
        Collectives.__init__(self, handle, timeout, replaced)
        self._store, self._name, self._description = store, "", ""
        # DDP's join counts ranks with a scalar all-reduce, and keeps only the C++ half of its Work, which would hang.
        self._scalar_works: collections.deque[Work] = collections.deque(maxlen=1024)

    def allreduce(self, tensors: Any, opts: Any = None) -> Work | None:
        work = super().allreduce(tensors, opts)
        if work is not None and work.tensors[0].numel() == 1 and not work.tensors[0].requires_grad:
            self._scalar_works.append(work)
        return work

    def _get_backend(self, device: torch.device) -> Any:
        return self

    @property
    def _device_types(self) -> list[torch.device]:
        return [devices.CPU, torch.device("cuda")]

    def get_group_store(self) -> dist.Store:
        return self._store

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    def getGroupDesc(self) -> str:
        return self._description

    setGroupName, setGroupDesc = _set_group_name, _set_group_desc
    group_name, group_desc = property(getGroupName), property(getGroupDesc)

    def _start_coalescing(self, device: torch.device) -> None:
        self.start_coalescing()

    def _end_coalescing(self, device: torch.device) -> Any:
        return self.end_coalescing()


def _as_torch_would(name: str) -> Callable[..., Any]:
    """Does for a call what a stock ProcessGroup does: it hides it from Dynamo, and shows it to the profiler."""
    own = getattr(ProcessGroup, name)

    @functools.wraps(own)
    def call(*arguments: Any, **named: Any) -> Work:
        if not private.is_profiling():
            return own(*arguments, **named) or _FINISHED
        with torch.profiler.record_function(f"{arguments[0].name()}:{name}"):
            return own(*arguments, **named) or _FINISHED

    return torch.compiler.disable(call)  # type: ignore[no-any-return, unused-ignore]


for _name in (*CALLS, "barrier"):
    setattr(ProcessGroup, _name, _as_torch_would(_name))
for _earlier, _name in EARLIER_NAMES.items():
    setattr(ProcessGroup, _earlier, getattr(ProcessGroup, _name))


def _destroy(stock: Callable[..., Any], given: dict[str, Any]) -> None:
    group = given.get("group") or default_group()
    for each in reversed(list(private.open_groups())) if group is default_group() else [group]:
        if isinstance(each, ProcessGroup):
            each.shutdown()
    stock(**given)


def _change_timeout(stock: Callable[..., Any], given: dict[str, Any]) -> None:
    group = given.get("group") or default_group()
    if isinstance(group, ProcessGroup):
        group.set_timeout(given["timeout"])
    if type(group) is not ProcessGroup:  # a mixed group also has backends of torch's
        stock(**given)


def _monitor_barrier(stock: Callable[..., Any], given: dict[str, Any]) -> Any:
    group = given.get("group") or default_group()
    return group.monitored_barrier(given.get("timeout")) if isinstance(group, ProcessGroup) else stock(**given)


# torch passes these calls only to its own backends.
patch.wrap(private.SET_TIMEOUT, _change_timeout)
patch.wrap("monitored_barrier", _monitor_barrier)
if not hasattr(dist.ProcessGroup, "shutdown"):
    patch.wrap("destroy_process_group", _destroy)
