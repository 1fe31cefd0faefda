"""A group such as "cpu:ringd,cuda:nccl" before torch 2.14, where a Python group replaces the whole of it and must route."""

import inspect
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ringd._handle import Handle
from ringd._torch import private
from ringd._torch.carry.legacy import CALLS, EARLIER_NAMES, ProcessGroup
from ringd._torch.lookup import NAME, backends_in


def adapter_for(options: Any, backend_options: object, replaced: str | None) -> Callable[[Handle], Any]:
    wanted = {device: name for device, name in _requested_backends().items() if device and not name.startswith(NAME)}
    if not wanted:
        return lambda handle: ProcessGroup(handle, options.timeout, replaced, options.store)
    others = Others(wanted, options, backend_options)
    return lambda handle: MixedGroup(handle, options.timeout, replaced, options.store, others)


def _requested_backends() -> dict[str, str]:
    """The backend for each device that torch is setting up. torch passes this to no plugin."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == private.MAKE_GROUP and frame.f_globals is vars(dist.distributed_c10d):
            return backends_in(frame.f_locals.get("backend"))
        frame = frame.f_back
    return {}


class Others:
    """An ordinary torch group, with the backends of the devices that were not given to ringd."""

    def __init__(self, wanted: dict[str, str], options: Any, backend_options: object) -> None:
        self.group = dist.ProcessGroup(options.store, options.group_rank, options.group_size)
        self.backends: dict[str, Any] = {}
        for device, name in wanted.items():
            # torch may have made this backend already, under a prefix of its own, and dropped it.
            store = dist.PrefixStore(f"beside-ringd/{device}/", options.store)
            self.backends[device] = _new_backend(name, store, options, backend_options)
            private.add_backend(self.group, device, name, self.backends[device])


def _new_backend(name: str, store: dist.Store, options: Any, given: object) -> Any:
    if name == "gloo" and dist.is_gloo_available():
        return dist.ProcessGroupGloo(store, options.group_rank, options.group_size, timeout=options.timeout)
    if name == "nccl" and dist.is_nccl_available():
        chosen: Any = given if isinstance(given, dist.ProcessGroupNCCL.Options) else dist.ProcessGroupNCCL.Options()
        private.set_timeout(chosen, options.timeout)
        chosen.group_name, chosen.global_ranks_in_group = options.group_id, options.global_ranks_in_group
        return dist.ProcessGroupNCCL(store, options.group_rank, options.group_size, chosen)
    raise ValueError(f"ringd can share a group with gloo or nccl, if torch has them, but not with {name!r}; use new_group for it")


def _device_type(arguments: Iterable[Any]) -> str | None:
    for argument in arguments:
        if isinstance(argument, torch.Tensor):
            return argument.device.type
        if isinstance(argument, list | tuple) and (found := _device_type(argument)):
            return found
    return None


class MixedGroup(ProcessGroup):
    """Barriers, and the tensors of all other devices, stay with ringd."""

    def __init__(self, handle: Handle, timeout: timedelta, replaced: str | None, store: dist.Store, others: Others) -> None:
        super().__init__(handle, timeout, replaced, store)
        self._others = others

    def _get_backend(self, device: torch.device) -> Any:
        return self._others.backends.get(torch.device(device).type, self)

    def _start_coalescing(self, device: torch.device) -> None:
        if device.type in self._others.backends:
            self._others.group._start_coalescing(device)
        else:
            super()._start_coalescing(device)

    def _end_coalescing(self, device: torch.device) -> Any:
        if device.type in self._others.backends:
            return self._others.group._end_coalescing(device)
        return super()._end_coalescing(device)

    def _set_group_name(self, name: str) -> None:
        super()._set_group_name(name)
        self._others.group._set_group_name(name)  # type: ignore[arg-type]

    def abort(self) -> None:
        try:
            super().abort()
        finally:
            self._others.group.abort()

    def shutdown(self) -> None:
        try:
            if self._handle.is_ours() and hasattr(self._others.group, "shutdown"):
                self._others.group.shutdown()
        finally:
            super().shutdown()


def _route(name: str) -> Callable[..., Any]:
    own = getattr(ProcessGroup, name)

    def routed(self: MixedGroup, *arguments: Any, **named: Any) -> Any:
        if _device_type((*arguments, *named.values())) in self._others.backends:
            return getattr(self._others.group, name)(*arguments, **named)
        return own(self, *arguments, **named)

    return torch.compiler.disable(routed)  # type: ignore[no-any-return, unused-ignore]


for _name in (*CALLS, *EARLIER_NAMES):
    setattr(MixedGroup, _name, _route(_name))
