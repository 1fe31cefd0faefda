"""The variables that ringd has given a program, which yield to a library that sets them itself.

A library reads them when it chooses, and tells nobody. So os.environ takes a class that sees who asks.
"""

import json
import os
import sys
from collections.abc import Callable, Mapping

from ringd._torch.start import children

# ringd run writes it too.
_RECORD = "RINGD_TASK_SUPPLIED"
MASTER = ("MASTER_ADDR", "MASTER_PORT")
RANKS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
# From the variables, these decide that their process is one of many.
_FRAMEWORKS = ("accelerate", "deepspeed", "lightning", "lightning_fabric", "pytorch_lightning", "transformers")

_values: dict[str, str] = {}
_inherited: set[str] = set()
_Stock = type(os.environ)


class _Later:
    """``find`` supplies what only a meeting of all ranks can tell."""

    find: Callable[[], None] | None = None
    pid = 0


def supply(**values: object) -> None:
    """Sets those that are unset."""
    for name, value in values.items():
        if value is not None and not peek(name):
            os.environ[name] = str(value)
            _values[name] = str(value)
    _record()


def supply_when_asked(find: Callable[[], None] | None) -> None:
    _Later.find, _Later.pid = find, os.getpid()
    _record()


def withdraw(*names: str) -> None:
    for name in names:
        if is_ours(name):
            del os.environ[name]
        _values.pop(name, None)
    _record()


def peek(name: str) -> str:
    """Reads a variable, and sets nothing off."""
    return os.fsdecode(os.environb.get(name.encode(), b""))


def is_ours(name: str) -> bool:
    return name in _values and peek(name) == _values[name]


def inherit() -> None:
    """Takes over a parent's record, inside ``import torch``. If a launcher has changed any variable since, all are the launcher's."""
    if not peek(_RECORD):
        return
    recorded = json.loads(peek(_RECORD))
    if all(peek(name) == value for name, value in recorded.items()) and not peek("TORCHELASTIC_RUN_ID"):
        _values.update(recorded)
        _inherited.update(recorded)
    # A loader's worker may share out its data by RANK. Another program would take itself for a rank.
    if children.is_child() and not children.is_worker():
        withdraw(*(_values.keys() - MASTER))
    _record()


def _record() -> None:
    if _values:
        os.environb[_RECORD.encode()] = json.dumps(_values).encode()
    else:
        os.environb.pop(_RECORD.encode(), None)
    if type(os.environ) in (_Stock, _Environ):
        os.environ.__class__ = _Environ if _values or _Later.find else _Stock


def _asker() -> str:
    """Names the module that asks for one variable. Code that copies them all has none, since no variable may vanish under it."""
    frame = sys._getframe(2)
    if frame.f_code not in (Mapping.get.__code__, Mapping.__contains__.__code__):
        return ""
    while frame.f_back is not None and frame.f_globals.get("__name__") in ("os", "collections.abc"):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))


def _yield_to(asker: str, name: str) -> None:
    if asker == "submitit.helpers":
        # Its helper refuses to export a variable that is set.
        withdraw(*RANKS, *MASTER)
    elif asker.endswith(".plugins.environments.lightning") and name == "LOCAL_RANK" and peek("LOCAL_WORLD_SIZE") == "1":
        # Lightning starts the other ranks of a node only if this is unset.
        withdraw(*RANKS)
    elif asker.partition(".")[0] in _FRAMEWORKS and children.is_child():
        withdraw(*(_values.keys() - MASTER))


class _Environ(_Stock):  # type: ignore[valid-type, misc]
    def __getitem__(self, name: str) -> str:
        if name in _values:
            _yield_to(_asker(), name)
        elif _Later.find and name in (*MASTER, "WORLD_SIZE") and not peek(name) and _Later.pid == os.getpid():
            find, _Later.find = _Later.find, None
            find()
        return _Stock.__getitem__(self, name)

    def __setitem__(self, name: str, value: str) -> None:
        _Stock.__setitem__(self, name, value)
        # The ranks choose how to meet by who owns the address, and one may restore its variables while the others do not.
        if not (name in MASTER and is_ours(name)) and _values.pop(name, None) is not None:
            _record()

    def setdefault(self, name: str, value: str) -> str:
        """A script's own port wins, but not over a launcher's. Its default address is usually localhost, which would split the job."""
        if name == "MASTER_PORT" and ((is_ours(name) and name not in _inherited) or not peek(name)):
            self[name] = value
        return str(_Stock.setdefault(self, name, value))
