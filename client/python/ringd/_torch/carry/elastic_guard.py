"""Stops code that counts on the size at launch, once an elastic group has lost ranks."""

import gc
from collections.abc import Iterator
from typing import Any

import torch

from ringd._errors import Fault, Refusal
from ringd._handle import Handle
from ringd._torch import private
from ringd._torch.lookup import handle_of

_REMEDY = "To go on without lost ranks, use ringd.elastic.DistributedDataParallel; otherwise leave out --min-ranks (RINGD_MIN_RANKS)"


def _all_objects() -> list[Any]:
    """Includes those that gc.freeze hides."""
    if not gc.get_freeze_count():
        return gc.get_objects()
    gc.unfreeze()
    gc.collect()
    found = gc.get_objects()
    gc.freeze()
    return found


def stock_wrappers(*handles: Handle) -> Iterator[torch.nn.Module]:
    """Finds torch's DDP modules on some groups, and FSDP2's on any. It takes a walk over all objects."""
    for found in _all_objects():
        is_module = issubclass(type(found), torch.nn.Module)
        if is_module and (handle_of(vars(found).get("process_group")) in handles or private.is_fsdp2(found)):
            yield found


def reset_models(handles: list[Handle]) -> None:
    """Makes DDP forget a step that was cut short, and that each rank left at another point."""
    for found in stock_wrappers(*handles):
        if isinstance(found, torch.nn.parallel.DistributedDataParallel) and "reducer" in vars(found):
            private.reset_reducer(found)
            found.require_forward_param_sync = True


def _fault(handle: Handle, present: list[int], what: str) -> Fault:
    lost = sorted(set(range(handle.size)) - set(present))
    return Fault(f"the group has lost rank {', '.join(map(str, lost))}, but {what}. {_REMEDY}", "rank-lost", lost)


class GradientCheck:
    """DDP divides by the size at launch, and then sums. With fewer ranks, each gradient would be too small."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        # Contributors for which no such module was found.
        self._harmless: list[int] = []

    def __call__(self) -> None:
        """Follows a sum that a backward pass has made."""
        present = self._handle.contributors()
        if len(present) == self._handle.size or present == self._harmless:
            return
        for wrapper in stock_wrappers(self._handle):
            raise _fault(self._handle, present, f"torch's {type(wrapper).__name__} still divides gradients by {self._handle.size}")
        self._harmless = present


def wrong_pieces(handle: Handle, fits_launch: bool, message: str) -> Exception:
    """The error for a list or buffer with the wrong number of pieces, which may be right for the size at launch."""
    if fits_launch and len(present := handle.members()) < handle.size:
        return _fault(handle, present, f"this call still has a piece for each of {handle.size} ranks")
    return Refusal(message)


def with_remedy(handle: Handle, fault: Fault) -> Fault:
    """Adds the remedy to a loss that a call of a stock framework could not outlive."""
    if fault.cause in ("rank-lost", "node-lost") and _REMEDY not in str(fault) and any(stock_wrappers(handle)):
        fault.args = (f"{fault}. {_REMEDY}",)
    return fault
