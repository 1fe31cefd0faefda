"""What the ranks must agree on about each of torch's operators."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringd import _library
from ringd._elements import OPS, element
from ringd._torch import private
from ringd._torch.carry import reduction

# As in client/c/bridge.h.
_ALL_REDUCE, _BARRIER, _BROADCAST, _REDUCE, _ALL_GATHER, _REDUCE_SCATTER, _ALL_TO_ALL, _, _GATHER, _SCATTER, SEND, RECEIVE = range(12)
# As in client/internal/mail: which sends a receive takes.
SAME_BYTES, FEWER_BYTES = 1, 2
_OPS = {kind: OPS[name] for name, kind in reduction.KINDS.items()}
_SHOWS_OP = torch.__version__ >= "2.10"


class Signature(NamedTuple):
    """The arguments of the library's comparison."""

    kind: int
    elements: int = 0
    dtype: int = 0
    op: int = _library.SUM
    root: int = 0
    tag: int = 0
    fit: int = 0
    sent: Any = None
    taken: Any = None


def first(data: Any) -> Tensor:
    while not isinstance(data, Tensor):
        data = data[0]
    return data


def summed_memory(signature: Signature, tensor: Tensor) -> tuple[int, int] | None:
    """The address and the bytes of a sum's input, if the library can read them without waiting for a GPU."""
    is_sum = _SHOWS_OP and signature.kind in (_ALL_REDUCE, _REDUCE, _REDUCE_SCATTER) and signature.op in (_library.SUM, OPS["avg"])
    is_plain = type(tensor) is Tensor and tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested
    if is_sum and is_plain and tensor.is_contiguous() and (address := tensor.data_ptr()):
        return address, tensor.nbytes
    return None


def _total(data: Any) -> int:
    return data.numel() if isinstance(data, Tensor) else sum(map(_total, data))


def _of(kind: int, data: Any, elements: int, op: Any = None, root: int = 0, tag: int = 0) -> Signature:
    if not elements and kind < SEND:
        return Signature(kind, 0, _library.UINT8, root=root)  # with no data, neither type nor op matters
    dtype = first(data).dtype
    found = element(str(dtype).removeprefix("torch."), dtype.itemsize)
    code = _OPS.get(op.op(), _library.SUM) if op is not None and _SHOWS_OP else _library.SUM
    return Signature(kind, elements * found.parts, found.dtype, code, root, tag)


def _splits(data: Any, rows: Sequence[int], size: int, parts: int) -> Any:
    """The elements for each rank. A list of another length is the backend's to refuse."""
    if not isinstance(data, Tensor):
        counts = [tensor.numel() for tensor in data]
    elif rows:
        counts = [row * data.shape[1:].numel() for row in rows]
    else:
        counts = [data.numel() // size] * size
    return (ctypes.c_size_t * size)(*[count * parts for count in counts[:size]])


def _all_to_all(size: int, output: Any, input: Any, output_rows: Sequence[int] = (), input_rows: Sequence[int] = ()) -> Signature:
    one = _of(_ALL_TO_ALL, input, 1)
    return one._replace(
        elements=0, sent=_splits(input, input_rows, size, one.elements), taken=_splits(output, output_rows, size, one.elements)
    )


def _all_gather(size: int, a: Any) -> Signature:
    """The pieces may be uneven, and only their sum is the same on all ranks."""
    return _of(_ALL_GATHER, a[1], _total(a[0]) // size)


def _reduce_scatter(size: int, a: Any) -> Signature:
    return _of(_REDUCE_SCATTER, a[0], _total(a[1]) // size, a[3])


# For each operator of c10d: which argument is the group, and the signature from the group's size and all arguments.
# The argument before the group always has a tensor of this rank's, except in a scatter.
OPERATORS: dict[str, tuple[int, Callable[[int, Any], Signature]]] = {
    "allreduce_": (1, lambda _, a: _of(_ALL_REDUCE, a[0], a[0][0].numel(), a[2])),
    "allreduce_coalesced_": (1, lambda _, a: _of(_ALL_REDUCE, a[0], _total(a[0]), a[2])),
    "barrier": (1, lambda _, a: Signature(_BARRIER)),
    "broadcast_": (1, lambda _, a: _of(_BROADCAST, a[0], a[0][0].numel(), root=a[2])),
    "reduce_": (1, lambda _, a: _of(_REDUCE, a[0], a[0][0].numel(), a[2], a[3])),
    "allgather_": (2, _all_gather),
    private.ALL_GATHER_OPERATOR: (2, _all_gather),
    "allgather_coalesced_": (2, _all_gather),
    "allgather_into_tensor_coalesced_": (2, _all_gather),
    "reduce_scatter_": (2, _reduce_scatter),
    private.REDUCE_SCATTER_OPERATOR: (2, _reduce_scatter),
    "reduce_scatter_tensor_coalesced_": (2, _reduce_scatter),
    "gather_": (2, lambda _, a: _of(_GATHER, a[1], _total(a[1]), root=a[3])),
    "gather_into_tensor_": (2, lambda _, a: _of(_GATHER, a[1], _total(a[1]), root=a[3])),
    "scatter_": (2, lambda _, a: _of(_SCATTER, a[0], _total(a[0]), root=a[3])),
    "alltoall_": (2, lambda size, a: _all_to_all(size, a[0], a[1])),
    "alltoall_base_": (2, lambda size, a: _all_to_all(size, a[0], a[1], a[3], a[4])),
    "send": (1, lambda _, a: _of(SEND, a[0], _total(a[0]), root=a[2], tag=a[3])),
    "recv_": (1, lambda _, a: _of(RECEIVE, a[0], _total(a[0]), root=a[2], tag=a[3])),
    "recv_any_source_": (1, lambda _, a: _of(RECEIVE, a[0], _total(a[0]), root=_library.ANY_RANK, tag=a[2])),
}
OPERATORS = {name: described for name, described in OPERATORS.items() if hasattr(torch.ops.c10d, name)}
