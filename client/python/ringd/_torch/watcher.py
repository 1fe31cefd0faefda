"""Follows the calls that another backend carries, and aborts that backend when their group has a fault."""

import atexit
import contextlib
import copy
import ctypes
import os
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch

from ringd import _library, _log
from ringd._errors import Error, Fault
from ringd._handle import Handle
from ringd._torch import cuda, elastic_guard

# The kinds of call that can hold a program up, as the library numbers them.
COLLECTIVE, MESSAGE = 1, 2

_TICK_MS = 100
# How long an abort may take before the process ends, and how long a backend's own error waits for ringd to name its cause.
_ABORT_SECONDS, _EXPLAIN_SECONDS = 10, 2
# How long a group that closes waits for its sends and receives to be compared.
_MESSAGE_SECONDS = 5


class _Outage:
    """One backend can hang in its abort because of another, so all of a process's go down together."""

    def __init__(self, fault: Fault) -> None:
        self.fault, self.over = fault, threading.Event()
        threading.Thread(target=self._run, args=(list(_watchers),), name="ringd-abort", daemon=True).start()

    def _run(self, watchers: "list[Watcher]") -> None:
        aborts = [threading.Thread(target=watcher.abort, args=(self.fault,), daemon=True) for watcher in watchers]
        for thread in aborts:
            thread.start()
        # Steps are counted, so that a job which is suspended meanwhile gets its time.
        for _ in range(_ABORT_SECONDS * 100):
            if not any(map(threading.Thread.is_alive, aborts)) and not any(watcher.inside for watcher in watchers):
                self.over.set()
                return
            time.sleep(0.01)
        _end_process(f"the backend has not aborted within {_ABORT_SECONDS} s", self.fault)


def _end_process(why: str, fault: Fault) -> None:
    _log.write("error", f"{why}, so this process ends. The fault was: {fault}")
    os._exit(1)


class _State:
    lock = threading.RLock()
    outage: _Outage | None = None
    monitor: threading.Thread | None = None


# Oldest first, so that a fault of the whole job is seen before its echo in a subgroup.
_watchers: "list[Watcher]" = []


def _go_down(fault: Fault) -> _Outage:
    with _State.lock:
        _State.outage = _State.outage or _Outage(fault)
        return _State.outage


def failed(fault: Fault) -> Fault:
    """Returns the process's first fault, once no backend works on any tensor."""
    outage = _go_down(fault)
    outage.over.wait()
    _library.Program.has_had_fault = True
    return copy.copy(outage.fault)


def check() -> None:
    """An aborted backend may end a call as if all were well."""
    if (outage := _State.outage) is not None:
        raise failed(outage.fault)


def _monitor() -> None:
    while True:
        time.sleep(_TICK_MS / 1000)
        with _State.lock:
            if not _watchers:
                _State.monitor = None
                return
            for watcher in _watchers:
                if _State.outage is None and (fault := watcher.tick()):
                    _go_down(fault)


