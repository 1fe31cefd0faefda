"""Runs the library's calls for one of torch's."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ringd import _library
from ringd._compress import Compression
from ringd._errors import Fault
from ringd._handle import Handle
from ringd._request import Pending
from ringd._torch.carry import cuda, devices, elastic_guard, interrupts
from ringd._torch.carry.buffers import Buffer

# An asynchronous call this small is given a moment to end at once, which saves it three hand-overs between threads.
BRIEF_BYTES = 16 << 10


class Call:
    __slots__ = ("_handle", "_timeout_ms", "after", "blocking", "device", "error", "requests", "stream")

    def __init__(self, handle: Handle, options: Any, device: torch.device) -> None:
        self._handle, self.device = handle, device
        self.stream = devices.stream_for(device)
        if self.stream is not None:
            interrupts.listen()
        self.blocking = not getattr(options, "asyncOp", True)
        seconds = options.timeout.total_seconds() if hasattr(options, "timeout") else 0
        self._timeout_ms = _library.milliseconds(seconds) if seconds > 0 else 0
        self.requests: list[Pending] = []
        self.error: Fault | None = None
        # Runs after each of the library's calls, and may fail it.
        self.after: Callable[[], None] | None = None

    def run(
        self,
        name: str,
        inputs: object,
        outputs: Sequence[Buffer],
        *arguments: Any,
        listed: bool = False,
        brief: bool = False,
        how: Compression | None = None,
    ) -> None:
        """Runs ringd_NAME(arguments...), which reads the inputs and writes the outputs."""
        deliver = self.after
        if stand_ins := [output for output in outputs if output.original is not None]:
            deliver = functools.partial(_deliver, stand_ins, self.after)
            if self.stream is not None:
                deliver = functools.partial(cuda.finish, self.device, deliver)
        handle, timeout_ms, stream = self._handle, self._timeout_ms, self.stream
        try:
            if self.blocking:
                handle.call(name, *arguments, timeout_ms=timeout_ms, stream=stream, listed=listed, how=how)
                if deliver is not None:
                    deliver()
                return
            kept, brief = (inputs, outputs), brief and stream is None
            if request := handle.begin(
                name, arguments, kept, deliver, timeout_ms=timeout_ms, stream=stream, listed=listed, brief=brief, how=how
            ):
                self.requests.append(request)
        except Fault as fault:
            if self.blocking:
                raise elastic_guard.with_remedy(handle, fault) if handle.elastic else fault from None
            # Whether the group failed just before the call or just after it, the wait is where that shows.
            self.error = fault


def _deliver(stand_ins: list[Buffer], after: Callable[[], None] | None) -> None:
    for output in stand_ins:
        output.store()
    if after is not None:
        after()
