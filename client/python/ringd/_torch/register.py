"""Tells torch of the backend. The rest is imported only when a program asks for it."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch.distributed.rendezvous import _rendezvous_handlers

NAME = "ringd"


def register() -> None:
    if NAME in _rendezvous_handlers:
        return
    dist.Backend.register_backend(NAME, _create_group, extended_api=True, devices=["cpu", "cuda"])
    dist.register_rendezvous_handler(NAME, _by_launcher)
    stock = _rendezvous_handlers["env"]

    def by_environment(url: str, **options: Any) -> Iterator[Any]:
        if NAME in requested_backends().values():
            from ringd._torch.rendezvous import needs_no_store

            if needs_no_store(url):
                return _by_launcher(url, **options)
        return stock(url, **options)

    _rendezvous_handlers["env"] = by_environment


def requested_backends() -> dict[str, str]:
    """The backend for each device ("" for all) that torch is setting up. torch passes this to no plugin."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name in ("init_process_group", "_new_process_group_helper") and frame.f_globals is vars(dist.distributed_c10d):
            pairs = (entry.rpartition(":") for entry in str(frame.f_locals.get("backend")).lower().split(","))
            return {device: backend for device, _, backend in pairs}
        frame = frame.f_back
    return {}


def _by_launcher(url: str, **options: Any) -> Iterator[Any]:
    from ringd._torch.rendezvous import meet_by_launcher

    yield meet_by_launcher(url, options.get("timeout", dist.default_pg_timeout))


def _create_group(options: Any, backend_options: object) -> dist.ProcessGroup:
    from ringd._torch.rendezvous import create_group

    return create_group(options, backend_options)
