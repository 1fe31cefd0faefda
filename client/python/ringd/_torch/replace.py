"""RINGD_REPLACE_BACKEND: a program that asks for Gloo, MPI or no backend gets ringd."""

import os
from typing import Any

import torch
import torch.distributed as dist

from ringd import _log, _settings
from ringd._torch import alone, patch, variables
from ringd._torch.lookup import NAME

_REPLACED = ("gloo", "mpi")
_announced: set[str] = set()


def is_wanted() -> bool:
    return _settings.is_on("RINGD_REPLACE_BACKEND")


def install() -> None:
    patch.intercept("init_process_group", _replace_default)
    for name in ("new_group", "split_group"):
        patch.intercept(name, _replace_named)
    variables.export_early()
    if variables.has_siblings():
        variables.export_node_rank()
        variables.export_device()
        alone.expect_group()


def backends_in(backend: object) -> dict[str, str]:
    """Reads "gloo" or "cpu:gloo,cuda:nccl" as the backend of each device. "" stands for all devices."""
    pairs = (entry.rpartition(":") for entry in str(backend).lower().split(","))
    return {device: name for device, _, name in pairs}


def _replace_default(given: dict[str, Any]) -> None:
    alone.note_group()
    if str(given.get("backend")).lower() == "mpi":
        # torch ignores these for MPI, whose launcher knows better.
        for name in ("rank", "world_size", "init_method", "store"):
            given.pop(name, None)
    if given.get("backend") not in (None, "undefined"):
        _replace_named(given)
        return
    given["backend"] = "cpu:ringd,cuda:nccl" if dist.is_nccl_available() and torch.cuda.device_count() else NAME
    _announce("torch's default backend", given)


def _replace_named(given: dict[str, Any]) -> None:
    asked = backends_in(given.get("backend"))
    if not any(name in _REPLACED for name in asked.values()):
        return
    chosen = {device: NAME if name in _REPLACED else name for device, name in asked.items()}
    replaced = f"the backend {str(given['backend'])!r}"
    given["backend"] = ",".join(f"{device}:{name}".removeprefix(":") for device, name in chosen.items())
    _announce(replaced, given)


def _announce(asked: str, given: dict[str, Any]) -> None:
    """One rank speaks for the job."""
    rank = dist.get_rank() if dist.is_initialized() else given.get("rank", -1)
    if asked not in _announced and (rank == 0 or (rank < 0 and os.environ.get("RANK", "0") == "0")):
        _log.write("warn", f"RINGD_REPLACE_BACKEND: using {given['backend']!r} in place of {asked}")
    _announced.add(asked)
