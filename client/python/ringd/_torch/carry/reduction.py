"""torch's reductions as the library names them."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from ringd._errors import Refusal
from ringd._torch.carry.buffers import Buffer

# A ReduceOp hashes to the number of its kind, which is the quickest way to read that.
_NAMES = {
    hash(ReduceOp.SUM): "sum",
    hash(ReduceOp.PRODUCT): "prod",
    hash(ReduceOp.MIN): "min",
    hash(ReduceOp.MAX): "max",
    hash(ReduceOp.AVG): "avg",
    hash(ReduceOp.BAND): "and",
    hash(ReduceOp.BOR): "or",
    hash(ReduceOp.BXOR): "xor",
}
KINDS = {name: kind for kind, name in _NAMES.items()}
_LOCAL = {"sum": "add", "prod": "mul", "min": "minimum", "max": "maximum", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"}
_PREMUL_SUM = hash(ReduceOp.RedOpType.PREMUL_SUM)  # type: ignore[attr-defined]


class Reduction:
    """torch's own methods also take an op, or nothing, in place of the options."""

    __slots__ = ("factor", "name")

    def __init__(self, options: Any) -> None:
        op: Any = ReduceOp.SUM if options is None else getattr(options, "reduceOp", options)
        self.factor: float | Tensor | None = None
        if (kind := hash(op)) == _PREMUL_SUM:
            self.name, self.factor = "sum", op.__getstate__()[1]
        elif kind in _NAMES:
            self.name = _NAMES[kind]
        else:
            raise Refusal(f"ringd has no reduction {getattr(op, 'op', op)}")

    def code(self, data: Buffer) -> int:
        return data.element.op(self.name)

    def over(self, tensors: Sequence[Tensor]) -> Tensor:
        """Reduces two or more of this rank's own."""
        if self.name not in _LOCAL or self.factor is not None:
            raise Refusal("AVG and PREMUL_SUM take one tensor per rank")
        return functools.reduce(getattr(torch, _LOCAL[self.name]), (tensor.detach() for tensor in tensors))

    def input(self, data: Buffer) -> Buffer:
        """PREMUL_SUM scales a copy, so that a call which fails has written nothing."""
        if self.factor is None:
            return data
        tensor = data.tensor.detach()
        if not (tensor.is_floating_point() or tensor.is_complex()):
            raise Refusal(f"ringd cannot reduce {tensor.dtype} with PREMUL_SUM; it needs a floating-point type")
        factor = self.factor.detach().to(tensor.device).reshape(()) if isinstance(self.factor, Tensor) else self.factor
        return Buffer((tensor * factor).to(tensor.dtype))
