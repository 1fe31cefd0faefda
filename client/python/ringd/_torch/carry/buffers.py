"""Turns tensors into the library's buffers."""

import bisect
import ctypes
import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from ringd._elements import Element, element
from ringd._errors import Refusal
from ringd._torch.carry import devices


@functools.cache
def element_of(dtype: torch.dtype) -> Element:
    name = str(dtype).removeprefix("torch.")
    if name.startswith(("qint", "quint")):
        raise Refusal(f"ringd cannot send a quantized tensor ({dtype}), whose scale is not in its data; send int_repr()")
    return element(name, dtype.itemsize)


class Buffer:
    """A dense tensor. If it stands in for another, ``store`` copies it there once the library has written it."""

    __slots__ = ("address", "count", "dtype", "element", "original", "tensor")

    def __init__(self, tensor: Tensor, original: Tensor | None = None) -> None:
        self.tensor, self.original = tensor, original
        self.element = element_of(tensor.dtype)
        self.address, self.count, self.dtype = tensor.data_ptr(), tensor.numel() * self.element.parts, self.element.dtype
        if self.count and not self.address:
            raise Refusal(f"this {type(tensor).__name__} has no memory of its own; pass a plain tensor")

    def store(self) -> None:
        if self.original is not None:
            devices.copy(self.original, self.tensor)


def _check_layout(tensor: Tensor) -> None:
    if tensor.layout is not torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else tensor.layout
        raise Refusal(f"ringd takes no {kind} tensor here; make it dense. Only all_reduce takes sparse COO tensors")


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
        raise Refusal("an expanded tensor cannot take a result, since its elements share memory; clone() it")
    return Buffer(_gathered(tensor) if read else torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device), tensor)


def apart(inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> list[Buffer]:
    """Copies those inputs that share memory with an output."""
    spans = sorted((output.address, output.address + output.tensor.nbytes) for output in outputs if output.count)
    ends = list(itertools.accumulate((end for _, end in spans), max, initial=0))

    def is_shared(data: Buffer) -> bool:
        return data.count > 0 and ends[bisect.bisect_left(spans, (data.address + data.tensor.nbytes,))] > data.address

    return [Buffer(data.tensor.detach().clone()) if is_shared(data) else data for data in inputs]


def addresses(buffers: Sequence[Buffer]) -> "ctypes.Array[ctypes.c_void_p]":
    return (ctypes.c_void_p * len(buffers))(*[buffer.address for buffer in buffers])


def check_alike(tensor: Tensor, like: Tensor) -> None:
    if tensor.dtype != like.dtype or tensor.device != like.device:
        raise Refusal(f"a call's tensors must be alike, but one is {tensor.dtype} on {tensor.device} and one {like.dtype} on {like.device}")


def device_of(tensors: Sequence[Tensor]) -> torch.device:
    """The library takes all addresses of a call for one kind of memory."""
    found = {tensor.device for tensor in tensors}
    if len(found) != 1:
        raise Refusal(f"a coalesced call needs some tensors, all on one device, but they are on {sorted(map(str, found))}")
    return found.pop()
