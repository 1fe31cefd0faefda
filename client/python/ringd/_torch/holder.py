"""torch 2.14 and 2.15 wrap a Python backend's Work in a holder that passes on only wait and get_future.

So is_completed would never be true, and a receive from any rank would raise. This forwards the rest.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from ringd._torch.work import Work, revealed

# A holder has this type of operation, and the Work of Gloo or NCCL does not.
_UNKNOWN_OPERATION = 100


def _held_by(work: Any) -> Work | None:
    if work._get_op_type() != _UNKNOWN_OPERATION:
        return None
    found: list[Work] = []
    revealed.works = found
    try:
        with contextlib.suppress(RuntimeError):  # another backend's Work has no future
            work.get_future()
    finally:
        revealed.works = None
    return found[0] if found else None


def _forwarded(name: str) -> Callable[[Any], Any]:
    stock = getattr(dist.Work, name)
    return lambda work: stock(work) if (held := _held_by(work)) is None else getattr(held, name)()


def forward_to_python() -> None:
    for name in ("is_completed", "is_success", "exception", "result", "source_rank", "_source_rank"):
        setattr(dist.Work, name, _forwarded(name))
