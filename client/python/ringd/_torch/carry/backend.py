"""ringd as a Backend inside a stock ProcessGroup, which torch allows from 2.14."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ringd._handle import Handle
from ringd._torch import private
from ringd._torch.carry import holder
from ringd._torch.carry.collectives import Collectives, timeout_ms
from ringd._torch.carry.work import Work
from ringd._torch.private import Backend as TorchBackend


class Backend(Collectives, TorchBackend):
    supports_splitting = True
    # With it, batch_isend_irecv would return one Work for all its calls. Gloo returns one for each.
    supports_coalescing = False

    def __init__(self, handle: Handle, timeout: timedelta, replaced: str | None) -> None:
        TorchBackend.__init__(self, handle.rank, handle.size)
        Collectives.__init__(self, handle, timeout, replaced)

    @property
    def options(self) -> Any:
        return TorchBackend.Options(self.name(), self._timeout)

    def split(self, store: dist.Store, ranks: Sequence[int], options: Any) -> "Backend | None":
        if self._handle.rank not in ranks:
            return None
        timeout = private.timeout_of(options) or self._timeout
        return Backend(self._handle.subgroup(ranks, timeout_ms(timeout)), timeout, self._replaced)

    def perform_nocolor_split(self, device: torch.device) -> None:
        """torch calls this on the ranks outside a new group, which ringd does not need."""


private.hide_from_dynamo(Backend, Collectives, Work)
holder.forward_to_python()


def adapter_for(options: Any, backend_options: object, replaced: str | None) -> Callable[[Handle], Any]:
    return lambda handle: Backend(handle, options.timeout, replaced)
