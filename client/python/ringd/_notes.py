"""Describes an exception that ends this rank, and tells ``ringd run --spares`` of it and of how far the rank has come, with no library."""

import atexit
import contextlib
import functools
import json
import os
import re
import socket
import sys
import threading
import traceback
from collections.abc import Iterator
from types import TracebackType
from typing import Any

from ringd._errors import Error

_SOCKET = os.environ.get("RINGD_TASK_NOTES", "")
_WITHIN_SECONDS = 2
_MOST_MODULES, _MOST_CHARACTERS, _MOST_COUNTERS = 8000, 300, 4
_COUNTER = re.compile(r"(\w*_)?(step|epoch|iter|iteration|batch_idx)|it?")
_FROM_BACKEND = re.compile(r"\b(gloo|NCCL|c10d)\b|ncclRemoteError|Connection (closed|reset) by peer|MPI error: ringd")
_LIBRARY_FOLDERS = (os.path.dirname(os.__file__) + os.sep, os.path.dirname(__file__) + os.sep, "<frozen ")


def _send(**note: Any) -> None:
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as link:  # the log then only says less
        link.settimeout(_WITHIN_SECONDS)
        link.connect("\0" + _SOCKET)
        link.sendall(json.dumps({"mark": os.environ.get("RINGD_TASK_MARK"), **note}).encode())
        link.recv(1)  # it closes once the note has been taken


def _module_files() -> list[str]:
    """Asking a module in the usual way could make it load something."""
    if os.environ.get("RINGD_TASK_RANK") != "0":
        return []
    names = [object.__getattribute__(module, "__dict__") for module in list(sys.modules.values()) if issubclass(type(module), type(sys))]
    return [path for each in names[:_MOST_MODULES] for key in ("__file__", "__cached__") if isinstance(path := each.get(key), str)]


def arrived() -> None:
    """Is called as the rank begins to make its group."""
    if _SOCKET:
        _send(arrived=True, modules=_module_files())


def follow_optimizers() -> None:
    """A first step shows that the program has resumed from its checkpoint."""
    if not _SOCKET:
        return
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    tell = functools.cache(lambda: _send(stepped=True, modules=_module_files()))

    def after_step(*_: Any) -> None:
        if not torch.compiler.is_compiling():
            tell()

    register_optimizer_step_post_hook(after_step)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _is_from_peers(error: BaseException) -> bool:
    is_torchs = type(error).__module__.startswith("torch") and type(error).__name__.startswith("Dist")
    return (
        is_torchs or isinstance(error, Error) or (isinstance(error, RuntimeError | ValueError) and bool(_FROM_BACKEND.search(str(error))))
    )


def _is_library(path: str) -> bool:
    return path.startswith(_LIBRARY_FOLDERS) or "/site-packages/" in path or "/dist-packages/" in path


def _describe(error: BaseException) -> dict[str, Any]:
    frames = list(traceback.walk_tb(error.__traceback__))
    sites, text = [(frame.f_code.co_filename, str(line)) for frame, line in frames], str(error).strip()
    if "Original Traceback (most recent call last):" in text:  # torch passes a worker's exception on as text
        sites += re.findall(r'^ *File "(.*)", line (\d+)', text, re.MULTILINE)
        text = text.rpartition("\n")[2].removeprefix(f"{type(error).__name__}: ")
    own = [site for site in sites if not _is_library(site[0])] or sites
    numbers = {name: value for frame, _ in frames for name, value in frame.f_locals.items() if type(value) is int}
    counters = [f"{name}={value}" for name, value in numbers.items() if _COUNTER.fullmatch(name)]
    return {
        "type": type(error).__name__,
        "message": text.partition("\n")[0][:_MOST_CHARACTERS],
        "site": ":".join(own[-1]) if own else "",
        "counters": ", ".join(counters[:_MOST_COUNTERS]),
        "from_peers": any(map(_is_from_peers, _chain(error))),
    }


def ending_exception() -> dict[str, Any]:
    """Describes the program's own exception with which a group is being closed, if there is one."""
    handled = sys.exc_info()[1]
    with contextlib.suppress(Exception):  # describing it runs the program's own code
        if (
            isinstance(error := handled or getattr(sys, "last_value", None), Exception)
            and not (described := _describe(error))["from_peers"]
        ):
            return {"exception": described, "is_uncaught": handled is None}
    return {}


def _report(error: BaseException | None) -> None:
    if isinstance(error, Exception):
        with contextlib.suppress(Exception):  # describing it runs the program's own code
            has_no_threads = all(thread.daemon or thread is threading.main_thread() for thread in threading.enumerate())
            _send(exception=_describe(error), has_no_threads=has_no_threads)


def follow_exceptions() -> None:
    if not _SOCKET:
        return
    stock = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        _report(error)
        stock(kind, error, frames)

    sys.excepthook = hook
    # This serves a program that replaces the hook. It may come too late, since the group closes first and fails the other ranks.
    atexit.register(lambda: _report(getattr(sys, "last_value", None)))
