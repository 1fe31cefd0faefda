"""torch wraps a Python backend's Work in a holder, which does not pass on all methods. This forwards the rest.

Otherwise a failed call would report success, and before 2.16 is_completed would never be true.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ringd._torch import private
from ringd._torch.carry.work import Work, revealed


def _held_by(work: Any) -> Work | None:
    if not private.is_held_for_python(work):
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
    names = ["is_success", "exception"]
    if torch.__version__ < "2.16":
        names += ["is_completed", "result", "source_rank", "_source_rank"]
    for name in names:
        setattr(dist.Work, name, _forwarded(name))
