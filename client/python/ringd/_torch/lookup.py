"""Finds ringd behind torch's process groups, without importing torch."""

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ringd._torch.watch.groups import Watched

NAME = "ringd"

# The groups that have a watched backend, by their id.
watched: "dict[int, Watched]" = {}


def backends_in(backend: object) -> dict[str, str]:
    """Reads "gloo" or "cpu:gloo,cuda:nccl" as the backend of each device. "" stands for all devices."""
    pairs = (entry.rpartition(":") for entry in str(backend).lower().split(","))
    return {device: name for device, _, name in pairs}


def default_group() -> Any:
    """torch's default process group, or None."""
    return getattr(getattr(sys.modules.get("torch.distributed"), "group", None), "WORLD", None)


def backend_of(group: Any) -> Any:
    """The Collectives that serve a process group, or None if it has only other backends."""
    if not hasattr(type(group), "group_name"):
        return None
    from ringd._torch import private

    return next((backend for _, backend in private.backends_of(group) if hasattr(backend, "_handle")), None)


def handle_of(group: Any) -> Any:
    """The Handle of a group that ringd serves or watches, or None."""
    handle = watched[id(group)].formed() if id(group) in watched else None
    return getattr(backend_of(group) or group, "_handle", handle)
