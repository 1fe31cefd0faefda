"""Lets the library read this interpreter's stacks by itself, so that it can say where a rank hangs.

Every release of CPython moves its fields. So they are found here, by looking for known values in live objects.
"""

import contextlib
import ctypes
import json
import os
import struct
import sys
import threading
from types import CodeType, FrameType
from typing import Any

from ringd import _library, _log

_WORD = 8
# No field that is needed lies further into its struct.
_SPAN = 256
_MOST_THREADS = 4096
_HEADER = object.__basicsize__
_COUNTS_INSTRUCTIONS = sys.version_info < (3, 11)
# From 3.14, a free-threaded build gives threads their own copies of the bytecode. A code object's last field points at their table.
_COPIES = CodeType.__basicsize__ - _WORD if sys.version_info >= (3, 14) and "t" in sys.abiflags else 0


def _libraries() -> tuple[str, ...]:
    """Where the code is that only passes a program's calls on. This package comes first."""
    packages = [sys.modules.get(name) for name in ("ringd", "torch", "jax")]
    folders = [os.path.dirname(package.__file__) + os.sep for package in packages if package and package.__file__]
    return (*folders, threading.__file__, contextlib.__file__)


class Sites:
    """Says where the program has made a call, which costs about a microsecond."""

    def __init__(self) -> None:
        self._libraries = _libraries()

    def here(self) -> bytes | None:
        """A thread of torch's own has none of the program's frames."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_code.co_filename.startswith(self._libraries):
            frame = frame.f_back
        return frame and os.fsencode(f"{frame.f_code.co_filename}:{frame.f_lineno}")


def _values(data: bytes, unit: str = "Q") -> list[int]:
    return [value for (value,) in struct.iter_unpack(unit, data[: len(data) // _WORD * _WORD])]


class _Survey:
    def __init__(self, memory: int) -> None:
        self._memory = memory

    def read(self, address: int, unit: str = "Q") -> list[int]:
        return _values(os.pread(self._memory, _SPAN, address), unit)

    def address_of(self, frame: FrameType) -> int:
        """From Python 3.11, a frame object only points at the interpreter's frame."""
        return id(frame) if _COUNTS_INSTRUCTIONS else self.read(id(frame) + _HEADER)[1]

    def innermost(self, thread: int) -> list[int]:
        """The reads are made right here, so that this frame is the newest one during each."""
        own, fields = self.address_of(sys._getframe()), _values(os.pread(self._memory, _SPAN, thread))
        if own in fields:
            return [fields.index(own) * _WORD]
        for index, pointer in enumerate(fields):
            with contextlib.suppress(OSError, OverflowError):  # most fields are no pointers
                if own in (inner := _values(os.pread(self._memory, 2 * _WORD, pointer))):
                    return [index * _WORD, inner.index(own) * _WORD]
        raise ValueError("a thread's state does not lead to its frame")

    def bytecodes(self, code: CodeType) -> list[int]:
        """Where the bytecode starts, and each copy that a thread has."""
        own = id(code) + CodeType.__basicsize__
        if not _COPIES:
            return [own]
        table = self.read(id(code) + _COPIES)[0]
        starts = _values(os.pread(self._memory, min(self.read(table)[0], _MOST_THREADS) * _WORD, table + _WORD))
        if starts[:1] != [own]:
            raise ValueError("a code object does not list its threads' copies")
        return starts

    def instructions(self, frame: FrameType) -> set[int]:
        """The offsets at which a frame that waits for a call seems to say where it is."""
        wanted, unit = {start + frame.f_lasti for start in self.bytecodes(frame.f_code)}, "Q"
        if _COUNTS_INSTRUCTIONS:
            wanted, unit = {frame.f_lasti // 2}, "i"
        return {index * struct.calcsize(unit) for index, value in enumerate(self.read(self.address_of(frame), unit)) if value in wanted}

    def frames(self) -> dict[str, int]:
        frame, caller = sys._getframe(1), sys._getframe(2)
        fields = self.read(self.address_of(frame))
        return {
            "code": [field & ~3 for field in fields].index(id(frame.f_code)) * _WORD,
            "caller": fields.index(self.address_of(caller)) * _WORD,
            "instruction": min(self.instructions(frame) & self.instructions(caller)),
        }

    def code(self) -> dict[str, int]:
        code = _libraries.__code__.replace(co_firstlineno=0x7654321)
        fields = self.read(id(code))
        parts = {"file": code.co_filename, "name": code.co_name, "line_table": code.co_linetable}
        return {name: fields.index(id(part)) * _WORD for name, part in parts.items()} | {
            "first_line": self.read(id(code), "i").index(code.co_firstlineno) * 4,
            "bytecode": 0 if _COUNTS_INSTRUCTIONS else CodeType.__basicsize__,
            "copies": _COPIES,
        }

    def texts(self) -> dict[str, Any]:
        forms = []
        for character, width in (0x61, 1), (0xE9, 1), (0x3B1, 2), (0x1F600, 4):
            text = chr(character) * 3
            state = self.read(id(text) + _HEADER + 2 * _WORD, "H")[0]
            start = os.pread(self._memory, sys.getsizeof(text), id(text)).rindex(character.to_bytes(width, "little") * 3)
            forms.append({"state": state, "start": start, "width": width})
        # Five bits of the state matter. The first three hold the width.
        mask = 31 << min(shift for shift in range(12) if all(form["state"] >> shift & 7 == form["width"] for form in forms))
        return {"texts": [form | {"state": form["state"] & mask} for form in forms], "text_mask": mask}

    def interpreter(self) -> dict[str, Any]:
        main = trainer = ctypes.PYFUNCTYPE(ctypes.c_size_t)(("PyThreadState_Get", ctypes.pythonapi))()
        # A thread's state starts with links to the next younger and the next older one.
        for _ in range(_MOST_THREADS):
            if not (older := self.read(main)[1]):
                break
            main = older
        sizes = {"header": _HEADER, "bytes": bytes.__basicsize__ - 1, "code_type": id(CodeType)}
        threads = {"main": main, "trainer": trainer, "innermost": self.innermost(trainer), "libraries": _libraries()}
        return sizes | threads | {"standard": os.path.dirname(threading.__file__) + os.sep} | self.frames() | self.code() | self.texts()


def share() -> None:
    """Is called on the thread that trains. A rank whose interpreter cannot be read only lacks its stack."""
    try:
        with open("/proc/self/mem", "rb", buffering=0) as memory:
            described = _Survey(memory.fileno()).interpreter()
        adopt, here = _library.quick()["private_adopt_python"], f"{share.__code__.co_filename}:{sys._getframe().f_lineno + 1} in share"
        _library.check(adopt(json.dumps(described | {"here": here}).encode()))
    except (OSError, ValueError, RuntimeError, AttributeError) as error:
        _log.write("info", f"ringd status will show no Python stack for this rank: {error}")
