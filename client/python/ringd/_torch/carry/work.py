"""What torch waits on."""

import contextlib
import queue
import resource
import socket
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ringd._errors import Error
from ringd._request import Pending, Request
from ringd._torch import private
from ringd._torch.carry import cuda, devices, interrupts

_IDLE_SECONDS = 0.5


class _Revealed(threading.local):
    """While ``works`` is a list, get_future only adds its Work to it. See the module holder."""

    works: "list[Work] | None" = None


revealed = _Revealed()


class Completer:
    """A group's threads, which complete futures and so run their callbacks."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queue: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._ordered: threading.Thread | None = None
        self._threads: list[threading.Thread] = []
        self._stopped = False

    def in_order(self, complete: Callable[[], None]) -> None:
        """Collectives end in order, so one thread serves them all."""
        with self._lock:
            # A callback that starts a collective may wait for it, which nobody else would complete.
            if not self._stopped and threading.current_thread() is not self._ordered:
                self._ordered = self._ordered or self._spawn(self._serve)
                self._queue.put(complete)
                return
        complete()

    def alone(self, complete: Callable[[], None]) -> None:
        with self._lock:
            self._spawn(complete)

    def flush(self) -> None:
        """Returns once the callbacks of the collectives so far have run."""
        if self._ordered is not None:
            flushed = threading.Event()
            self.in_order(flushed.set)
            flushed.wait()

    def _spawn(self, body: Callable[[], None]) -> threading.Thread:
        thread = threading.Thread(target=body, name="ringd-futures", daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            limits = f"ulimit -u is {resource.getrlimit(resource.RLIMIT_NPROC)[0]}; the cgroup's pids.max and ulimit -v count too"
            raise Error(f"{socket.gethostname()} has run out of threads ({limits}), and so cannot complete a future: {error}") from None
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        return thread

    def _serve(self) -> None:
        while complete := self._next():
            complete()
            del complete  # or it would keep its tensors until the next call

    def _next(self) -> Callable[[], None] | None:
        """Returns None once the thread is to end, so that a group which is not in use has none."""
        with contextlib.suppress(queue.Empty):
            return self._queue.get(timeout=_IDLE_SECONDS)
        with self._lock:
            if not self._queue.empty():
                return self._queue.get()
            self._ordered = None
            return None

    def stop(self) -> None:
        """Needs all calls to have ended. A thread that is inside torch when Python exits aborts the process."""
        with self._lock:
            self._stopped = True
            self._queue.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()


class Work(dist.Work):
    """The requests of one torch call. With none it has ended, with ``error`` if that is given."""

    _future: "torch.futures.Future[Any] | None" = None
    # A send or receive ends at any time. Its deadline runs from its wait, and a receive knows its sender.
    is_message = False
    deadline: Callable[[], float] | None = None
    sender: Any = None

    def __init__(
        self,
        result: list[torch.Tensor],
        requests: list[Pending],
        completer: Completer | None = None,
        device: torch.device = devices.CPU,
        error: Error | None = None,
    ) -> None:
        super().__init__()
        self.tensors, self._requests, self._completer, self._device, self._error = result, requests, completer, device, error

    @classmethod
    def of_all(cls, works: "list[Work]", completer: Completer) -> "Work":
        tensors, requests = [tensor for work in works for tensor in work.tensors], [request for work in works for request in work._requests]
        error = next((work._error for work in works if work._error), None)
        whole = cls(tensors, requests, completer, works[0]._device if works else devices.CPU, error)
        whole.is_message = any(work.is_message for work in works)
        whole.deadline = next((work.deadline for work in works if work.deadline), None)
        return whole

    def wait(self, timeout: timedelta | None = None) -> bool:
        """As with Gloo, a wait that expires leaves the call going."""
        for request in self._requests:
            if timeout and not request._ends_within(timeout.total_seconds()):
                raise dist.DistBackendError(f"Operation timed out after {timeout} in Work.wait; the call goes on")
            if self.deadline is not None and isinstance(request, Request):
                request._expire_after(self.deadline())
            request.wait()
        if self._error is not None:
            raise self._error
        return True

    def is_completed(self) -> bool:
        return all(request.done() for request in self._requests)

    def exception(self) -> Exception | None:
        return next((request._error for request in self._requests if request.done() and request._error), self._error)

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self.tensors

    def synchronize(self) -> None:
        self.wait()

    def _source_rank(self) -> int:
        if self.sender is None:
            raise ValueError("only a receive has a source rank")
        self.wait()
        return int(self.sender.value)

    source_rank = _source_rank

    def get_future(self) -> "torch.futures.Future[Any]":
        if revealed.works is not None:
            revealed.works.append(self)
            return torch.futures.Future()
        if self._future is not None:
            return self._future
        requests, result, error, device = self._requests, self.tensors, self._error, self._device
        if not requests and error is None and device is devices.CPU:
            self._future = torch.futures.Future()
            self._future.set_result(result)
            return self._future
        ended: torch.futures.Future[None] = torch.futures.Future(devices=[device] if device.type == "cuda" else None)

        def outcome(_: object = None) -> list[torch.Tensor]:
            for request in requests:
                request.wait()
            if error is not None:
                raise error
            return result

        def before_ddp_waits() -> None:
            interrupts.wait(requests)  # on a GPU, this is autograd's own thread
            outcome()

        def complete() -> None:
            for request in requests:
                request._ends_within(None)
            with cuda.selected(device):
                ended.set_result(None)

        # Only a callback can fail a future in a way that C++ sees; DDP crashes on set_exception.
        self._future = ended.then(outcome)
        if self._completer is None or self.is_completed():
            complete()
        elif self.is_message:
            self._completer.alone(complete)
        else:
            self._completer.in_order(complete)
        if not self.is_message and private.is_in_backward():
            # DDP would wait in C++, deaf to Ctrl-C, and turn a fault into text. This runs just before it does.
            private.at_end_of_backward(before_ddp_waits)
        return self._future
