"""ringd.h for ctypes. The library is loaded on first use."""

import ctypes
import functools
import os
import resource
from ctypes import POINTER, c_char, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from ringd._errors import Error, Fault, ForkError, Refusal

SUCCESS, IN_PROGRESS, INVALID, FAULT, CLOSED, FORKED = range(6)
FLOAT32, FLOAT64, FLOAT16, BFLOAT16, INT8, UINT8, INT16, INT32, INT64 = range(1, 10)
SUM, PROD, MIN, MAX, AVG, AND, OR, XOR = range(1, 9)
MEMORY_CUDA = 1
ANY_RANK = -1
UNIQUE_ID_BYTES = 512


class Sized(ctypes.Structure):
    def __init__(self, **fields: Any) -> None:
        super().__init__(struct_size=ctypes.sizeof(self), **fields)


class Options(Sized):
    _fields_ = (
        ("struct_size", c_size_t),
        ("request", c_void_p),
        ("patience_ms", c_int64),
        ("timeout_ms", c_int64),
        ("memory", c_int),
        ("stream", c_void_p),
        ("patience_us", c_int64),
        ("listed", c_int),
        ("site", c_char_p),
        ("compress", c_int),
        ("buffer_id", ctypes.c_uint32),
    )


class Config(Sized):
    _fields_ = (
        ("struct_size", c_size_t),
        ("unique_id", c_char_p),
        ("rank", c_int),
        ("size", c_int),
        ("local_size", c_int),
        ("min_ranks", c_int),
        ("timeout_ms", c_int64),
        ("start_timeout_ms", c_int64),
        ("round_once", c_int),
    )


class Identity(Sized):
    _fields_ = (
        ("struct_size", c_size_t),
        ("rank", c_int),
        ("size", c_int),
        ("local_rank", c_int),
        ("local_size", c_int),
        ("launcher", c_char * 32),
    )


class _LastError(ctypes.Structure):
    _fields_ = (
        ("status", c_int),
        ("message", c_char_p),
        ("cause", c_int),
        ("cause_name", c_char_p),
        ("ranks", POINTER(c_int)),
        ("rank_count", c_size_t),
        ("host", c_char_p),
        ("reason", c_char_p),
    )


_TYPES: dict[str, Any] = {"p": c_void_p, "i": c_int, "l": c_int64, "n": c_size_t, "s": c_char_p}
_ARGUMENTS = {
    "request_wait": "pl",
    "request_test": "p",
    "request_cancel": "p",
    "request_contributors": "ppnp",
    "request_free": "p",
    "get_identity": "p",
    "pick_device": "iisp",
    "get_unique_id": "p",
    "connect": "ppp",
    "comm_close": "p",
    "comm_rank": "pp",
    "comm_size": "pp",
    "comm_is_elastic": "pp",
    "comm_members": "ppnp",
    "comm_contributors": "ppnp",
    "comm_subgroup": "ppnlpp",
    "comm_set_timeout": "pl",
    "comm_set_label": "ps",
    "comm_abort": "ps",
    "comm_recover": "pp",
    "comm_admit": "ppnpp",
    "alloc": "pnp",
    "free": "p",
    "barrier": "pp",
    "all_reduce": "ppniipp",
    "broadcast": "pniipp",
    "reduce": "ppniiipp",
    "all_gather": "ppnipp",
    "reduce_scatter": "ppniipp",
    "gather": "ppniipp",
    "scatter": "ppniipp",
    "all_to_all": "ppnipp",
    "all_to_all_v": "ppppipp",
    "send": "pniilpp",
    "recv": "pniilppp",
    "last_error": "",
    "private_adopt_python": "s",
    "private_serve_torch": "ps",
    "private_expire": "p",
    "private_timeout_ms": "pp",
    "private_watch": "ps",
    "private_compare": "iniiilippspp",
    "private_follow": "pip",
    "private_look_at_sum": "iniiipnp",
    "private_note": "ps",
    "private_stepped": "p",
    "private_check_watch": "",
    "private_exit_if_mismatched": "",
}


def library_path() -> Path:
    """A wheel holds the library. An editable install uses the checkout's."""
    package = Path(__file__).resolve().parent
    packaged = package / "lib" / "libringd.so.1"
    if not packaged.exists() and package.parts[-3:] == ("client", "python", "ringd"):
        return package.parents[2] / "bin" / packaged.name
    return packaged


def program_path() -> Path:
    return library_path().with_name("ringd")


@functools.cache
def _check_address_space() -> None:
    """Go's runtime would end this process as the library loads."""
    limit, needed = resource.getrlimit(resource.RLIMIT_AS)[0], 1200 << 20
    if limit != resource.RLIM_INFINITY and limit - int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() < needed:
        raise Error(f"{os.uname().nodename} has run out of address space (ulimit -v is {limit >> 10} KiB): ringd needs {needed >> 10} more")


def _load(loader: type[ctypes.CDLL]) -> dict[str, Any]:
    _check_address_space()
    try:
        library = loader(os.fspath(library_path()))
    except OSError as error:
        raise Error(f"cannot load ringd's library: {error}. Install the package again; in a checkout, run make lib") from None
    functions = {name: library["ringd_" + name] for name in _ARGUMENTS}
    for name, function in functions.items():
        function.argtypes = [_TYPES[letter] for letter in _ARGUMENTS[name]]
    functions["last_error"].restype = POINTER(_LastError)
    return functions


@functools.cache
def waiting() -> dict[str, Any]:
    """The functions by name. They let other Python threads run."""
    return _load(ctypes.CDLL)


@functools.cache
def quick() -> dict[str, Any]:
    """The same, for calls that never wait. They keep the GIL, which a busy thread takes 5 ms to give back."""
    return _load(ctypes.PyDLL)


@functools.cache
def unconverted(name: str) -> Any:
    """A function of ``waiting`` whose arguments must already have their C types, except for an int."""
    return ctypes.CDLL(os.fspath(library_path()))["ringd_" + name]


def last_error() -> Exception:
    error = quick()["last_error"]().contents
    message, cause, host, reason = (text.decode(errors="replace") for text in (error.message, error.cause_name, error.host, error.reason))
    if error.status == FAULT:
        if cause == "timeout":
            message += "; if a rank is only slow, give a longer timeout or set RINGD_TIMEOUT"
        return Fault(message, cause, error.ranks[: error.rank_count], host, reason)
    return {INVALID: Refusal, FORKED: ForkError}.get(error.status, Error)(message)


def check(status: int) -> None:
    if status != SUCCESS:
        raise last_error()


def c_integer(what: str, value: int, bits: int = 32) -> int:
    """ctypes would wrap a number that does not fit."""
    if not -(1 << bits - 1) <= value < 1 << bits - 1:
        raise Refusal(f"{what} is {value}, which is out of range")
    return int(value.__index__())


def milliseconds(seconds: float | None) -> int:
    """Zero stands for None. The longest time that ringd takes is ten years."""
    if seconds is None:
        return 0
    if not seconds > 0:
        raise ValueError(f"a timeout must be above zero, not {seconds}")
    return max(1, round(min(seconds, 3650 * 86400) * 1000))


def rank_list(name: str, handle: int, capacity: int) -> list[int]:
    ranks, count = (c_int * capacity)(), c_size_t()
    check(quick()[name](handle, ranks, capacity, ctypes.byref(count)))
    return ranks[: count.value]
