"""The exceptions. A call that is refused on its own rank raises Refusal, which programs catch as a built-in class."""

from collections.abc import Iterable


class Refusal(ValueError, TypeError, RuntimeError):
    """Bad arguments. torch's backends raise any of the three classes for those, and programs catch the one that they have seen."""


class Error(RuntimeError):
    """Start-up failed, the group is closed, or one of the more specific errors."""

    __module__ = "ringd"


class ForkError(Error):
    """ringd was called in a child that was forked after the library had been loaded."""

    __module__ = "ringd"


class Fault(Error):
    """The group has failed. All ranks get the first cause, from all calls, until they recover.

    ``cause`` is mismatch, rank-lost, node-lost, link-broken, aborted, timeout, canceled, regroup, excluded, corrupt,
    device or exhausted. ``ranks`` lists who is at fault, by the ranks that they were launched with, and ``host`` is where
    the first of them runs. ``reason`` is what was passed to ``abort``.
    """

    __module__ = "ringd"

    def __init__(self, message: str, cause: str = "", ranks: Iterable[int] = (), host: str = "", reason: str = "") -> None:
        super().__init__(message)
        self.cause, self.ranks, self.host, self.reason = cause, tuple(ranks), host, reason

    @property
    def rank(self) -> int | None:
        """The first rank at fault. A broken link blames nobody."""
        return self.ranks[0] if self.ranks else None


class RemoteError(Error):
    """Another rank raised inside a scope. ``type_name`` and ``traceback`` describe its exception."""

    __module__ = "ringd"

    def __init__(self, message: str, rank: int = -1, host: str = "", type_name: str = "", traceback: str = "") -> None:
        super().__init__(message)
        self.rank, self.host, self.type_name, self.traceback = rank, host, type_name, traceback
