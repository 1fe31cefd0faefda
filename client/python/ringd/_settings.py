"""The settings that this package acts on itself."""

import os

from ringd import _log


def is_on(variable: str) -> bool:
    """Takes the spellings that the library does, which refuses any other when a group starts."""
    text = os.environ.get(variable, "")
    if text not in ("", "0", "f", "F", "false", "False", "FALSE", "1", "t", "T", "true", "True", "TRUE"):
        _log.write("warn", f"{variable}={text[:40]!r} is neither 1 nor 0, so it counts as 0")
    return text in ("1", "t", "T", "true", "True", "TRUE")


def compares_before() -> bool:
    return os.environ.get("RINGD_WATCH_COMPARE") == "before"


def compression() -> str | None:
    """The library refuses any other format when a group starts."""
    form = os.environ.get("RINGD_COMPRESS")
    return form if form in ("bf16", "int8") else None


def is_elastic() -> bool:
    return os.environ.get("RINGD_MIN_RANKS", "").strip("0 ") != ""
