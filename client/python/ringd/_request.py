"""Calls that have started and may not have ended."""

import abc
import copy
import math
import threading
import time
from collections.abc import Callable

from ringd import _library
from ringd._library import IN_PROGRESS, SUCCESS

# How long a thread stays in the library, where Python's signal handlers cannot run.
SLICE_MS = 50


class Pending(abc.ABC):
    """What can be waited for: one of the library's calls, or an operation that is made of several."""

    _error: Exception | None = None
    # Closing a group does not wait for a receive, which a program may leave posted until it ends.
    _is_receive = False

    @abc.abstractmethod
    def done(self) -> bool: ...
    @abc.abstractmethod
    def cancel(self) -> None: ...
    @abc.abstractmethod
    def _ends_within(self, timeout: float | None) -> bool: ...

    def wait(self, timeout: float | None = None) -> None:
        """Returns when the call has succeeded, or raises its error. After TimeoutError or Ctrl-C the call goes on."""
        if not self._ends_within(timeout):
            raise TimeoutError(f"the call has not ended within {timeout} s")
        if self._error is not None:
            # A copy, so that the traceback does not tie this request and the caller's frames into a cycle.
            raise copy.copy(self._error)


class Request(Pending):
    """Follows an asynchronous call. Its arrays must be left alone until ``wait`` or ``done`` has seen it end."""

    __module__ = "ringd"

    def __init__(self, handle: int, group_size: int, buffers: object, deliver: Callable[[], object] | None) -> None:
        self._handle, self._group_size, self._buffers, self._deliver = handle, group_size, buffers, deliver
        # Held here, since module globals may be gone when __del__ runs.
        self._free = _library.quick()["request_free"]
        self._lock = threading.Lock()
        self._ended = False

    def done(self) -> bool:
        """Says whether ``wait`` would return, or raise, at once."""
        return self._ended or self._settle(_library.quick()["request_test"](self._handle))

    def cancel(self) -> None:
        """Makes a pending call end soon, which fails the group on all ranks."""
        _library.check(_library.quick()["request_cancel"](self._handle))

    @property
    def contributors(self) -> list[int]:
        """Who took part in an elastic group's collective that has succeeded. Otherwise it is empty."""
        return _library.rank_list("request_contributors", self._handle, self._group_size)

    def _ends_within(self, timeout: float | None) -> bool:
        deadline = None if timeout is None else time.monotonic() + timeout
        wait = _library.waiting()["request_wait"]
        while not self.done():
            limit = SLICE_MS if deadline is None else min(SLICE_MS, (deadline - time.monotonic()) * 1000)
            if limit <= 0:
                return False
            self._settle(wait(self._handle, max(1, int(limit))))
        return True

    def _expire_after(self, seconds: float) -> None:
        """Waits for a call that has no deadline of its own. It counts slices, so that a suspended job loses no time."""
        for _ in range(math.ceil(seconds * 1000 / SLICE_MS)):
            if self._ended or self._settle(_library.waiting()["request_wait"](self._handle, SLICE_MS)):
                return
        _library.check(_library.quick()["private_expire"](self._handle))

    def _settle(self, status: int) -> bool:
        if status == IN_PROGRESS:
            return False
        if status == _library.FORKED:
            raise _library.last_error()
        error = None if status == SUCCESS else _library.last_error()
        with self._lock:
            if not self._ended:
                if error is None and self._deliver is not None:
                    try:
                        self._deliver()
                    except Exception as failure:
                        error = failure
                self._error, self._buffers, self._deliver, self._ended = error, None, None, True
        return True

    def __del__(self) -> None:
        self._free(self._handle)
