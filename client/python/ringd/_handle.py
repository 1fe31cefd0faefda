"""A group as the library holds it. The NumPy API and the torch backend only add types to this."""

import atexit
import ctypes
import json
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from ctypes import byref, c_int, c_int64, c_size_t, c_void_p
from typing import Any

from ringd import _library, _notes, _settings, _stacks
from ringd._compress import Buffers, Compression
from ringd._errors import Error
from ringd._library import IN_PROGRESS, SUCCESS, check
from ringd._request import SLICE_MS, Pending, Request

# How long an interrupted call may take to end before its whole group is aborted.
_CANCEL_WITHIN_MS = 2000
# How long a small asynchronous call is given to end at once. That is longer than the hand-overs between threads on a
# rank whose call went to the background, so that two ranks get back in step.
_BRIEF_US = 250


class _Slot:
    """The options of one call, and the place for its request."""

    def __init__(
        self, patience_ms: int, timeout_ms: int = 0, stream: int | None = None, listed: bool = False, how: Compression | None = None
    ) -> None:
        self.request = c_void_p()
        self.options = _library.Options(
            request=ctypes.addressof(self.request), patience_ms=patience_ms, timeout_ms=timeout_ms, listed=listed
        )
        if stream is not None:
            self.options.memory, self.options.stream = _library.MEMORY_CUDA, stream
        if how is not None:
            self.options.compress, self.options.buffer_id = how
        self.address = ctypes.addressof(self.options)
        self.converted, self.data, self.count = byref(self.options), c_void_p(), c_size_t()


def _run(function: Any, arguments: tuple[Any, ...], slot: _Slot, comm: int | None) -> None:
    """Makes a blocking call that a signal handler's exception cancels."""
    try:
        _follow(function(*arguments, slot.address), slot)
    finally:
        if slot.request:
            _release(slot, comm)


def _follow(status: int, slot: _Slot) -> None:
    while status == IN_PROGRESS:
        status = _library.waiting()["request_wait"](slot.request, SLICE_MS)
    if status != SUCCESS:
        raise _library.last_error()


def _release(slot: _Slot, comm: int | None) -> None:
    request, slot.request.value = slot.request.value, None
    library = _library.waiting()
    library["request_cancel"](request)
    # An elastic call may be queued behind others, which only a fault ends.
    if library["request_wait"](request, _CANCEL_WITHIN_MS) == IN_PROGRESS and comm:
        library["comm_abort"](comm, b"interrupted")
    library["request_free"](request)


def _c_text(text: str) -> bytes:
    return text.replace("\0", " ").encode(errors="replace")


