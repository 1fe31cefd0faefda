"""Tells whether a backend has finished a call, without changing what it does."""

import dis
import functools
import os
import re
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import torch
import torch.distributed as dist

from ringd._torch.carry import cuda

# Says whether a call has ended, or raises its error.
Probe = Callable[[], bool]

BACKEND_ERRORS = (RuntimeError, dist.DistBackendError, dist.DistNetworkError)
# As torch's WorkResult.
_SUCCESS, _TIMEOUT = 0, 1
_TRUE = ("1", "y", "yes", "t", "true")


def is_timeout(error: str) -> bool:
    return bool(re.search("timed out|timeout", error, re.IGNORECASE))


def of_gloo(work: dist.Work) -> Probe:
    def has_ended() -> bool:
        try:
            future = work.get_future()
        except RuntimeError:  # a few calls do their work inside their wait
            return True
        if not future.done():
            return False
        future.value()
        return True

    return has_ended


def of_stream(device: torch.device, events: dict[torch.device, Any]) -> Probe | None:
    """A blocking call of NCCL runs on the program's own stream. Unlike a Work, an event keeps no GPU memory from the program."""
    if torch.version.hip:
        return None  # there, asking from another thread breaks any capture
    if device not in events:
        events[device] = torch.cuda.Event()  # type: ignore[no-untyped-call, unused-ignore]
    events[device].record(torch.cuda.current_stream(device))
    return functools.partial(_has_passed, events[device], device)


def _has_passed(event: Any, device: torch.device) -> bool:
    cuda.spare_captures()
    with cuda.selected(device):
        return bool(event.query())


def of_watchdog(work: dist.Work) -> Probe | None:
    """NCCL's watchdog gives each asynchronous call a result, unless a blocking wait has turned it off."""
    if any(os.environ.get(name, "").lower() in _TRUE for name in ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")):
        return None
    try:
        return functools.partial(_has_result, work.get_future_result())
    except RuntimeError:
        return None


def _has_result(future: Any) -> bool:
    if not future.done():
        return False
    if (result := int(future.value())) != _SUCCESS:
        raise RuntimeError("the call has timed out" if result == _TIMEOUT else "the call has failed")
    return True


def is_in_wait(frame: FrameType) -> bool:
    """Says whether a thread, by its innermost frame, is inside a method of C++ that is named wait."""
    return _calls_wait(frame.f_code, frame.f_lasti)


@functools.lru_cache(256)
def _calls_wait(code: CodeType, offset: int) -> bool:
    line = next((line for start, end, line in code.co_lines() if start <= offset < end), None)
    spans = [range(start, min(end, offset)) for start, end, other in code.co_lines() if other == line]
    loads = (step for step in dis.get_instructions(code) if step.opname in ("LOAD_METHOD", "LOAD_ATTR") and step.argval == "wait")
    return any(step.offset in span for step in loads for span in spans)
