"""RINGD_WATCH: a program keeps its backend, and ringd watches it. So it does where the default group is half ringd's."""

import contextlib
import functools
import inspect
import itertools
import os
from collections.abc import Callable
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from ringd import _log, _settings
from ringd._handle import Handle
from ringd._torch import patch
from ringd._torch.lookup import NAME, backend_of, default_group, handle_of
from ringd._torch.replace import backends_in

# An older torch waits for ever on a Work that it gets from Python.
_OLDEST = "2.8"
# These have no store to meet in, or no other ranks.
_UNWATCHED = ("mpi", "fake")


class _Job:
    is_watched = False


def is_wanted() -> bool:
    return _settings.is_on("RINGD_WATCH")


def prepare(backend: object) -> None:
    """Runs before the default group is made."""
    names = set(backends_in(backend).values())
    is_elastic = _settings.is_elastic()
    if is_wanted() and (is_elastic or torch.__version__ < _OLDEST):
        raise ValueError("RINGD_WATCH cannot go with RINGD_MIN_RANKS" if is_elastic else f"RINGD_WATCH needs torch {_OLDEST} or later")
    is_unasked = NAME in names and len(names) > 1 and not os.environ.get("RINGD_WATCH")
    _Job.is_watched = is_wanted() or (is_unasked and not is_elastic and torch.__version__ >= _OLDEST)
    if is_wanted():
        # Only such a communicator is sure to abort. It changes how NCCL is called, which nobody gets unasked.
        os.environ.setdefault("TORCH_NCCL_USE_COMM_NONBLOCKING", "1")
    if _Job.is_watched:
        # torch's own watchdog would end the process first, and torchrun turns it on for every job.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
        # After an error it would also hold an abort up for a minute, to let others dump their records.
        os.environ.setdefault("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "100")
        _install()


@functools.cache
def _install() -> None:
    patch.wrap("_new_process_group_helper", _make_and_watch)
    patch.wrap("split_group", _split_and_watch)
    patch.wrap("batch_isend_irecv", _coalesce)


def _make_and_watch(stock: Callable[..., Any], given: dict[str, Any]) -> Any:
    group, store = stock(**given)
    options = given.get("backend_options", given.get("pg_options"))
    return _watch(group, list(given["global_ranks_in_group"]), given["timeout"], options), store


def _split_and_watch(stock: Callable[..., Any], given: dict[str, Any]) -> Any:
    group = stock(**given)
    ranks = dist.get_process_group_ranks(group) if isinstance(group, dist.ProcessGroup) else []
    return _watch(group, ranks, given.get("timeout") or dist.default_pg_timeout, given.get("pg_options"))


def _coalesce(stock: Callable[..., Any], given: dict[str, Any]) -> Any:
    """Some releases coalesce only on a group of torch's own class. Without that, two ranks that both send first would hang."""
    calls = given["p2p_op_list"]
    c10d._check_p2p_op_list(calls)
    group, device = calls[0].group or default_group(), calls[0].tensor.device
    if not hasattr(group, "_watcher") or not group._get_backend(device).supports_coalescing:
        return stock(**given)
    try:
        with c10d._coalescing_manager(group, device, async_ops=True) as manager:
            for call in calls:
                peer = {"group_dst" if call.op is dist.isend else "group_src": call.group_peer}
                call.op(call.tensor, group=call.group, tag=call.tag, **peer)
    except BaseException:
        # torch would go on gathering the group's calls, and never make them.
        if c10d._world.pg_coalesce_state.pop(group, None) is not None:
            with contextlib.suppress(RuntimeError):
                group._watcher.group._end_coalescing(device)
        raise
    return manager.works


def _watch(stock: Any, ranks: list[int], timeout: timedelta, options: Any) -> Any:
    """Puts a watched group in the place of one that torch has just registered. ``ranks`` is empty for the default one."""
    if not isinstance(stock, dist.ProcessGroup) or hasattr(stock, "_watcher"):
        return stock
    own, store = backend_of(stock), c10d._world.pg_map[stock][1]
    backends = {device: name for device, name in backends_in(c10d._world.pg_backend_config[stock]).items() if name != NAME}
    if not backends or not _Job.is_watched:
        return stock
    if unwatched := [name for name in backends.values() if name in _UNWATCHED]:
        _log.write("warn", f"ringd cannot watch the backend {unwatched[0]!r}")
        return stock
    from ringd._torch.watched import Group
    from ringd._torch.watcher import Watcher

    handle = _join(stock, own, ranks, store, timeout)
    if stock.group_desc not in ("", "undefined", "default_pg"):
        handle.set_label(stock.group_desc.removeprefix("mesh_"))
    remake = functools.partial(_remake, stock, backends, ranks, store, timeout, options, itertools.count(1))
    group = Group(stock, Watcher(handle, stock, list(backends), remake), store)
    # torch's C++ asks a group's backends for its name, and for what only they can do. Each takes the group's bound device.
    vars(dist.ProcessGroup)["bound_device_id"].fset(group, stock.bound_device_id)
    for device, name in backends.items():
        kind = dist.Backend.backend_type_map.get(name, dist.ProcessGroup.BackendType.CUSTOM)
        dist.ProcessGroup._register_backend(group, torch.device(device), kind, stock._get_backend(torch.device(device)))
        dist.ProcessGroup._set_default_backend(group, kind)
    _substitute(stock, group)
    return group


def _join(stock: Any, own: Any, ranks: list[int], store: dist.Store, timeout: timedelta) -> Handle:
    from ringd._torch import rendezvous
    from ringd._torch.collectives import timeout_ms

    if own is not None:
        return own._handle.subgroup(range(stock.size()), timeout_ms(timeout))  # type: ignore[no-any-return]
    if ranks and (world := handle_of(default_group())) is not None:
        return world.subgroup(ranks, timeout_ms(timeout))  # type: ignore[no-any-return]
    place = {"group_rank": stock.rank(), "group_size": stock.size(), "global_ranks_in_group": ranks}
    return rendezvous.connect(SimpleNamespace(store=dist.PrefixStore("watch/", store), timeout=timeout, **place))[0]


def _substitute(old: Any, new: Any) -> None:
    """Changes torch's records of a group. With None it only drops them."""
    world, name = c10d._world, old.group_name
    for table in "pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "pg_to_tag", "pg_flight_recorder_hooks":
        records = getattr(world, table, {})
        if old in records and (record := records.pop(old)) is not None and new is not None:
            records[new] = record
    for tagged in world.tags_to_pg.values():
        tagged[:] = [new if group is old else group for group in tagged if group is not old or new is not None]
    c10d._unregister_process_group(name)
    if new is not None:
        c10d._register_process_group(name, new)


def _remake(
    first: Any, backends: dict[str, str], ranks: list[int], store: dist.Store, timeout: timedelta, options: Any, counter: Any
) -> Any:
    """Makes a group's watched backends anew. A communicator that was aborted is no parent to split them from."""
    if getattr(options, "split_from", None) is not None:
        options.split_from = None
    names = set(backends.values())
    spread = ",".join(f"{device}:{name}" for device, name in backends.items())
    wanted = dist.Backend(names.pop() if len(names) == 1 and "cpu" in backends and "cuda" in backends else spread)
    make, world = inspect.unwrap(c10d._new_process_group_helper), default_group()
    with contextlib.ExitStack() as undo:
        if (bound := world.bound_device_id) is not None:
            undo.callback(setattr, world, "bound_device_id", bound)
            world.bound_device_id = None
        name = f"{first.group_name}/ringd{next(counter)}"
        group, _ = make(first.size(), first.rank(), ranks, wanted, store, name, options, timeout=timeout, group_desc=first.group_desc)
    group.bound_device_id = first.bound_device_id
    _substitute(group, None)
    group._set_group_name(first.group_name)
    return group
