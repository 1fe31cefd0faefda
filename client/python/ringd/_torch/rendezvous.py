"""How the ranks of a process group find each other: through their launcher, or else through torch's store."""

import os
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qs, urlparse

import torch
import torch.distributed as dist

from ringd import _library, _settings
from ringd._handle import Handle
from ringd._launcher import identity
from ringd._torch import alone, labels, meeting, variables
from ringd._torch.collectives import timeout_ms
from ringd._torch.lookup import NAME, default_group, handle_of
from ringd._torch.store import SpareStore, machine

if torch.__version__ >= "2.14":
    from ringd._torch.backend import adapter_for
else:
    from ringd._torch.legacy_mixed import adapter_for

# What meet_by_launcher has made, until create_group takes it.
_met: list[tuple[Handle, SpareStore]] = []


def _stated(url: str, rank: int = -1, size: int = -1) -> tuple[int | None, int | None]:
    query = parse_qs(urlparse(url).query)
    rank, size = int(query.get("rank", [rank])[0]), int(query.get("world_size", [size])[0])
    return (rank if rank >= 0 else None), (size if size >= 0 else None)


def _agrees(found: _library.Identity, rank: int | None, size: int | None) -> bool:
    return rank in (None, found.rank) and (size in (None, found.size) or found.size == 0)


def choose_method(given: dict[str, Any], *, is_ours: bool) -> None:
    """Changes the arguments of init_process_group, where env:// can or must do without MASTER_ADDR."""
    url = given.get("init_method") or "env://"
    provisional = variables.has_provisional_master()
    if provisional and url.startswith(f"tcp://{os.environ['MASTER_ADDR']}:"):
        url = given["init_method"] = "env://?" + urlparse(url).query
    if urlparse(url).scheme != "env":
        return
    rank, size = _stated(url, given.get("rank", -1), given.get("world_size", -1))
    found = identity()
    if not _agrees(found, rank, size):
        if os.environ.get("MASTER_ADDR") == variables.UNKNOWN_HOST:
            raise _disagreement(found, rank, size)
    elif not is_ours:
        handle, _ = _connect_by_launcher(size, given.get("timeout") or dist.default_pg_timeout)
        handle.close()
    elif _needs_no_store(found, rank):
        given["init_method"] = NAME + url.removeprefix("env")


def _needs_no_store(found: _library.Identity, stated_rank: int | None) -> bool:
    if _settings.is_elastic():
        return True
    if found.launcher in (b"torchrun", b"plain"):
        return False
    # A stated rank may equal the launcher's by chance, as under mp.spawn. Only a store can show that all do.
    return stated_rank is None or not variables.has_users_master()


def _disagreement(found: _library.Identity, rank: int | None, size: int | None) -> ValueError:
    return ValueError(
        f"the program states rank {rank} of {size}, but its launcher ({found.launcher.decode()}) made it rank "
        f"{found.rank} of {found.size}; leave rank and world_size out, or use a tcp:// or file:// init_method"
    )


def _config(timeout: timedelta) -> _library.Config:
    return _library.Config(timeout_ms=timeout_ms(timeout), start_timeout_ms=timeout_ms(timeout, "RINGD_START_TIMEOUT"))


def _connect_by_launcher(stated_size: int | None, timeout: timedelta) -> tuple[Handle, SpareStore]:
    found, handle = identity(), Handle.connect(_config(timeout))
    try:
        if stated_size not in (None, handle.size):
            raise ValueError(f"the program states a world size of {stated_size}, but its launcher started {handle.size} ranks")
        store = SpareStore(handle, timeout)
    except BaseException:
        handle.close()
        raise
    local_rank, local_size = (found.local_rank, found.local_size) if found.local_rank >= 0 and found.local_size else store.local_place
    variables.export_ranks(handle.rank, handle.size, found.local_rank if found.local_rank >= 0 else local_rank, local_size)
    if store.master and handle.size > 1:
        variables.export_master(*store.master)
    return handle, store


def meet_by_launcher(url: str, timeout: timedelta) -> tuple[dist.Store, int, int]:
    rank, size = _stated(url)
    if not _agrees(found := identity(), rank, size):
        raise _disagreement(found, rank, size)
    # torch may have failed to make another backend of the last group, before it came to this one.
    while _met:
        _met.pop()[0].close()
    handle, store = _connect_by_launcher(size, timeout)
    _met.append((handle, store))
    return store, handle.rank, handle.size


def create_group(options: Any, backend_options: object) -> Any:
    labels.follow()
    if not options.global_ranks_in_group and options.group_size > 1:
        variables.export_device()
        alone.check_accelerate(options.group_size)
    met = _met.pop() if _met else None
    try:
        adapt = adapter_for(options, backend_options)
    except BaseException:
        if met:
            met[0].close()
        raise
    ranks, world = list(options.global_ranks_in_group), handle_of(default_group())
    if ranks and world is not None:
        return adapt(world.subgroup(ranks, timeout_ms(options.timeout)))
    if met and not ranks:
        group = adapt(met[0])
        # torch holds only the C++ half of a Python store.
        group.spare_store = met[1]
        return group
    handle, stated_local_rank = connect(options)
    group = adapt(handle)
    group.stated_local_rank = stated_local_rank
    return group


def connect(options: Any) -> tuple[Handle, int | None]:
    """Joins the ranks of a group that has a store. It also returns the local rank, where the launcher does not know that."""
    found, config, ranks = identity(), _config(options.timeout), options.global_ranks_in_group
    launched = not ranks and found.launcher != b"none" and _agrees(found, options.group_rank, options.group_size)
    local_rank = None
    if not ranks and found.rank == 0:
        alone.check_size(options.group_size, found.size)
    if not (launched and _settings.is_elastic()):
        local_rank = _meet_by_store(options, config, launched and _launcher_names_job(found))
    handle, stated = Handle.connect(config), local_rank if not launched or found.local_rank < 0 else None
    if launched:
        local_rank = found.local_rank if found.local_rank >= 0 else local_rank
        variables.export_ranks(options.group_rank, options.group_size, local_rank, found.local_size or config.local_size or None)
    return handle, stated


def _launcher_names_job(found: _library.Identity) -> bool:
    """MASTER_ADDR may be spelled differently on each node, and brings no secret. A user's own name for the job still counts."""
    if found.launcher == b"torchrun":
        return bool(os.environ.get("RINGD_JOB") or os.environ.get("RINGD_JOIN"))
    return bool(found.launcher != b"plain")


def _meet_by_store(options: Any, config: _library.Config, launched: bool) -> int | None:
    """Puts a unique id in the config, unless the launcher knows all ranks. With one, it returns the local rank."""
    rank, size, node = options.group_rank, options.group_size, f"{machine()}/{os.environ.get('RINGD_NODE_NAME', '')}"
    place = meeting.meet(options.store, rank, size, node, launched=launched, timeout=options.timeout)
    if place.unique_id is None:
        return None
    config.unique_id = place.unique_id.encode().ljust(_library.UNIQUE_ID_BYTES, b"\0")
    config.rank, config.size, config.local_size = rank, size, place.local_size
    return place.local_rank
