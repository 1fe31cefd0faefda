"""Finds ringd behind torch's process groups, without importing torch."""

import sys
from typing import Any

NAME = "ringd"


def default_group() -> Any:
    """torch's default process group, or None."""
    return getattr(getattr(sys.modules.get("torch.distributed"), "group", None), "WORLD", None)


def backend_of(group: Any) -> Any:
    """The Collectives that serve a process group, or None if it has only other backends."""
    for device in getattr(group, "_device_types", ()):
        backend = group._get_backend(device)
        # TORCH_DISTRIBUTED_DEBUG=DETAIL puts a wrapper round it.
        backend = getattr(backend, "wrapped_pg", backend)
        if hasattr(backend, "_handle"):
            return backend
    return None


def handle_of(group: Any) -> Any:
    """The Handle of a group that ringd serves or watches, or None."""
    return getattr(backend_of(group) or group, "_handle", None)
