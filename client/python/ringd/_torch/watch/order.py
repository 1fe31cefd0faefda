"""The calls that a program gives to one backend of one group."""

import contextlib
import ctypes
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ringd import _library, _scope, _settings, _stacks
from ringd._errors import Error, Fault
from ringd._handle import Handle
from ringd._torch import private
from ringd._torch.carry.collectives import timeout_ms
from ringd._torch.watch import progress
from ringd._torch.watch.signatures import FEWER_BYTES, RECEIVE, SAME_BYTES, SEND, Signature

# What the library is told of a backend, as in client/c/bridge.h. It answers with the first two for the calls that it has yet to compare.
COLLECTIVE, MESSAGE, _FAILED, _TIMED_OUT, _REFUSED, _CAPTURED, URGENT, _LAUNCHED = (1 << bit for bit in range(8))
# A rank that makes more calls than this before its group has formed stops comparing.
_MOST_EARLY_CALLS = 1 << 16
_ANY_LENGTH = 1 << 44
# How long a scope that has failed waits for its sends and receives to end.
_SCOPE_MESSAGE_SECONDS = 2


class Call(NamedTuple):
    """``timeout_ms`` is the call's own, or negative."""

    signature: Signature
    group: Any
    device: torch.device
    is_async: bool
    timeout_ms: int
    summed: tuple[int, int] | None = None


