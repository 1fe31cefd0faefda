"""Keeps torch's own work on CUDA tensors in step with the library's.

A request ends only when the library's copies have, and holds its tensors until then. So the allocator needs no
record_stream, and any stream that is used after a wait sees the result.
"""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch


def selected(device: torch.device) -> "contextlib.AbstractContextManager[Any]":
    """A new thread starts on GPU 0, where a future's callbacks, or leaving a stream's block, would create a context."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


def finish(device: torch.device, copy_out: Callable[[], None]) -> None:
    """Runs a request's last copies to their end. Any thread may see the request end, whatever its stream holds."""
    with selected(device), torch.cuda.stream(side := _side_stream(device)):
        try:
            copy_out()
        finally:
            side.synchronize()


_this_thread = threading.local()


def spare_captures() -> None:
    """Keeps this thread's questions about events from breaking a graph that another thread is capturing."""
    if not hasattr(_this_thread, "mode"):
        relaxed = ctypes.c_int(2)
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(relaxed))
        _this_thread.mode = relaxed
