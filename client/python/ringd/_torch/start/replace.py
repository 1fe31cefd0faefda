"""RINGD_REPLACE_BACKEND: ringd carries the calls of a program that asks for Gloo or MPI, and which still sees that name."""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from ringd import _log, _settings
from ringd._errors import Error
from ringd._torch import private
from ringd._torch.lookup import NAME, backend_of, backends_in
from ringd._torch.start import alone, variables

# The plugin that stands in for each backend.
_STAND_INS = {name: f"{NAME}_{name}" for name in ("gloo", "mpi")}


class Unavailable(Error):
    """ringd cannot carry a group that Gloo still may."""


class Outsider(Unavailable):
    """A member of the group runs without ringd."""


def is_wanted() -> bool:
    return _settings.is_on("RINGD_REPLACE_BACKEND")


def export_early() -> None:
    variables.export_early()
    if variables.has_siblings():
        variables.export_node_rank()
        variables.export_device()
        alone.expect_group()


def stand_in_for(backend: object) -> str | None:
    """Returns the backend with ringd in the place of Gloo and MPI, or None if it has neither."""
    asked = backends_in(c10d.BackendConfig(dist.Backend("undefined")) if backend in (None, "undefined") else backend)
    if _STAND_INS.keys().isdisjoint(asked.values()):
        return None
    return ",".join(f"{device}:{_STAND_INS.get(name, name)}".removeprefix(":") for device, name in asked.items())


def make_group(stock: Callable[..., Any], given: dict[str, Any], asked: str) -> Any:
    """Has torch make a group of the stand-ins, and then record the backend that was asked for."""
    if (stand_in := stand_in_for(asked)) is None:
        return stock(**given)
    _register()
    try:
        group, store = stock(**given | {"backend": dist.Backend(stand_in)})
    except Unavailable as reason:
        _log.write("info" if isinstance(reason, Outsider) else "warn", f"this group keeps Gloo: {reason}", shown_by_default=True)
        return stock(**given)
    if isinstance(group, dist.ProcessGroup):
        private.record_backend(group, asked)
        if (dist.get_rank() if dist.is_initialized() else group.rank()) == 0:
            _announce("MPI" if "mpi" in stand_in else "Gloo")
    return group, store


@functools.cache
def _register() -> None:
    from ringd._torch.start.rendezvous import create_group

    for name, stand_in in _STAND_INS.items():
        create = functools.partial(create_group, replaced=name)
        dist.Backend.register_backend(stand_in, create, extended_api=True, devices=dist.Backend.backend_capability[name])
    # Only Python is given the name. DDP's C++ takes any backend that bears it for Gloo's own class, and would crash.
    for method in private.NAME_METHODS:
        setattr(dist.ProcessGroup, method, _naming_the_replaced(getattr(dist.ProcessGroup, method)))


def _naming_the_replaced(stock: Callable[[Any], str]) -> Callable[[Any], str]:
    def name(group: Any) -> str:
        own = stock(group)
        return backend.name() if own == "custom" and (backend := backend_of(group)) is not None and backend._replaced else own

    return name


@functools.cache
def _announce(replaced: str) -> None:
    _log.write("info", f"ringd carries this job's collectives in place of {replaced}", shown_by_default=True)
