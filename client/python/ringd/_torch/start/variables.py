"""torch's usual variables. Frameworks read them, not the process group, to see whether they are distributed."""

import contextlib
import importlib.metadata
import json
import os
import subprocess
import zlib
from typing import Any

import torch

from ringd import _library, _log
from ringd._errors import Error
from ringd._torch import private
from ringd._torch.lookup import NAME
from ringd._torch.start import children
from ringd._torch.start.supplied import MASTER, is_ours, peek, supply, supply_when_asked

_ANSWER_WITHIN_SECONDS = 60
# As with ringd run, they lie below the ports that the kernel hands out.
_MASTER_PORTS = range(12000, 20000)


def export_ranks(rank: int, size: int | None, local_rank: int | None, local_size: int | None) -> None:
    """A process on its own stays so: frameworks take LOCAL_RANK to mean that there are others."""
    if size != 1:
        supply(RANK=rank, WORLD_SIZE=size, LOCAL_RANK=local_rank, LOCAL_WORLD_SIZE=local_size)
        export_node_rank()


def export_node_rank() -> None:
    """Outside Slurm, Lightning works its rank out from the node's. That is known where all nodes have equal blocks of ranks."""
    with contextlib.suppress(ValueError, ZeroDivisionError):
        rank, size, local_rank, local_size = (int(peek(name)) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"))
        if size % local_size == 0 and rank % local_size == local_rank:
            supply(GROUP_RANK=rank // local_size)


def export_device() -> None:
    """With no GPU, accelerate and transformers train each rank alone, unless they are told to use the CPU."""
    has_plugins = any(plugin.name != NAME for plugin in importlib.metadata.entry_points(group="torch.backends"))
    if not (has_plugins or private.has_xpu() or torch.cuda.device_count()):
        supply(ACCELERATE_USE_CPU="true")


def has_siblings() -> bool:
    return peek("WORLD_SIZE") not in ("", "1")


def has_users_master() -> bool:
    return all(peek(name) and not is_ours(name) for name in MASTER)


def export_early() -> None:
    """Runs inside ``import torch``. It asks the ringd program, since a process that has loaded the library cannot fork ranks."""
    if peek("RANK") and peek("WORLD_SIZE") and peek("MASTER_ADDR"):
        return
    command = [os.fspath(_library.program_path()), "env", "--json"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_ANSWER_WITHIN_SECONDS)
    if done.returncode:
        _log.write("warn", f"cannot tell this process's rank: {done.stderr.strip()}")
        return
    found = json.loads(done.stdout)
    if found["size"] == 1 or found["launcher"] in ("plain", "torchrun") or _has_other_source(found):
        return
    export_ranks(found["rank"], found["size"], found["local_rank"], found["local_size"])
    if found["launcher"] == "slurm" and found["hosts"] and peek("SLURM_DISTRIBUTION") != "arbitrary":
        step = f"{peek('SLURM_JOB_ID')}.{peek('SLURM_STEP_ID')}".encode()
        host = "127.0.0.1" if found["size"] == found["local_size"] else found["hosts"][0]
        supply(MASTER_ADDR=host, MASTER_PORT=_MASTER_PORTS[zlib.crc32(step) % len(_MASTER_PORTS)])
    elif not peek("MASTER_ADDR") and not children.is_worker():
        supply_when_asked(_meet_for_master)


def _has_other_source(found: dict[str, Any]) -> bool:
    """A library that has started this process, as Lightning does, has given it a place of its own."""
    places = {"WORLD_SIZE": found["size"], "LOCAL_RANK": found["local_rank"]}
    return any(value is not None and peek(name) not in ("", str(value)) for name, value in places.items())


def _meet_for_master() -> None:
    """Other launchers do not say where rank 0 runs."""
    from ringd._torch.start.rendezvous import meet_early

    try:
        meet_early()
    except Error as error:
        _log.write("warn", f"cannot name a MASTER_ADDR: {error}")