class Watcher:
    """A group's handle, and the torch group that holds its watched backends. A scope replaces that with ``remake()``."""

    def __init__(self, handle: Handle, group: Any, devices: list[str], remake: Callable[[], Any]) -> None:
        self.handle, self.group, self.devices, self._remake = handle, group, devices, remake
        self.behind = os.environ.get("RINGD_WATCH_COMPARE") == "behind"
        # The kind of call that a thread is inside the backend for, and the Work or CUDA event of the newest collective.
        self.inside = 0
        self.latest: Any = None
        self.launches = self._launches_seen = self._waited_ms = 0
        self._events: dict[int, torch.cuda.Event] = {}
        self._compare_behind = _library.quick()["private_compare_behind"]
        self.aborted = False
        handle.before_scope.append(self._leave_scope)
        handle.after_scope.append(self._go_on)
        with _State.lock:
            _watchers.append(self)
            if _State.monitor is None:
                _State.monitor = threading.Thread(target=_monitor, name="ringd-watch", daemon=True)
                _State.monitor.start()

    def compare(self, kind: int, count: int, dtype: int, op: int, root: int, tag: int = 0, *, may_wait: bool = True) -> None:
        if _State.outage is not None:
            check()
        try:
            if may_wait and not self.behind:
                self.handle.call("private_compare", kind, count, dtype, op, root, tag)
            elif self._compare_behind(kind, count, dtype, op, root, tag, self.handle.comm):
                raise _library.last_error()
        except Fault as fault:
            raise failed(fault) from None

    def follow_stream(self, device: torch.device) -> None:
        """An event holds no tensor, unlike a Work. One that a graph has captured could not be asked."""
        self.latest = None
        if not torch.cuda.is_current_stream_capturing():
            if device.index not in self._events:
                self._events[device.index] = torch.cuda.Event()  # type: ignore[no-untyped-call, unused-ignore]
            self._events[device.index].record(torch.cuda.current_stream(device))
            self.latest = self._events[device.index]

    def _is_running(self) -> bool:
        if (latest := self.latest) is None:
            return False
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call, unused-ignore]
            cuda.spare_captures()
        # A GPU's error is for the program's own next call to find.
        with contextlib.suppress(RuntimeError):
            if not (latest.query() if isinstance(latest, torch.cuda.Event) else latest.is_completed()):
                return True
        if self.latest is latest:
            self.latest = None
        return False

    def tick(self) -> Fault | None:
        """Tells the daemon of a call that the backend has held up since the last tick."""
        running = self._is_running()
        awaits = self.inside or (COLLECTIVE if running else 0)
        self._waited_ms += _TICK_MS
        if not awaits or self.launches != self._launches_seen:
            awaits, self._launches_seen, self._waited_ms = 0, self.launches, 0
        return self._follow(awaits, self._waited_ms)

    def _follow(self, awaits: int = 0, waited_ms: int = 0, broken: bool = False, uncompared: ctypes.c_int | None = None) -> Fault | None:
        # Only one that ends the epoch waits.
        follow = (_library.waiting() if awaits or broken else _library.quick())["private_follow"]
        status = follow(self.handle.comm, awaits, waited_ms, broken, None if uncompared is None else ctypes.byref(uncompared))
        error = _library.last_error(for_program=False) if status else None
        return error if isinstance(error, Fault) else None

    def await_fault(self, seconds: float, *, broken: bool = False) -> Fault | None:
        deadline = time.monotonic() + seconds
        while not (fault := _State.outage.fault if _State.outage else self._follow(broken=broken)) and time.monotonic() < deadline:
            time.sleep(0.01)
        return fault and failed(fault)

    def explain(self, error: RuntimeError, *, launched: bool) -> Exception:
        """A backend often sees a peer's end before ringd has named it. A call that it has refused fails this rank alone."""
        fault = self.await_fault(_EXPLAIN_SECONDS, broken=launched)
        if fault is None and launched and not self.handle.closed:
            self.handle.abort(f"its backend has failed: {error}")
            fault = self.await_fault(_EXPLAIN_SECONDS)
        if fault is None:
            return error
        fault.__cause__ = error if fault.cause == "aborted" else None
        return fault

    def abort(self, fault: Fault) -> None:
        self.aborted = True
        # In a scope, each group gets a fault of its own.
        if fault.cause != "regroup" and self._follow() is None:
            with contextlib.suppress(Error):
                self.handle.abort(f"another of its groups has failed: {fault}")
        backends = [self.group._get_backend(torch.device(device)) for device in self.devices]
        for backend in {id(backend): backend for backend in backends}.values():
            with contextlib.suppress(RuntimeError, AttributeError):
                backend.abort()
            _time_out(backend)
        self.latest = None

    def _leave_scope(self) -> None:
        failed(Fault("this rank has begun to recover", "regroup"))

    def _go_on(self) -> None:
        self.group, self.aborted = self._remake(), False
        elastic_guard.reset_models(self.handle)
        with _State.lock:
            if not any(watcher.aborted for watcher in _watchers):
                _State.outage, _library.Program.has_had_fault = None, False

    def close(self) -> None:
        """A rank that left before its calls were compared would fail those of the others."""
        uncompared, deadline = ctypes.c_int(), time.monotonic() + _MESSAGE_SECONDS
        while self.handle.is_ours() and self._follow(uncompared=uncompared) is None and uncompared.value:
            if uncompared.value == MESSAGE and time.monotonic() > deadline:
                break
            time.sleep(0.001)
        with _State.lock:
            if self in _watchers:
                _watchers.remove(self)
            if not _watchers and _library.Program.has_had_fault:
                _State.outage, _library.Program.has_had_fault = None, False
        self.handle.close()


def _time_out(backend: Any) -> None:
    """Some backends ignore abort, but close their connections once a receive has timed out. Each tag may have its own."""
    first_tag, tags = 0x72696E00, 4
    for tag in range(first_tag, first_tag + tags):
        for peer in range(backend.size()):
            if peer != backend.rank():
                with contextlib.suppress(Exception):
                    backend.recv([torch.empty(1, device="cpu")], peer, tag).wait(timedelta(milliseconds=1))


@atexit.register
def _close_all() -> None:
    # A stream that an abort has released runs on with garbage, and the program may have made no further call.
    if (outage := _State.outage) is not None and not _library.Program.has_had_fault:
        _end_process("a group has failed, and the program has not heard of it", outage.fault)
    for watcher in reversed(_watchers.copy()):
        watcher.close()


def _forget() -> None:
    _watchers.clear()
    _State.lock, _State.outage, _State.monitor = threading.RLock(), None, None


os.register_at_fork(after_in_child=_forget)
