"""Lines for standard error, at the level and in the format of the library's own."""

import contextlib
import datetime
import json
import os
import sys

_LEVELS = ("debug", "info", "warn", "error")


def write(level: str, message: str, *, shown_by_default: bool = False) -> None:
    least = os.environ.get("RINGD_LOG_LEVEL")
    if _LEVELS.index("warn" if shown_by_default else level) < _LEVELS.index(least if least in _LEVELS else "warn"):
        return
    now = datetime.datetime.now().astimezone().isoformat(timespec="milliseconds")
    line = f"time={now} level={level.upper()} msg={json.dumps(message)}"
    if os.environ.get("RINGD_LOG_FORMAT") == "json":
        line = json.dumps({"time": now, "level": level.upper(), "msg": message})
    with contextlib.suppress(OSError):  # there is nowhere else to say it
        sys.stderr.write(line + "\n")


def flush_stdout() -> None:
    """Comes before the library may end the process, since it cannot empty Python's buffers."""
    with contextlib.suppress(OSError, ValueError, AttributeError):  # the program has closed or replaced the stream
        sys.stdout.flush()
