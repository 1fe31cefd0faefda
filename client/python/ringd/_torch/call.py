"""Turns the tensors of one torch call into the library's buffers, and the library's requests into a Work."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ringd import _library
from ringd._elements import Element, element
from ringd._errors import Fault
from ringd._handle import Handle
from ringd._request import Request
from ringd._torch import cuda, devices
from ringd._torch.work import Completer, Work

_OP_NAMES = {
    dist.ReduceOp.SUM: "sum",
    dist.ReduceOp.PRODUCT: "prod",
    dist.ReduceOp.MIN: "min",
    dist.ReduceOp.MAX: "max",
    dist.ReduceOp.AVG: "avg",
    dist.ReduceOp.BAND: "and",
    dist.ReduceOp.BOR: "or",
    dist.ReduceOp.BXOR: "xor",
}
# What a blocking call returns: torch only waits on it.
_FINISHED = Work([], [])


def op_name(options: Any) -> str:
    """torch's own methods also take an op, or nothing, in place of the options."""
    if options is None:
        return "sum"
    op = getattr(options, "reduceOp", options)
    op = getattr(op, "op", op)
    if (name := _OP_NAMES.get(op)) is None:
        raise ValueError(f"ringd has no reduction {op}; it has {', '.join(known.name for known in _OP_NAMES)}")
    return name


@functools.cache
def _element_of(dtype: torch.dtype) -> Element:
    name = str(dtype).removeprefix("torch.")
    if name.startswith(("qint", "quint")):
        raise TypeError(f"ringd cannot send a quantized tensor ({dtype}), whose scale is not in its data; send int_repr()")
    return element(name, dtype.itemsize)


class Buffer:
    """A dense tensor, and what must be copied out of it once the library has written it."""

    __slots__ = ("address", "count", "dtype", "element", "stores", "tensor")

    def __init__(self, tensor: Tensor, stores: Sequence[tuple[Tensor, Tensor]] = ()) -> None:
        self.tensor, self.stores = tensor, stores
        self.element = _element_of(tensor.dtype)
        self.address, self.count, self.dtype = tensor.data_ptr(), tensor.numel() * self.element.parts, self.element.dtype
        if self.count and not self.address:
            raise TypeError(f"this {type(tensor).__name__} has no memory of its own; pass a plain tensor")

    def store(self) -> None:
        for target, source in self.stores:
            devices.copy(target, source)


def _check_layout(tensor: Tensor) -> None:
    if tensor.layout is not torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else tensor.layout
        raise TypeError(f"ringd takes no {kind} tensor here; make it dense. Only all_reduce takes sparse COO tensors")


def _gathered(tensor: Tensor) -> Tensor:
    return tensor if devices.is_dense(tensor) else tensor.detach().resolve_conj().resolve_neg().contiguous()


def source(tensor: Tensor) -> Buffer:
    _check_layout(tensor)
    return Buffer(_gathered(tensor))


def target(tensor: Tensor, *, read: bool = False) -> Buffer:
    _check_layout(tensor)
    if devices.is_dense(tensor):
        return Buffer(tensor)
    if any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
        raise ValueError("an expanded tensor cannot take a result, since its elements share memory; clone() it")
    dense = _gathered(tensor) if read else torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return Buffer(dense, [(tensor, dense)])


def joined(tensors: Sequence[Tensor], like: Tensor, *, written: bool) -> Buffer:
    """One buffer with a list's tensors end to end."""
    for tensor in tensors:
        _check_layout(tensor)
        check_alike(tensor, like)
    counts = [tensor.numel() for tensor in tensors]
    whole = torch.empty(sum(counts), dtype=like.dtype, device=like.device)
    pieces = whole.split_with_sizes(counts)
    if written:
        return Buffer(whole, list(zip(tensors, pieces, strict=True)))
    for piece, tensor in zip(pieces, tensors, strict=True):
        devices.copy(piece, _gathered(tensor))
    return Buffer(whole)


def check_alike(tensor: Tensor, like: Tensor) -> None:
    if tensor.dtype != like.dtype or tensor.device != like.device:
        raise ValueError(
            f"a call's tensors must be alike, but one is {tensor.dtype} on {tensor.device} and one {like.dtype} on {like.device}"
        )


def device_of(tensors: Sequence[Tensor]) -> torch.device:
    """The library takes all addresses of a call for one kind of memory."""
    found = {tensor.device for tensor in tensors}
    if len(found) != 1:
        raise ValueError(f"a coalesced call needs some tensors, all on one device, but they are on {sorted(map(str, found))}")
    return found.pop()


class Call:
    """Runs the library's calls for one of torch's."""

    __slots__ = ("_blocking", "_completer", "_device", "_error", "_handle", "_requests", "_stream", "_timeout_ms")

    def __init__(self, handle: Handle, completer: Completer, options: Any, device: torch.device) -> None:
        self._handle, self._completer, self._device = handle, completer, device
        self._stream = devices.stream_for(device)
        self._blocking = not getattr(options, "asyncOp", True)
        seconds = options.timeout.total_seconds() if hasattr(options, "timeout") else 0
        self._timeout_ms = _library.milliseconds(seconds) if seconds > 0 else 0
        self._requests: list[Request] = []
        self._error: Fault | None = None

    def run(self, name: str, inputs: object, output: Buffer | None, *arguments: Any) -> None:
        """Runs ringd_NAME(arguments...), which reads the inputs and writes the output."""
        deliver: Callable[[], None] | None = output.store if output is not None and output.stores else None
        if deliver is not None and self._stream is not None:
            deliver = functools.partial(cuda.finish, self._device, deliver)
        if self._blocking:
            self._handle.call(name, *arguments, timeout_ms=self._timeout_ms, stream=self._stream)
            if deliver is not None:
                deliver()
            return
        try:
            self._requests.append(
                self._handle.start(
                    name, *arguments, buffers=(inputs, output), deliver=deliver, timeout_ms=self._timeout_ms, stream=self._stream
                )
            )
        except Fault as fault:
            # Whether the group failed just before the call or just after it, the wait is where that shows.
            self._error = fault

    def work(self, result: Sequence[Tensor]) -> Work:
        if self._blocking:
            return _FINISHED
        return Work(list(result), self._requests, self._completer, self._device, self._error)
