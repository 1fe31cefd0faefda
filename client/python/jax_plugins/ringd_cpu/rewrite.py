"""Has each program that JAX compiles pass through hlo.py."""

import jaxlib
from jax._src import cache_key

from . import hlo

_NAME, _BEFORE_SCHEDULING = "ringd", 0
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
    if not any(kind.encode() in serialized for kind in hlo.KINDS):
        return None
    module = jaxlib._hlo.HloModule.from_serialized_hlo_module_proto(serialized)
    if hlo.fit(module.to_string()) is None:  # large constants are slow to print
        return None
    options = jaxlib._hlo.HloPrintOptions()
    options.print_large_constants = True
    fitted = jaxlib._hlo.hlo_module_from_text(hlo.fit(module.to_string(options))).as_serialized_hlo_module_proto()
    # The text lacks some of a module's properties, such as its results' shardings.
    return _fields(serialized, are_computations=False) + _fields(fitted, are_computations=True)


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
