"""Lets a thread hear Ctrl-C while the main one, which alone runs Python's handlers, is blocked in torch's C++."""

import contextlib
import os
import signal
import threading
from collections.abc import Sequence

from ringd._request import SLICE_MS, Pending

# Python writes each signal's number to this pipe at once.
_pipe: list[int] = []


def listen() -> None:
    """Does nothing on another thread than the main one, or if the program has such a pipe of its own, as asyncio does."""
    if _pipe or threading.current_thread() is not threading.main_thread():
        return
    _pipe.extend(os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC))
    if (earlier := signal.set_wakeup_fd(_pipe[1], warn_on_full_buffer=False)) != -1:
        signal.set_wakeup_fd(earlier)
    else:
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


def _heard() -> bool:
    with contextlib.suppress(BlockingIOError):
        return signal.SIGINT in os.read(_pipe[0], 1 << 16) and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return False


def wait(requests: Sequence[Pending]) -> None:
    """Returns once the requests have ended. Ctrl-C cancels them, which frees the main thread to raise it."""
    if not _pipe or threading.current_thread() is threading.main_thread():
        return
    _heard()  # the main thread may have dealt with an earlier one
    for request in requests:
        while not request._ends_within(SLICE_MS / 1000):
            if _heard():
                request.cancel()
