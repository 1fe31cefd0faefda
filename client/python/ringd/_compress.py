"""What a call needs in order to be rounded between nodes."""

import itertools
import weakref
from typing import Literal, NamedTuple

Format = Literal["bf16", "int8"]
_FORMATS = {"bf16": 1, "int8": 2}
# A number displaces, in the library, those that are a multiple of this away.
_PLACES = 1 << 16


class Compression(NamedTuple):
    """The fields of the library's options."""

    compress: int
    buffer_id: int


class Buffers:
    """Numbers a group's buffers, so that int8 carries each one's errors over.

    An address would not do, since which buffer gets it next differs from run to run.
    """

    def __init__(self) -> None:
        # The number and the length of the buffer that each owner has at an address.
        self._known: dict[tuple[int, int], tuple[int, int]] = {}
        self._unused = itertools.count(1)
        self._freed: list[int] = []

    def compression(self, form: str, owner: object, address: int, length: int) -> Compression:
        """``owner`` keeps the memory at the address alive. With None, the buffer is taken never to come again."""
        if form not in _FORMATS:
            raise ValueError(f"compress takes 'bf16' or 'int8', not {form!r}")
        return Compression(_FORMATS[form], self._number(owner, address, length) if form == "int8" and owner is not None else 0)

    def _number(self, owner: object, address: int, length: int) -> int:
        if (key := (id(owner), address)) in self._known:
            number, known_length = self._known[key]
            number += _PLACES * (length != known_length)
        else:
            if self._freed:
                number = self._freed.pop() + _PLACES
            elif (number := next(self._unused)) >= _PLACES:
                return 0
            weakref.finalize(owner, lambda: self._freed.append(self._known.pop(key)[0])).atexit = False
        self._known[key] = number, length
        return number
