"""What a call needs in order to be rounded between nodes."""

import itertools
import weakref
from typing import Literal, NamedTuple

Format = Literal["bf16", "int8"]
_FORMATS = {"bf16": 1, "int8": 2}
_MOST_BUFFERS = 65535


class Compression(NamedTuple):
    """The fields of the library's options."""

    compress: int
    buffer_id: int


class Buffers:
    """Numbers a group's buffers, so that int8 carries each one's errors over.

    An address would not do, since which buffer gets it next differs from run to run.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[int, int], int] = {}
        self._unused = itertools.count(1)
        self._freed: list[int] = []

    def compression(self, form: str, owner: object = None, address: int = 0) -> Compression:
        """``owner`` keeps the memory at the address alive. With none, the buffer is taken never to come again."""
        if form not in _FORMATS:
            raise ValueError(f"compress takes 'bf16' or 'int8', not {form!r}")
        return Compression(_FORMATS[form], self._number(owner, address) if form == "int8" and owner is not None else 0)

    def _number(self, owner: object, address: int) -> int:
        if (key := (id(owner), address)) in self._known:
            return self._known[key]
        number = self._freed.pop() if self._freed else next(self._unused)
        if number > _MOST_BUFFERS:
            return 0
        self._known[key] = number
        weakref.finalize(owner, lambda: self._freed.append(self._known.pop(key))).atexit = False
        return -number
