"""Fits each compiled program to XLA's MPI collectives, which lack float16 and cut counts down to 32 bits.

XLA also sends its 8-bit floats as float16. The rewritten program means the same on any collectives.
"""

import math
import re
from collections.abc import Iterator

import jaxlib
from jax._src import cache_key

_NAME, _BEFORE_SCHEDULING = "ringd", 0
_KINDS = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
_INSTRUCTION = re.compile(r"\s*(?P<root>ROOT )?%(?P<name>\S+) = (?P<shape>.+?) (?P<kind>[a-z-]+)\((?P<operands>[^)]*)\)(?P<rest>.*)")
_ARRAY = re.compile(r"([a-z]+(\d*)\w*)\[([^\]]*)\](?:\{[^}]*\})?")
_REDUCER = re.compile(r"(?<=to_apply=%)[^\s,]+")
_MOST_COUNT = 2**32 - 1
# In HloModuleProto: the entry's name, the computations, and the entry's id.
_COMPUTATION_FIELDS, _WITH_LENGTH = (2, 3, 6), 2

_stock_key = cache_key.custom_hook


def is_possible() -> bool:
    return hasattr(getattr(jaxlib, "_xla", None), "register_xla_transform")


def begin() -> None:
    end()
    jaxlib._xla.register_xla_transform(_NAME, _BEFORE_SCHEDULING, _rewrite)
    # What a run without ringd has left in JAX's compilation cache has not been rewritten.
    cache_key.custom_hook = lambda: _stock_key() + _NAME


def end() -> None:
    if cache_key.custom_hook is not _stock_key:
        jaxlib._xla.clear_xla_transform(_NAME, _BEFORE_SCHEDULING)
        cache_key.custom_hook = _stock_key


def _rewrite(serialized: bytes) -> bytes | None:
    if not any(kind.encode() in serialized for kind in _KINDS):
        return None
    module = jaxlib._hlo.HloModule.from_serialized_hlo_module_proto(serialized)
    if widen(module.to_string()) is None:  # large constants are slow to print
        return None
    options = jaxlib._hlo.HloPrintOptions()
    options.print_large_constants = True
    widened = jaxlib._hlo.hlo_module_from_text(widen(module.to_string(options))).as_serialized_hlo_module_proto()
    # The text lacks some of a module's properties, such as its results' shardings.
    return _fields(serialized, are_computations=False) + _fields(widened, are_computations=True)


def _fields(module: bytes, *, are_computations: bool) -> bytes:
    """Picks fields from a protocol buffer, which jaxlib has no parser for. HloModuleProto has only numbers and fields with a length."""
    picked, end = [], 0
    while (start := end) < len(module):
        key, end = _number(module, end)
        value, end = _number(module, end)
        end += value if key & 7 == _WITH_LENGTH else 0
        if (key >> 3 in _COMPUTATION_FIELDS) == are_computations:
            picked.append(module[start:end])
    return b"".join(picked)


def _number(data: bytes, start: int) -> tuple[int, int]:
    end = next(at for at in range(start, len(data)) if data[at] < 128) + 1
    return sum((byte & 127) << 7 * place for place, byte in enumerate(data[start:end])), end


def widen(text: str) -> str | None:
    """Returns an HLO module whose float16 collectives are float32, or None if it has none."""
    lines, shapes, computations, reducers = list[str](), {}, {}, set[str]()
    has_changed = False
    for line in text.splitlines():
        if line.startswith("%"):
            computations[line[1:].split()[0]] = len(lines)
        if found := _INSTRUCTION.fullmatch(line):
            shapes[found["name"]] = found["shape"]
            if found["kind"] in _KINDS:
                _check_size(found, shapes)
            if found["kind"] in _KINDS[:3] and "f16" in (array[1] for array in _ARRAY.finditer(found["shape"])):
                line, has_changed = "\n".join(_widened(found, shapes)), True
                reducers.update(_REDUCER.findall(found["rest"]))
        lines.append(line)
    # A computation must stand before its first use, so the wide reducer goes right before the narrow one.
    for name in reducers:
        start = computations[name]
        narrow = "\n".join(lines[start : lines.index("}", start) + 1])
        lines[start] = re.sub(r"%[\w.-]+", r"\g<0>.wide", _wide(narrow)) + "\n" + lines[start]
    return "\n".join(lines) if has_changed else None


def _wide(text: str) -> str:
    return re.sub(r"\bf16\[", "f32[", text)


def _operands(collective: re.Match[str]) -> list[str]:
    return re.findall(r"%([^\s,]+)", collective["operands"])


def _widened(collective: re.Match[str], shapes: dict[str, str]) -> Iterator[str]:
    """The result keeps the collective's name and shape. A collective that XLA has combined has a tuple of results."""
    name, shape, root, operands = collective["name"], collective["shape"], collective["root"] or "", _operands(collective)
    for i, operand in enumerate(operands):
        yield f"%{name}.in{i} = {_wide(shapes[operand])} convert(%{operand})"
    inputs, rest = ", ".join(f"%{name}.in{i}" for i in range(len(operands))), _REDUCER.sub(r"\g<0>.wide", collective["rest"])
    yield f"%{name}.wide = {_wide(shape)} {collective['kind']}({inputs}){rest}"
    if not shape.startswith("("):
        yield f"{root}%{name} = {shape} convert(%{name}.wide)"
        return
    for i, array in enumerate(_ARRAY.finditer(shape)):
        yield f"%{name}.part{i} = {_wide(array[0])} get-tuple-element(%{name}.wide), index={i}"
        yield f"%{name}.out{i} = {array[0]} convert(%{name}.part{i})"
    yield f"{root}%{name} = {shape} tuple({', '.join(f'%{name}.out{i}' for i in range(len(operands)))})"


def _check_size(collective: re.Match[str], shapes: dict[str, str]) -> None:
    """XLA counts one rank's piece: in elements, or in bytes where it sends and receives."""
    kind = collective["kind"]
    pieces = collective["shape"] if kind == "reduce-scatter" else " ".join(shapes[operand] for operand in _operands(collective))
    for array in _ARRAY.finditer(pieces):
        count = math.prod(map(int, re.findall(r"\d+", array[3]))) * (1 if kind in _KINDS[:3] else max(int(array[2] or 8) // 8, 1))
        if count > _MOST_COUNT:
            raise ValueError(f"ringd: XLA cannot pass on an {kind} of {array[0]}: split the array, or run without --replace-backend")
