"""What a process can learn before it connects."""

import ctypes
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ringd import _library
from ringd._torch.lookup import backend_of, default_group

if TYPE_CHECKING:
    import torch


def identity() -> _library.Identity:
    found = _library.Identity()
    _library.check(_library.quick()["get_identity"](ctypes.byref(found)))
    return found


def unique_id() -> str:
    """Makes the id of a job that states its own ranks. One of them must run on this host. It holds the job's secret."""
    text = ctypes.create_string_buffer(_library.UNIQUE_ID_BYTES)
    _library.check(_library.waiting()["get_unique_id"](text))
    return text.value.decode()


def device(devices: str | Iterable[int] | None = None, *, local_rank: int | None = None) -> "torch.device":
    """Gives this rank's GPU, or the CPU where there is none. It creates no CUDA context.

    A node's ranks take the visible GPUs in turn, or those listed in ``devices`` or RINGD_DEVICES, such as "1,3".
    The local rank is the launcher's, or else the place on this host in the default process group.
    """
    import torch

    if devices is not None and not isinstance(devices, str):
        devices = ",".join(map(str, devices))
    if local_rank is None:
        local_rank = getattr(backend_of(default_group()), "stated_local_rank", None)
    elif local_rank < 0:
        raise ValueError(f"local_rank is {local_rank}, but must not be negative")
    turn = -1 if local_rank is None else _library.c_integer("local_rank", local_rank)
    ordinal = ctypes.c_int()
    listed = None if devices is None else devices.encode()
    _library.check(_library.quick()["pick_device"](turn, torch.cuda.device_count(), listed, ctypes.byref(ordinal)))
    return torch.device("cpu") if ordinal.value < 0 else torch.device("cuda", ordinal.value)
