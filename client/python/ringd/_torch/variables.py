"""torch's usual variables. Frameworks read them, not the process group, to see whether they are distributed."""

import contextlib
import importlib.metadata
import json
import os
import subprocess

import torch

from ringd import _library, _log
from ringd._torch.lookup import NAME

# Stands in for rank 0's host where the launcher tells it only once all ranks meet. It can never resolve.
UNKNOWN_HOST = "ringd.invalid"
_USUAL_PORT = "29500"
_ANSWER_WITHIN_SECONDS = 60

# The values that export_early made up, until the ranks have agreed on real ones.
_provisional: dict[str, str] = {}
# The values that the ranks agreed on.
_agreed: dict[str, str] = {}


def _set_unset(**values: object) -> dict[str, str]:
    fresh = {name: str(value) for name, value in values.items() if value is not None and not os.environ.get(name)}
    os.environ.update(fresh)
    return fresh


def export_ranks(rank: int, size: int | None, local_rank: int | None, local_size: int | None) -> None:
    """A process on its own stays so: frameworks take LOCAL_RANK to mean that there are others."""
    if size != 1:
        _set_unset(RANK=rank, WORLD_SIZE=size, LOCAL_RANK=local_rank, LOCAL_WORLD_SIZE=local_size)
        export_node_rank()


def export_node_rank() -> None:
    """Outside Slurm, Lightning works its rank out from the node's. That is known where all nodes have equal blocks of ranks."""
    with contextlib.suppress(KeyError, ValueError, ZeroDivisionError):
        rank, size, local_rank, local_size = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"))
        if size % local_size == 0 and rank % local_size == local_rank:
            _set_unset(GROUP_RANK=rank // local_size)


def export_device() -> None:
    """With no GPU, accelerate and transformers train each rank alone, unless they are told to use the CPU."""
    has_plugins = any(plugin.name != NAME for plugin in importlib.metadata.entry_points(group="torch.backends"))
    if not (has_plugins or torch._C._has_xpu or torch.cuda.device_count()):
        _set_unset(ACCELERATE_USE_CPU="true")


def has_siblings() -> bool:
    return os.environ.get("WORLD_SIZE", "") not in ("", "1")


def export_master(host: str, port: int) -> None:
    for name in _unchanged(_provisional) + _unchanged(_agreed):
        del os.environ[name]
    _provisional.clear()
    _agreed.clear()
    _agreed.update(_set_unset(MASTER_ADDR=host, MASTER_PORT=port))


def export_early() -> None:
    """Runs inside ``import torch``. It asks the ringd program, since a process that has loaded the library cannot fork ranks."""
    if os.environ.get("RANK") and os.environ.get("WORLD_SIZE") and os.environ.get("MASTER_ADDR"):
        return
    command = [os.fspath(_library.program_path()), "env", "--json"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_ANSWER_WITHIN_SECONDS)
    if done.returncode:
        _log.write("warn", f"cannot tell this process's rank: {done.stderr.strip()}")
        return
    found = json.loads(done.stdout)
    if found["size"] == 1 or found["launcher"] in ("plain", "torchrun"):
        return
    export_ranks(found["rank"], found["size"], found["local_rank"], found["local_size"])
    one_node = found["size"] is not None and found["size"] == found["local_size"]
    host = "127.0.0.1" if one_node else (found["hosts"] or [UNKNOWN_HOST])[0]
    if not os.environ.get("MASTER_ADDR"):
        _provisional.update(_set_unset(MASTER_ADDR=host, MASTER_PORT=_USUAL_PORT))


def _unchanged(values: dict[str, str]) -> list[str]:
    return [name for name, value in values.items() if os.environ.get(name) == value]


def has_provisional_master() -> bool:
    return "MASTER_ADDR" in _unchanged(_provisional) or os.environ.get("MASTER_ADDR") == UNKNOWN_HOST


def has_users_master() -> bool:
    """Says whether MASTER_ADDR and MASTER_PORT are set, and not by this process's ringd."""
    is_ours = has_provisional_master() or "MASTER_ADDR" in _unchanged(_agreed)
    return bool(os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT")) and not is_ours