class Order:
    # The order of this process's newest call, if that was a send or receive.
    messaging: "Order | None" = None

    def __init__(self, backend: str, size: int) -> None:
        self.backend, self.size = backend, size
        # The handle is None until the group has formed, and stays so if it cannot.
        self.handle: Handle | None = None
        self.formed = threading.Event()
        # The error with which the backend has failed its newest call.
        self.failure: str | None = None
        # The threads that have sent or received, and whether they have done so on a GPU.
        self.messengers: set[int] = set()
        self.has_device_messages = False
        self.uncompared = 0
        self.has_fault = self.ends_by_error = False

        self._compares_before = _settings.compares_before()
        self._compare, self._follow = _library.quick()["private_compare"], _library.quick()["private_follow"]
        self._look_at_sum = _library.quick()["private_look_at_sum"]
        self._sites = _stacks.Sites()
        # Guards the calls that were made before the group had formed.
        self._lock = threading.Lock()
        self._early: list[tuple[Signature, bytes | None]] = []
        self._has_lost_count = self._takes_any_source = self._is_closed = False
        # The kinds of the calls that threads are launching. Then the newest call's kind, with a probe for its end.
        self._launching: list[int] = []
        self._newest: tuple[int, progress.Probe] | None = None
        self._events: dict[torch.device, Any] = {}
        # What a scope that fails cannot take back from the backend: its messages, and a batch that was begun.
        self._scope_messages: list[dist.Work] = []
        self._is_half_done = False

    def begin(self, handle: Handle | None) -> None:
        """Takes the outcome of the group's forming."""
        with self._lock:
            if handle is not None and self._is_closed:
                handle.close()
            elif handle is not None:
                _library.check(_library.waiting()["private_watch"](handle.comm, self.backend.encode()))
                handle.after_scope.append(self._after_scope)
                for signature, site in self._early:
                    self._compare(*signature, site, handle.comm, None)  # the next call meets any fault
                if COLLECTIVE not in self._launching:
                    self._follow(handle.comm, _LAUNCHED, None)
                if self._has_lost_count:
                    self._follow(handle.comm, _CAPTURED, None)
            self.handle, self._early = handle, []
            self.formed.set()

    def has_early_calls(self) -> bool:
        return bool(self._early)

    def close(self) -> None:
        with self._lock:
            self._is_closed, self._newest = True, None
        if self.handle is None:
            return
        if self.ends_by_error and (fault := self.report(0)) is not None and fault.cause == "timeout":
            # The late rank would otherwise take it that the program has caught the timeout.
            self.handle.abort("it has not outlived the timeout")
        self.handle.close()

    def make(self, launch: Callable[[], Any], call: Call) -> Any:
        signature = call.signature
        kind, on_gpu = COLLECTIVE if signature.kind < SEND else MESSAGE, call.device.type == "cuda"
        if kind == MESSAGE:
            signature = self._as_matched(signature, on_gpu)
        Order.messaging = self if kind == MESSAGE else None
        is_captured, is_noted = on_gpu and torch.cuda.is_current_stream_capturing(), False
        try:
            if self._waits_for_verdict(kind, on_gpu):
                self._compare_before(signature, call.timeout_ms if call.timeout_ms > 0 else _timeout_ms(call))
            elif is_captured:
                self._lose_count()
            else:
                is_noted = self._note(signature)
        except Fault:
            # torch would go on gathering the group's calls, and never make them.
            if private.gathered_calls().pop(call.group, None) is not None:
                self._is_half_done = True
            raise
        if call.summed and self.handle is not None:
            self._look_at_sum(*signature[:5], *call.summed, self.handle.comm)
        self._launching.append(kind)
        try:
            result = launch()
        except Exception as error:
            if is_noted:
                self._retract(kind)
            self.failure = str(error) if type(error) in progress.BACKEND_ERRORS else None
            raise
        finally:
            self._launching.remove(kind)
        if is_noted and kind == COLLECTIVE and self.handle is not None:
            self._follow(self.handle.comm, _LAUNCHED, None)
        if not is_captured:
            self._keep(kind, dist.Work.unbox(result[1] if type(result) is tuple else result), call)
        return result

    def _as_matched(self, signature: Signature, on_gpu: bool) -> Signature:
        """Describes a send or receive as the backend will match it."""
        self.messengers.add(threading.get_ident())
        if self.backend != "gloo":
            self.has_device_messages |= on_gpu
            return signature._replace(tag=0 if on_gpu else signature.tag, fit=SAME_BYTES)
        # Once a receive may take any rank's send, ringd cannot know which send Gloo gives to which receive.
        self._takes_any_source |= signature.root == _library.ANY_RANK
        is_unsure = self._takes_any_source and signature.kind == RECEIVE
        return signature._replace(fit=FEWER_BYTES, elements=_ANY_LENGTH if is_unsure else signature.elements)

    def _waits_for_verdict(self, kind: int, on_gpu: bool) -> bool:
        if kind == COLLECTIVE:
            return self._compares_before or bool(_scope.entered)
        # A scope could not free a rank from the backend. Only a call that blocks anyway can wait here instead.
        return bool(_scope.entered) and not on_gpu and not self._takes_any_source and _is_blocking_message()

    def _compare_before(self, signature: Signature, limit_ms: int) -> None:
        self.formed.wait()
        if self.handle is not None:
            with contextlib.suppress(ValueError):  # the backend refuses it in its own words
                self.handle.call("private_compare", *signature, self._sites.here(), timeout_ms=limit_ms)

    def _note(self, signature: Signature) -> bool:
        if self.handle is None:
            with self._lock:
                if not self.formed.is_set():
                    self._has_lost_count |= len(self._early) >= _MOST_EARLY_CALLS
                    if not self._has_lost_count:
                        self._early.append((signature, self._sites.here()))
                    return not self._has_lost_count
        if self.handle is None:
            return False
        status = self._compare(*signature, self._sites.here(), self.handle.comm, None)
        if status == _library.FAULT:
            raise _library.last_error()
        if _scope.entered:
            self.report(URGENT)
        return bool(status == _library.SUCCESS)

    def _retract(self, kind: int) -> None:
        with self._lock:
            if self.handle is not None:
                self._follow(self.handle.comm, _REFUSED | kind, None)
            elif alike := [at for at, (signature, _) in enumerate(self._early) if (signature.kind < SEND) == (kind == COLLECTIVE)]:
                del self._early[alike[-1]]

    def _lose_count(self) -> None:
        with self._lock:
            self._has_lost_count = True
            if self.handle is not None:
                self._follow(self.handle.comm, _CAPTURED, None)

    def _keep(self, kind: int, work: dist.Work | None, call: Call) -> None:
        if kind == MESSAGE and work is not None and _scope.entered:
            self._scope_messages = [*(earlier for earlier in self._scope_messages if not earlier.is_completed()), work]
        probe = None
        if self.backend == "gloo":
            # Gloo's sends and receives end only inside their wait, so they cannot be asked.
            probe = progress.of_gloo(work) if kind == COLLECTIVE and work is not None else None
        elif call.device.type == "cuda" and call.group not in private.gathered_calls():
            probe = progress.of_watchdog(work) if call.is_async and work is not None else progress.of_stream(call.device, self._events)
        if probe is not None:
            self._newest, self.failure = (kind, probe), None

    def running(self) -> int:
        """Returns the kind of call that the backend is known not to have finished, or 0. It notes a call's failure."""
        if launching := self._launching.copy():
            return launching[0]
        if (newest := self._newest) is None:
            return 0
        try:
            if not newest[1]():
                return newest[0]
        except RuntimeError as error:
            self.failure = str(error)
        if self._newest is newest:
            self._newest = None
        return 0

    def report(self, state: int) -> Fault | None:
        """Tells the library what the backend is doing, and returns the job's fault."""
        if self.handle is None or self.handle.closed:
            return None
        if self.failure is not None:
            state |= _FAILED | (_TIMED_OUT if progress.is_timeout(self.failure) else 0)
        uncompared = ctypes.c_int()
        error = _library.last_error() if self._follow(self.handle.comm, state, ctypes.byref(uncompared)) else None
        self.uncompared, self.has_fault = uncompared.value, isinstance(error, Fault)
        return error if isinstance(error, Fault) else None

    def _after_scope(self) -> None:
        assert self.handle is not None
        self.failure = None
        deadline, messages, self._scope_messages = time.monotonic() + _SCOPE_MESSAGE_SECONDS, self._scope_messages, []
        while self._is_half_done or not all(work.is_completed() for work in messages):
            if self._is_half_done or time.monotonic() > deadline:
                with contextlib.suppress(Error):
                    self.handle.abort("a scope failed with a send or receive pending, which its backend cannot take back")
                return
            time.sleep(0.01)


def _timeout_ms(call: Call) -> int:
    """The backend's own, which the program may have changed."""
    timeout = private.timeout_of(getattr(dict(private.backends_of(call.group)).get(call.device.type), "options", None))
    return 0 if timeout is None else timeout_ms(timeout)


def is_send_or_recv(frame: FrameType) -> bool:
    return frame.f_code.co_name in ("send", "recv") and frame.f_globals is vars(dist.distributed_c10d)


def _is_blocking_message() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and not is_send_or_recv(frame):
        frame = frame.f_back
    return frame is not None
