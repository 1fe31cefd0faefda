"""Fits the text of an HLO module to XLA's MPI collectives, which lack float16 and cut counts down to 32 bits.

XLA also sends its 8-bit floats as float16. The new module means the same on any collectives.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

# XLA counts one rank's piece: in elements for these, and in bytes for those that it makes of sends and receives.
_TYPED = ("all-reduce", "all-gather", "reduce-scatter")
KINDS = (*_TYPED, "all-to-all", "collective-permute")
_MOST_COUNT = 2**32 - 1

_INSTRUCTION = re.compile(r"\s*(ROOT )?%(\S+) = (.+?) ([a-z][a-z0-9-]*)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"([a-z]+(\d*)\w*)\[([^\]]*)\](?:\{[^}]*\})?")
_REDUCER = re.compile(r"(?<=to_apply=%)[^\s,]+")
_DIMENSION = re.compile(r"(?<=, dimensions=\{)\d+")


@dataclass
class _Collective:
    """Its operands and results are pairs. An all-to-all has several, and so has a collective that XLA has combined."""

    root: str
    name: str
    shape: str
    kind: str
    operands: list[str]
    operand_shapes: list[str]
    attributes: str

    @property
    def result_shapes(self) -> list[str]:
        return [array[0] for array in _ARRAY.finditer(self.shape)]

    def again(self, name: str, operands: list[str], shapes: list[str], attributes: str) -> Iterator[str]:
        """Makes such a collective of other operands. Its results are name.0, name.1 and so on."""
        call = f"{self.kind}({_listed(operands)}){attributes}"
        if not self.shape.startswith("("):
            yield f"%{name}.0 = {shapes[0]} {call}"
            return
        yield f"%{name} = ({', '.join(shapes)}) {call}"
        for i, shape in enumerate(shapes):
            yield f"%{name}.{i} = {shape} get-tuple-element(%{name}), index={i}"

    def from_results(self, results: list[str]) -> Iterator[str]:
        """Gives some operations this collective's name and shape."""
        if not self.shape.startswith("("):
            yield f"{self.root}%{self.name} = {self.shape} {results[0]}"
            return
        names = [f"{self.name}.result{i}" for i in range(len(results))]
        for name, shape, result in zip(names, self.result_shapes, results, strict=True):
            yield f"%{name} = {shape} {result}"
        yield f"{self.root}%{self.name} = {self.shape} tuple({_listed(names)})"


def fit(text: str) -> str | None:
    """Returns None for a module that fits as it is."""
    fitted = _with_wide_reducers(_replace(_replace(text, _split), _widen))
    return None if fitted == text else fitted


def _replace(text: str, replacement: Callable[[_Collective], Iterator[str]]) -> str:
    """A collective stays if its replacement has no lines."""
    lines, shapes = [], {}
    for line in text.split("\n"):
        if found := _INSTRUCTION.fullmatch(line):
            root, name, shape, kind, listed, attributes = found.groups("")
            shapes[name] = shape
            if kind in KINDS:
                operands = re.findall(r"%([^\s,]+)", listed)
                collective = _Collective(root, name, shape, kind, operands, [shapes[x] for x in operands], attributes)
                line = "\n".join(replacement(collective)) or line
        lines.append(line)
    return "\n".join(lines)


def _listed(names: list[str]) -> str:
    return ", ".join(f"%{name}" for name in names)


def _widen(c: _Collective) -> Iterator[str]:
    if c.kind not in _TYPED or _wide(c.shape) == c.shape:
        return
    inputs = [f"{c.name}.in{i}" for i in range(len(c.operands))]
    for name, operand, shape in zip(inputs, c.operands, c.operand_shapes, strict=True):
        yield f"%{name} = {_wide(shape)} convert(%{operand})"
    yield from c.again(f"{c.name}.wide", inputs, list(map(_wide, c.result_shapes)), _REDUCER.sub(r"\g<0>.wide", c.attributes))
    yield from c.from_results([f"convert(%{c.name}.wide.{i})" for i in range(len(inputs))])


def _wide(text: str) -> str:
    return re.sub(r"\bf16\[", "f32[", text)


def _with_wide_reducers(text: str) -> str:
    """A computation must stand before its first use, so a wide reducer goes right before its narrow one."""
    wanted = set(_REDUCER.findall(text))

    def both(narrow: re.Match[str]) -> str:
        wide = re.sub(r"%[\w.-]+", r"\g<0>.wide", _wide(narrow[0])) if f"{narrow[1]}.wide" in wanted else ""
        return wide + narrow[0]

    return re.sub(r"(?m)^%(\S+) .*\n(?:[^}].*\n)*\}\n", both, text)


@dataclass
class _Rows:
    """An array as it lies in memory. A gather's result and a scatter's operand have a row for each rank, and other arrays one row."""

    type: str
    bytes: int
    rows: int
    columns: int

    @classmethod
    def of(cls, shape: str, other_side: str) -> "_Rows":
        (element, bits, sizes), (_, _, other_sizes) = _ARRAY.findall(shape + other_side)
        own, others = (math.prod(map(int, re.findall(r"\d+", listed))) for listed in (sizes, other_sizes))
        columns = min(own, others)
        return cls(element, max(int(bits or 8) // 8, 1), own // columns if columns else 1, columns)

    def span(self, piece: int = 0, pieces: int = 1) -> range:
        return range(self.columns * piece // pieces, self.columns * (piece + 1) // pieces)

    def shape(self, piece: int = 0, pieces: int = 1) -> str:
        return f"{self.type}[{self.rows},{len(self.span(piece, pieces))}]{{1,0}}"


def _split(c: _Collective) -> Iterator[str]:
    """Each piece has some columns of every operand. XLA plans its memory on no result being written before all operands are ready."""
    ins = list(map(_Rows.of, c.operand_shapes, c.result_shapes))
    outs = list(map(_Rows.of, c.result_shapes, c.operand_shapes))
    pieces = max(math.ceil(x.columns / (_MOST_COUNT // (1 if c.kind in _TYPED else x.bytes))) for x in ins)
    if pieces <= 1:
        return
    for i, x in enumerate(ins):
        yield f"%{c.name}.flat{i} = {x.shape()} bitcast(%{c.operands[i]})"
    for piece in range(pieces):
        slices = [f"{c.name}.slice{piece}.{i}" for i in range(len(ins))]
        for i, x in enumerate(ins):
            span = x.span(piece, pieces)
            yield f"%{slices[i]} = {x.shape(piece, pieces)} slice(%{c.name}.flat{i}), slice={{[0:{x.rows}], [{span.start}:{span.stop}]}}"
        yield from c.again(f"{c.name}.piece{piece}", slices, [x.shape(piece, pieces) for x in outs], _DIMENSION.sub("0", c.attributes))
    for i, x in enumerate(outs):
        parts = _listed([f"{c.name}.piece{piece}.{i}" for piece in range(pieces)])
        yield f"%{c.name}.joined{i} = {x.shape()} concatenate({parts}), dimensions={{1}}"
    yield from c.from_results([f"bitcast(%{c.name}.joined{i})" for i in range(len(outs))])
