"""How NumPy's and torch's element types travel. Both name them alike."""

import functools
from typing import NamedTuple

from ringd import _library as lib
from ringd._errors import Refusal

OPS = {"sum": lib.SUM, "prod": lib.PROD, "min": lib.MIN, "max": lib.MAX, "avg": lib.AVG, "and": lib.AND, "or": lib.OR, "xor": lib.XOR}


class Element(NamedTuple):
    """An element is ``parts`` of the library's ``dtype``. ``ops`` holds the reductions that it allows."""

    name: str
    dtype: int
    parts: int
    ops: dict[str, int]

    def op(self, name: str) -> int:
        if name in self.ops:
            return self.ops[name]
        if name not in OPS:
            raise Refusal(f"ringd has no reduction {name!r}; it has {', '.join(OPS)}")
        allowed = f"it allows {', '.join(self.ops)}" if self.ops else "convert it to another type first"
        raise Refusal(f"ringd cannot reduce {self.name} with {name}; {allowed}")


def _only(*names: str) -> dict[str, int]:
    return {name: OPS[name] for name in names}


_FLOAT = _only("sum", "prod", "min", "max", "avg")
_COMPLEX = _only("sum", "avg")
# These give the same bits with and without a sign.
_UNSIGNED = _only("sum", "prod", "and", "or", "xor")
_BOOL = {"sum": lib.MAX, "prod": lib.MIN, **_only("min", "max", "and", "or", "xor")}

_KNOWN = {
    "float32": (lib.FLOAT32, 1, _FLOAT),
    "float64": (lib.FLOAT64, 1, _FLOAT),
    "float16": (lib.FLOAT16, 1, _FLOAT),
    "bfloat16": (lib.BFLOAT16, 1, _FLOAT),
    "int8": (lib.INT8, 1, OPS),
    "uint8": (lib.UINT8, 1, OPS),
    "int16": (lib.INT16, 1, OPS),
    "int32": (lib.INT32, 1, OPS),
    "int64": (lib.INT64, 1, OPS),
    "uint16": (lib.INT16, 1, _UNSIGNED),
    "uint32": (lib.INT32, 1, _UNSIGNED),
    "uint64": (lib.INT64, 1, _UNSIGNED),
    "bool": (lib.UINT8, 1, _BOOL),
    "complex32": (lib.FLOAT16, 2, _COMPLEX),
    "complex64": (lib.FLOAT32, 2, _COMPLEX),
    "complex128": (lib.FLOAT64, 2, _COMPLEX),
}


@functools.cache
def element(name: str, size: int) -> Element:
    """Any other type can be moved, as bytes, but not reduced."""
    return Element(name, *_KNOWN.get(name, (lib.UINT8, size, {})))
