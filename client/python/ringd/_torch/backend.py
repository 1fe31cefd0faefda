"""ringd as a Backend inside a stock ProcessGroup, which torch allows from 2.14."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend as TorchBackend

from ringd._handle import Handle
from ringd._torch import holder, patch
from ringd._torch.collectives import Collectives, timeout_ms
from ringd._torch.lookup import NAME
from ringd._torch.work import Work


class Backend(Collectives, TorchBackend):
    supports_splitting = True
    # With it, batch_isend_irecv would return one Work for all its calls. Gloo returns one for each.
    supports_coalescing = False

    def __init__(self, handle: Handle, timeout: timedelta) -> None:
        TorchBackend.__init__(self, handle.rank, handle.size)
        Collectives.__init__(self, handle, timeout)

    @property
    def options(self) -> Any:
        return TorchBackend.Options(NAME, self._timeout)

    def split(self, store: dist.Store, ranks: Sequence[int], options: Any) -> "Backend | None":
        if self._handle.rank not in ranks:
            return None
        return Backend(self._handle.subgroup(ranks, timeout_ms(options._timeout)), options._timeout)

    def perform_nocolor_split(self, device: torch.device) -> None:
        """torch calls this on the ranks outside a new group, which ringd does not need."""


patch.hide_from_dynamo(Backend, Collectives, Work)
holder.forward_to_python()


def adapter_for(options: Any, backend_options: object) -> Callable[[Handle], Any]:
    return lambda handle: Backend(handle, options.timeout)
