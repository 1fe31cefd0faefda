"""Carries an exception to other ranks as JSON. Nothing is unpickled or imported on their side."""

import json
import os
import socket
import sys
import traceback
from typing import Any

from ringd._errors import Fault, RemoteError

REGROUP_REASON = "left a scope with an exception"

_MAX_TEXT = 4096
# JSON spells a character in at most 12 bytes, and a description has a dozen texts.
MAX_BYTES = 1 << 20
_PLAIN = (str, int, float, bool, type(None))


def _chain(error: BaseException | None) -> list[BaseException]:
    chain: list[BaseException] = []
    while error is not None and not any(error is seen for seen in chain):
        chain.append(error)
        error = error.__cause__
    return chain


def _is_echo(error: Exception) -> bool:
    """Says whether a rank only failed because another one left the scope."""
    for link in _chain(error):
        if isinstance(link, Fault):
            return link.cause == "regroup" or link.reason == REGROUP_REASON
        # torch turns the error of a future into text.
        text = _text(link)
        if isinstance(link, RuntimeError) and "Fault: " in text and ("began to recover" in text or REGROUP_REASON in text):
            return True
    return False


def is_loss(error: Exception) -> bool:
    return isinstance(error, Fault) and error.cause in ("rank-lost", "node-lost", "aborted", "canceled")


def _text(error: BaseException) -> str:
    try:
        return str(error)[:_MAX_TEXT]
    except Exception:
        return "(its str() failed)"


def _arguments(error: Exception) -> list[Any]:
    if type(error) is Fault:
        return [_text(error), error.cause, error.ranks[:_MAX_TEXT], error.host, error.reason]
    arguments = list(error.args)
    if isinstance(error, OSError) and error.filename is not None:
        arguments.append(error.filename)
    try:
        if all(type(argument) in _PLAIN for argument in arguments) and len(json.dumps(arguments)) <= _MAX_TEXT:
            return arguments
    except ValueError:  # an integer too long to print
        pass
    return [_text(error)]


def describe(error: Exception, rank: int) -> bytes:
    if _is_echo(error):
        return b"null"
    return json.dumps(
        {
            "rank": rank,
            "host": os.environ.get("RINGD_NODE_NAME") or socket.gethostname(),
            "module": type(error).__module__[:_MAX_TEXT],
            "name": type(error).__qualname__[:_MAX_TEXT],
            "is_fault": isinstance(error, Fault),
            "arguments": _arguments(error),
            "text": _text(error),
            "traceback": "".join(traceback.format_exception(error))[-_MAX_TEXT:],
        }
    ).encode()


def choose(own: Exception, descriptions: list[bytes]) -> Exception | None:
    """Picks the lowest rank's exception, and a fault only for want of another. None means: keep your own."""
    raised = [found for found in map(json.loads, descriptions) if found is not None]
    if not raised or not _is_echo(own):
        return None
    return _rebuild(min(raised, key=lambda found: found["is_fault"]))


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() or character == "\n" else "?" for character in text)


def _rebuild(found: dict[str, Any]) -> Exception:
    type_name = f"{found['module']}.{found['name']}".removeprefix("builtins.")
    message = f"rank {found['rank']} ({found['host']}) raised {type_name}: {found['text']}\n\n{found['traceback']}"
    remote = RemoteError(_printable(message), found["rank"], found["host"], type_name, found["traceback"])
    kind: object = sys.modules.get(found["module"])
    for part in found["name"].split("."):
        kind = getattr(kind, "__dict__", {}).get(part)
    if not (isinstance(kind, type) and issubclass(kind, Exception)):
        return remote
    # A constructor need not take what it passes on as args.
    for make in (kind, lambda *arguments: kind.__new__(kind, *arguments)):
        try:
            error = make(*found["arguments"])
            if make is kind and str(error)[:_MAX_TEXT] != found["text"] and list(error.args) != found["arguments"]:
                continue
            str(error)
        except Exception:
            continue
        error.__cause__ = remote
        return error
    return remote