class Handle:
    """One rank's place in a group. It stays open until ``close`` or the end of the program."""

    # Those that have no parent, oldest first.
    roots: list["Handle"] = []  # noqa: RUF012

    def __init__(self, comm: int, parent: "Handle | None") -> None:
        self.comm, self.parent = comm, parent
        self.children: list[Handle] = []
        self.closed = False
        # Run once no call is pending any more: after close, and after a scope has recovered.
        self.after_close: list[Callable[[], None]] = []
        self.after_scope: list[Callable[[], None]] = []
        self.buffers = Buffers()
        self._pid = os.getpid()
        self._waiting, self._quick = _library.waiting(), _library.quick()
        self._all_reduce, self._converted_comm = _library.unconverted("all_reduce"), c_void_p.from_param(comm)
        # For calls with no options of their own: blocking ones, and brief ones.
        self._spare_slots: list[_Slot] = []
        self._brief_slots: list[_Slot] = []
        # Keeps the buffers of requests that their callers have dropped.
        self._pending: list[Request] = []
        self._pending_lock = threading.RLock()
        self._reap_at = 1
        self._sites = _stacks.Sites() if _settings.is_on("RINGD_CALL_SITES") else None
        self._read_place()
        self.elastic = bool(self._number("comm_is_elastic"))
        self._siblings().append(self)

    @classmethod
    def connect(cls, config: _library.Config, *, for_this_thread: bool = True) -> "Handle":
        if for_this_thread:
            _stacks.share()
        comm = c_void_p()
        # It keeps the GIL while the library reads the environment, which another thread may change.
        _run(_library.quick()["connect"], (byref(comm), byref(config)), _Slot(0), None)
        return cls(comm.value or 0, None)

    def _siblings(self) -> list["Handle"]:
        return self.parent.children if self.parent else Handle.roots

    def _number(self, name: str, kind: type[c_int | c_int64] = c_int) -> int:
        number = kind()
        check(self._quick[name](self.comm, byref(number)))
        return number.value

    def _read_place(self) -> None:
        self.rank, self.size = self._number("comm_rank"), self._number("comm_size")

    def _check_open(self) -> None:
        if self.closed:
            raise Error("the communicator is closed")

    def members(self) -> list[int]:
        self._check_open()
        return _library.rank_list("comm_members", self.comm, self.size)

    def contributors(self) -> list[int]:
        self._check_open()
        return _library.rank_list("comm_contributors", self.comm, self.size)

    def pieces(self) -> int:
        """How many pieces a gathered buffer has."""
        return len(self.members()) if self.elastic else self.size

    def call(
        self,
        name: str,
        *arguments: Any,
        timeout_ms: int = 0,
        stream: int | None = None,
        listed: bool = False,
        how: Compression | None = None,
    ) -> None:
        """Runs ringd_NAME(arguments..., comm, options) to its end. A stream marks the buffers as CUDA memory."""
        self._check_open()
        if timeout_ms or stream is not None or listed or how:
            _run(self._waiting[name], (*arguments, self.comm), _Slot(SLICE_MS, timeout_ms, stream, listed, how), self.comm)
            return
        try:
            slot = self._spare_slots.pop()
        except IndexError:
            slot = _Slot(SLICE_MS)
        _run(self._waiting[name], (*arguments, self.comm), slot, self.comm)
        self._spare_slots.append(slot)

    def all_reduce(self, address: int, count: int, dtype: int, op: int) -> None:
        """Is ``call`` for the commonest call, in place. Each helper, and each conversion by ctypes, would add a tenth to a small one."""
        if self.closed:
            self._check_open()
        try:
            slot = self._spare_slots.pop()
        except IndexError:
            slot = _Slot(SLICE_MS)
        data, elements = slot.data, slot.count
        data.value, elements.value = address, count
        try:
            if status := self._all_reduce(data, data, elements, dtype, op, self._converted_comm, slot.converted):
                _follow(status, slot)
        finally:
            if slot.request:
                _release(slot, self.comm)
        self._spare_slots.append(slot)

    def start(
        self,
        name: str,
        *arguments: Any,
        buffers: object = None,
        deliver: Callable[[], object] | None = None,
        how: Compression | None = None,
    ) -> Request:
        """Starts such a call. ``buffers`` is kept until it ends, and ``deliver`` runs once it has succeeded."""
        request = self.begin(name, arguments, buffers, deliver, how=how)
        assert request is not None  # only a brief call ends here
        return request

    def begin(
        self,
        name: str,
        arguments: tuple[Any, ...],
        buffers: object,
        deliver: Callable[[], object] | None = None,
        timeout_ms: int = 0,
        stream: int | None = None,
        listed: bool = False,
        brief: bool = False,
        how: Compression | None = None,
    ) -> Request | None:
        """Is ``start`` with options. A brief call is waited for a moment, and has no request if it succeeds in that time."""
        self._check_open()
        # With others pending, it would only wait for those.
        brief = brief and not (timeout_ms or listed or how or self.elastic) and (not self._pending or self._pending[-1].done())
        try:
            slot = self._brief_slots.pop() if brief else _Slot(0, timeout_ms, stream, listed, how)
        except IndexError:
            slot = _Slot(0)
            slot.options.patience_us = _BRIEF_US
        if self._sites is not None:
            slot.options.site = self._sites.here()
        try:
            status = self._quick[name](*arguments, self.comm, slot.address)
            if status == SUCCESS:
                if deliver is not None:
                    deliver()
                return None
            if status != IN_PROGRESS:
                raise _library.last_error()
            handle, slot.request.value = slot.request.value or 0, None
            request = Request(handle, self.size, buffers, deliver)
        finally:
            if slot.request:
                _release(slot, self.comm)
            if brief:
                self._brief_slots.append(slot)
        with self._pending_lock:
            if len(self._pending) >= self._reap_at:
                self.reap()
            self._pending.append(request)
        return request

    def reap(self) -> None:
        """Delivers and lets go of the requests that have ended."""
        with self._pending_lock:
            self._pending = [request for request in self._pending if not request.done()]
            self._reap_at = 2 * len(self._pending) + 1

    def drain(self, seconds: float, others: Sequence[Pending] = ()) -> None:
        deadline = time.monotonic() + seconds
        for request in [*others, *self._pending]:
            if self.closed or not request._is_receive:
                request._ends_within(deadline - time.monotonic())

    def subgroup(self, ranks: Sequence[int], timeout_ms: int) -> "Handle":
        self._check_open()
        listed, comm = (c_int * len(ranks))(*(_library.c_integer("a rank", rank) for rank in ranks)), c_void_p()
        _run(self._waiting["comm_subgroup"], (self.comm, listed, len(ranks), timeout_ms, byref(comm)), _Slot(SLICE_MS), None)
        return Handle(comm.value or 0, self)

    def family(self) -> list["Handle"]:
        """This group and its open subgroups, theirs too."""
        return [self, *(member for child in self.children for member in child.family())]

    def set_timeout(self, timeout_ms: int) -> None:
        self._check_open()
        check(self._quick["comm_set_timeout"](self.comm, timeout_ms))

    def timeout_seconds(self) -> float:
        return 0 if self.closed else self._number("private_timeout_ms", c_int64) / 1000

    def set_label(self, label: str) -> None:
        self._check_open()
        check(self._waiting["comm_set_label"](self.comm, _c_text(label)))

    def serve_torch(self, replaced: str | None) -> None:
        """Gives calls the timeouts of torch's own backends, and the ways of one that ringd replaces."""
        check(self._waiting["private_serve_torch"](self.comm, replaced and _c_text(replaced)))

    def note(self, **said: object) -> None:
        """Tells the library what this rank has noticed of itself."""
        self._waiting["private_note"](self.comm, json.dumps(said, allow_nan=False).encode())  # a note that is lost harms nothing

    def stepped(self) -> bool:
        """Counts an optimizer's step, and says whether a sum that was not finite waits to be judged."""
        return bool(self._quick["private_stepped"](self.comm) == IN_PROGRESS)

    def abort(self, reason: str) -> None:
        self._check_open()
        check(self._waiting["comm_abort"](self.comm, _c_text(reason)))

    def recover(self) -> None:
        self.call("comm_recover")
        self._read_place()

    def start_recovery(self) -> Request:
        return self.start("comm_recover", deliver=self._read_place)

    def admit(self) -> list[int]:
        self._check_open()
        if not self.elastic:
            return []
        ranks, count = (c_int * self.size)(), c_size_t()
        _run(self._waiting["comm_admit"], (self.comm, ranks, self.size, byref(count)), _Slot(SLICE_MS), self.comm)
        return ranks[: count.value]

    def alloc(self, size: int) -> "ctypes.Array[ctypes.c_char]":
        """Gives shared memory that is freed with the last reference to it."""
        self._check_open()
        address = c_void_p()
        check(self._waiting["alloc"](self.comm, max(_library.c_integer("the size", size, 64), 1), byref(address)))
        memory = (ctypes.c_char * size).from_address(address.value or 0)
        # Not at exit, when arrays may still use it.
        weakref.finalize(memory, self._quick["free"], address.value).atexit = False
        return memory

    def is_ours(self) -> bool:
        """A forked child leaves the group to its parent."""
        return not self.closed and os.getpid() == self._pid

    def close(self) -> None:
        """Fails this rank's pending calls."""
        if not self.is_ours():
            return
        if self.parent is None and (said := _notes.ending_exception()):
            self.note(**said)
        self.closed = True
        self._siblings().remove(self)
        for child in self.children:
            child.parent = self.parent
            self._siblings().append(child)
        self.children = []
        try:
            check(self._waiting["comm_close"](self.comm))
        finally:
            self.drain(_CANCEL_WITHIN_MS / 1000)
            self.reap()
            for action in self.after_close:
                action()


@atexit.register
def _close_all() -> None:
    """No call may write to a buffer, or wake a Python thread, while the interpreter is being torn down."""
    for root in list(Handle.roots):
        for handle in reversed(root.family()):
            handle.close()
