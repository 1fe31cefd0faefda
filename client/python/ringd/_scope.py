"""A block of code that all ranks leave the same way."""

import ctypes
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from ringd import _library, _relay
from ringd._errors import Error, Fault
from ringd._handle import Handle
from ringd._torch.lookup import default_group, handle_of

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from ringd._comm import Comm

# Entering and leaving are all-reduces of these many int16 with xor. No program makes those, so a rank that
# skips ahead meets a mismatch.
_ENTER, _LEAVE = 13, 17


def scope(group: "Comm | ProcessGroup | None" = None) -> AbstractContextManager[None]:
    """Raises on all ranks what one rank raises in the block, and leaves the group and its subgroups working.

    Entering and leaving are collective. A rank that raised keeps its exception. The others raise the same class
    if it is already imported, else RemoteError. The group is torch's default one, or this process's only one.
    """
    return _Scope(_handle_of(group))


# The scopes that this process is in. Inside one, a watched call is compared before its launch.
entered: "list[_Scope]" = []


class _Scope:
    """Not a generator, which could not raise another rank's StopIteration."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    def __enter__(self) -> None:
        _meet(self._handle, _ENTER)
        entered.append(self)

    def __exit__(self, kind: object, own: BaseException | None, traceback: object) -> None:
        entered.remove(self)
        if own is not None:
            self._fail(own)
            return
        try:
            _meet(self._handle, _LEAVE)
        except BaseException as error:
            self._fail(error)
            raise

    def _fail(self, own: BaseException) -> None:
        """Returns if this rank is to keep its own exception."""
        if not self._handle.is_ours():
            return
        if not isinstance(own, Exception):
            # Ctrl-C and sys.exit must not wait for anyone.
            for member in self._handle.family():
                member.abort(f"left a scope with {type(own).__name__}")
        elif (relayed := _regroup(self._handle, own)) is not None:
            raise relayed from relayed.__cause__


def _handle_of(group: object) -> Handle:
    handle = handle_of(default_group() if group is None else group)
    if group is None and handle is None:
        if len(Handle.roots) != 1:
            raise Error(f"this process is in {len(Handle.roots)} ringd groups; connect first, or pass one to ringd.scope")
        return Handle.roots[0]
    if not isinstance(handle, Handle):
        raise TypeError(f"a scope needs a ringd.Comm or a process group that ringd serves or watches, not {type(group).__name__}")
    return handle


def _meet(handle: Handle, count: int) -> None:
    marker = (ctypes.c_int16 * count)()
    handle.call("all_reduce", marker, marker, count, _library.INT16, _library.XOR)


def _regroup(handle: Handle, own: Exception) -> Exception | None:
    """Recovers, and returns what to raise instead of this rank's own exception, if anything."""
    _library.check(_library.quick()["private_check_watch"]())  # no recovery undoes a mismatch that was launched
    family = handle.family()
    before = [member.members() for member in family]
    for member in family:
        if member.elastic:
            # Its calls would outlive a mere recovery.
            member.abort(_relay.REGROUP_REASON)
    # All at once: a rank that is blocked in one group comes only when that group's epoch has ended.
    for recovery in [member.start_recovery() for member in family]:
        recovery.wait()
    for member in family:
        member.reap()
        for action in member.after_scope:
            action()
    if any(member.after_scope for member in family):  # only torch's groups have such actions
        from ringd._torch.carry.elastic_guard import reset_models

        reset_models(family)
    relayed = _relay.choose(own, _all_gather(handle, _relay.describe(own, handle.rank)))

    for member, earlier in zip(family, before, strict=True):
        if not member.elastic and (lost := sorted(set(earlier) - set(member.members()))):
            # Its ranks have been renumbered, which the program does not expect.
            message = f"rank {', '.join(map(str, lost))} left the group during a scope"
            member.abort(message)
            if member is handle and not _relay.is_loss(relayed or own):
                fault = Fault(message, "rank-lost", lost)
                fault.__cause__ = relayed or own
                return fault
    return relayed


def _all_gather(handle: Handle, message: bytes) -> list[bytes]:
    pieces = handle.pieces()
    longest = ctypes.c_int32(len(message))
    handle.call("all_reduce", ctypes.byref(longest), ctypes.byref(longest), 1, _library.INT32, _library.MAX)
    size = longest.value
    if not len(message) <= size <= _relay.MAX_BYTES:
        raise Error(f"another rank described its exception in {size} bytes; do all ranks run the same ringd?")
    whole = ctypes.create_string_buffer(size * pieces)
    handle.call("all_gather", message.ljust(size), whole, size, _library.UINT8)
    raw = whole.raw
    return [raw[piece * size : (piece + 1) * size] for piece in range(pieces)]
