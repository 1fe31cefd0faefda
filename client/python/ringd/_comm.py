"""The NumPy API."""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ringd import _library
from ringd._compress import Compression, Format
from ringd._elements import Element, element
from ringd._handle import Handle
from ringd._library import c_integer, milliseconds
from ringd._request import Request

Array = NDArray[Any]
Op = Literal["sum", "prod", "min", "max", "avg", "and", "or", "xor"]
_A = TypeVar("_A", bound=Array)


def connect(
    *,
    rank: int | None = None,
    size: int | None = None,
    unique_id: str | None = None,
    timeout: float | None = None,
    start_timeout: float | None = None,
    min_ranks: int = 0,
    round_once: bool = False,
) -> "Comm":
    """Joins the job, and returns when all its ranks have.

    The launcher says who this process is, unless ``rank``, ``size`` and ``unique_id`` do. The other arguments
    override the RINGD_* variables of the same names; times are in seconds.
    """
    config = _library.Config(
        timeout_ms=milliseconds(timeout),
        start_timeout_ms=milliseconds(start_timeout),
        min_ranks=c_integer("min_ranks", min_ranks),
        round_once=round_once,
    )
    if rank is not None and size is not None and unique_id is not None:
        config.rank, config.size = c_integer("rank", rank), c_integer("size", size)
        config.unique_id = unique_id.encode().ljust(_library.UNIQUE_ID_BYTES, b"\0")
    elif (rank, size, unique_id) != (None, None, None):
        raise ValueError("give rank, size and unique_id together, or none of them")
    return Comm(Handle.connect(config))


@functools.cache
def _element_of(dtype: np.dtype[Any]) -> Element:
    if dtype.hasobject or not dtype.isnative:
        raise TypeError(f"ringd cannot send {dtype!r}: it holds Python objects or has a foreign byte order")
    return element(dtype.name, dtype.itemsize)


class _Buffer:
    """An array as the library needs it. One that is strided or unaligned is copied, and ``store`` copies it back."""

    def __init__(self, array: Array, *, written: bool = False) -> None:
        if not isinstance(array, np.ndarray):
            raise TypeError(f"ringd takes a numpy.ndarray here, not {type(array).__name__}")
        flags = array.flags
        if written and not flags.writeable:
            raise ValueError("the array that is to take the result is read-only")
        self.element = _element_of(array.dtype)
        self.array = array
        self.dense = array if flags.c_contiguous and flags.aligned else array.copy()
        self.address: int = self.dense.ctypes.data
        self.count, self.dtype = array.size * self.element.parts, self.element.dtype

    def store(self) -> None:
        if self.dense is not self.array:
            self.array[...] = self.dense


def _output(out: Array | None, like: Array, shape: tuple[int, ...]) -> _Buffer:
    buffer = _Buffer(np.empty(shape, like.dtype) if out is None else out, written=True)
    if buffer.array.dtype != like.dtype or buffer.array.size != math.prod(shape):
        raise ValueError(f"out must hold {math.prod(shape)} {like.dtype}, not {buffer.array.size} {buffer.array.dtype}")
    return buffer


def _in_and_out(array: Array, out: Array | None) -> tuple[_Buffer, _Buffer]:
    source = _Buffer(array, written=out is None)
    return source, source if out is None else _output(out, array, array.shape)


class Comm:
    """One rank's handle on a group. All ranks make the same collectives in the same order.

    A gathered or scattered array has a first axis with an entry for each member, in rank order.
    """

    __module__ = "ringd"

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    def __enter__(self) -> "Comm":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def rank(self) -> int:
        return self._handle.rank

    @property
    def size(self) -> int:
        """In an elastic group it includes the ranks that are missing."""
        return self._handle.size

    @property
    def members(self) -> list[int]:
        """The ranks that are present, by the ranks that they were launched with."""
        return self._handle.members()

    @property
    def contributors(self) -> list[int]:
        """What ``members`` was for the last collective that succeeded."""
        return self._handle.contributors()

    def barrier(self) -> None:
        self._handle.call("barrier")

    def all_reduce(self, array: Array, op: Op = "sum", *, out: Array | None = None, compress: Format | None = None) -> Array:
        """Reduces in place, or into ``out``. Every rank gets the same bits, on every run.

        ``compress`` rounds a sum or average of float32 or float16 while it crosses the network.
        """
        source, target = _in_and_out(array, out)
        arguments = source.address, target.address, source.count, source.dtype, source.element.op(op)
        self._handle.call("all_reduce", *arguments, how=self._compression(compress, array))
        target.store()
        return target.array

    def start_all_reduce(self, array: Array, op: Op = "sum", *, out: Array | None = None, compress: Format | None = None) -> Request:
        """Any number may be in flight. They take effect in the order that they were started."""
        source, target = _in_and_out(array, out)
        arguments = source.address, target.address, source.count, source.dtype, source.element.op(op)
        return self._handle.start("all_reduce", *arguments, buffers=source, deliver=target.store, how=self._compression(compress, array))

    def broadcast(self, array: _A, root: int = 0) -> _A:
        """Copies the root's array into everyone's."""
        data = _Buffer(array, written=self.rank != root)
        if not array.flags.writeable:
            data = _Buffer(array.copy())
        self._handle.call("broadcast", data.address, data.count, data.dtype, c_integer("root", root))
        data.store()
        return array

    def reduce(self, array: Array, op: Op = "sum", root: int = 0, *, out: Array | None = None) -> Array | None:
        """Reduces into the root's array, or its ``out``. The other ranks get None."""
        source, target = _in_and_out(array, out) if self.rank == root else (_Buffer(array), None)
        arguments = source.count, source.dtype, source.element.op(op), c_integer("root", root)
        return self._fill(target, "reduce", source.address, *arguments)

    def all_gather(self, array: Array, *, out: Array | None = None) -> Array:
        source = _Buffer(array)
        target = _output(out, array, (self._handle.pieces(), *array.shape))
        self._fill(target, "all_gather", source.address, source.count, source.dtype)
        return target.array

    def gather(self, array: Array, root: int = 0, *, out: Array | None = None) -> Array | None:
        """Only the root gets a result."""
        source = _Buffer(array)
        target = _output(out, array, (self._handle.pieces(), *array.shape)) if self.rank == root else None
        return self._fill(target, "gather", source.address, source.count, source.dtype, c_integer("root", root))

    def reduce_scatter(self, array: Array, op: Op = "sum", *, out: Array | None = None, compress: Format | None = None) -> Array:
        """Gives this rank its entry of the reduction."""
        source = self._whole(array)
        target = _output(out, array, array.shape[1:])
        self._fill(
            target,
            "reduce_scatter",
            source.address,
            target.count,
            source.dtype,
            source.element.op(op),
            how=self._compression(compress, array),
        )
        return target.array

    def scatter(self, array: Array | None, root: int = 0, *, out: _A) -> _A:
        """Fills ``out`` with this rank's entry of the root's array. Elsewhere ``array`` is ignored."""
        source, target = None, _Buffer(out, written=True)
        if self.rank == root:
            if array is None:
                raise ValueError("the root of a scatter needs an array")
            source, target = self._whole(array), _output(out, array, array.shape[1:])
        self._fill(target, "scatter", source.address if source else None, target.count, target.dtype, c_integer("root", root))
        return out

    def all_to_all(
        self,
        array: Array,
        counts: Sequence[int] | None = None,
        out_counts: Sequence[int] | None = None,
        *,
        out: Array | None = None,
    ) -> Array:
        """Sends entry n to member n. With counts, it sends ``counts[n]`` entries and takes ``out_counts[n]``."""
        if counts is None and out_counts is None:
            source = self._whole(array)
            target = _output(out, array, array.shape)
            self._fill(target, "all_to_all", source.address, source.count // len(array), source.dtype)
            return target.array
        source, pieces = _Buffer(array), self._handle.pieces()
        if counts is None or out_counts is None or not len(counts) == len(out_counts) == pieces or min(*counts, *out_counts) < 0:
            raise ValueError(f"counts and out_counts each need {pieces} numbers, none of them negative")
        if sum(counts) != len(array):
            raise ValueError(f"the counts add up to {sum(counts)}, but the array has {len(array)} entries")
        target = _output(out, array, (sum(out_counts), *array.shape[1:]))
        entry = math.prod(array.shape[1:]) * source.element.parts
        sent, taken = ((ctypes.c_size_t * pieces)(*(count * entry for count in side)) for side in (counts, out_counts))
        self._handle.call("all_to_all_v", source.address, sent, target.address, taken, source.dtype)
        target.store()
        return target.array

    def send(self, array: Array, to: int, tag: int = 0) -> None:
        """Returns once the peer has received it. Messages with one tag arrive in order."""
        data = _Buffer(array)
        self._handle.call("send", *_message(data, to, tag))

    def start_send(self, array: Array, to: int, tag: int = 0) -> Request:
        data = _Buffer(array)
        return self._handle.start("send", *_message(data, to, tag), buffers=data)

    def recv(self, array: Array, source: int | None = None, tag: int = 0) -> int:
        """Takes a message of exactly this type and size, from any rank if none is named. Returns the sender."""
        data, sender = _Buffer(array, written=True), ctypes.c_int()
        self._handle.call("recv", *_message(data, _library.ANY_RANK if source is None else source, tag), ctypes.byref(sender))
        data.store()
        return sender.value

    def start_recv(self, array: Array, source: int, tag: int = 0) -> Request:
        data = _Buffer(array, written=True)
        return self._handle.start("recv", *_message(data, source, tag), None, deliver=data.store)

    def shared_zeros(self, shape: int | Sequence[int], dtype: DTypeLike = np.float32) -> Array:
        """Makes an array that the node's other ranks read in place, which saves a reduction one copy."""
        described = np.broadcast_to(np.zeros((), dtype), shape)
        _element_of(described.dtype)
        return np.frombuffer(memoryview(self._handle.alloc(described.nbytes)), described.dtype).reshape(described.shape)

    def subgroup(self, ranks: Sequence[int], *, timeout: float | None = None) -> "Comm":
        """Makes a group of the listed ranks, numbered in that order. Only they call it, with the same list."""
        return Comm(self._handle.subgroup(ranks, milliseconds(timeout)))

    def abort(self, reason: str) -> None:
        """Fails the pending and later calls of all ranks, with a fault that names this rank and the reason."""
        self._handle.abort(reason)

    def recover(self) -> None:
        """Makes the group work again, once all ranks that are left have called it. ``rank`` and ``size`` may change."""
        self._handle.recover()

    def admit(self) -> list[int]:
        """Lets restarted ranks into an elastic group, and lists them. All ranks call it at the top of each step."""
        return self._handle.admit()

    def close(self) -> None:
        """Leaves the group without waiting for anyone."""
        self._handle.close()

    def _whole(self, array: Array) -> _Buffer:
        buffer, pieces = _Buffer(array), self._handle.pieces()
        if array.shape[:1] != (pieces,):
            raise ValueError(f"the array's first axis must have an entry for each of {pieces} ranks, but its shape is {array.shape}")
        return buffer

    def _compression(self, form: Format | None, array: Array) -> Compression | None:
        if form is None:
            return None
        return self._handle.buffers.compression(
            form, array.base if isinstance(array.base, np.ndarray) else array, array.ctypes.data, array.size
        )

    def _fill(self, target: _Buffer | None, name: str, source: int | None, *arguments: int, how: Compression | None = None) -> Array | None:
        self._handle.call(name, source, target.address if target else None, *arguments, how=how)
        if target is None:
            return None
        target.store()
        return target.array


def _message(data: _Buffer, peer: int, tag: int) -> tuple[int, ...]:
    return data.address, data.count, data.dtype, c_integer("the peer", peer), c_integer("tag", tag, 64)
