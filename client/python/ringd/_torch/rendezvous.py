"""How the ranks of a process group find each other: through their launcher, or else through torch's store."""

import collections
import json
import os
import socket
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlparse

import torch.distributed as dist

from ringd import _library
from ringd._errors import Error
from ringd._handle import Handle
from ringd._launcher import identity, unique_id
from ringd._torch import default_group, mixed
from ringd._torch.group import ProcessGroup
from ringd._torch.store import SpareStore

# What meet_by_launcher has made, until create_group takes it.
_met: list[tuple[Handle, SpareStore]] = []


def _is_elastic() -> bool:
    return os.environ.get("RINGD_MIN_RANKS", "").strip("0 ") != ""


def _stated(url: str) -> tuple[int | None, int | None]:
    query = parse_qs(urlparse(url).query)
    rank, size = (int(query.get(name, ["-1"])[0]) for name in ("rank", "world_size"))
    return (rank if rank >= 0 else None), (size if size >= 0 else None)


def _agrees(found: _library.Identity, rank: int | None, size: int | None) -> bool:
    return rank in (None, found.rank) and (size in (None, found.size) or found.size == 0)


def needs_no_store(url: str) -> bool:
    """Says whether env:// can do without torch's TCP store."""
    rank, size = _stated(url)
    found = identity()
    if not _agrees(found, rank, size):
        return False
    if _is_elastic():
        return True
    if found.launcher in (b"torchrun", b"plain"):
        return False
    # A stated rank may equal the launcher's by chance, as under mp.spawn. Only a store can show that all do.
    return rank is None or not (os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT"))


def _timeout_ms(variable: str, timeout: timedelta) -> int:
    return 0 if os.environ.get(variable) else _library.milliseconds(timeout.total_seconds() or float("inf"))


def _config(timeout: timedelta) -> _library.Config:
    return _library.Config(timeout_ms=_timeout_ms("RINGD_TIMEOUT", timeout), start_timeout_ms=_timeout_ms("RINGD_START_TIMEOUT", timeout))


def meet_by_launcher(url: str, timeout: timedelta) -> tuple[dist.Store, int, int]:
    rank, size = _stated(url)
    found = identity()
    if not _agrees(found, rank, size):
        raise ValueError(
            f"the program states rank {rank} of {size}, but its launcher ({found.launcher.decode()}) made it rank "
            f"{found.rank} of {found.size}; leave rank and world_size out, or use a tcp:// or file:// init_method"
        )
    handle = Handle.connect(_config(timeout))
    try:
        if size not in (None, handle.size):
            raise ValueError(f"the program states a world size of {size}, but its launcher started {handle.size} ranks")
        store = SpareStore(handle, _machine(), timeout)
    except BaseException:
        handle.close()
        raise
    _met.append((handle, store))
    return store, handle.rank, handle.size


def create_group(options: Any, backend_options: object) -> ProcessGroup:
    met = _met.pop() if _met else None
    try:
        others = mixed.others(options, backend_options)
    except BaseException:
        if met:
            met[0].close()
        raise

    def group_of(handle: Handle) -> ProcessGroup:
        return mixed.MixedGroup(handle, options.store, others) if others else ProcessGroup(handle, options.store)

    ranks, world = list(options.global_ranks_in_group), default_group()
    if ranks and isinstance(world, ProcessGroup):
        return group_of(world._handle.subgroup(ranks, _timeout_ms("RINGD_TIMEOUT", options.timeout)))
    if met:
        handle, spare = met
        group = group_of(handle)
        # torch holds only the C++ half of a Python store.
        group.spare_store = spare
        return group

    found, config = identity(), _config(options.timeout)
    launched = not ranks and found.launcher != b"none" and _agrees(found, options.group_rank, options.group_size)
    local_rank = None
    if not (launched and _is_elastic()):
        # RANK and WORLD_SIZE bring no secret that all hosts share, whereas a unique id does.
        local_rank = _meet_by_store(options, config, launched and found.launcher != b"plain")
    group = group_of(Handle.connect(config))
    if not launched or found.local_rank < 0:
        group.stated_local_rank = local_rank
    return group


def _machine() -> str:
    """Is equal for processes that can share a daemon's socket."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/net") + socket.gethostname()
    except OSError:
        return socket.gethostname()


def _meet_by_store(options: Any, config: _library.Config, launched: bool) -> int | None:
    """Puts a unique id in the config, unless the launcher knows all ranks. With one, it returns the local rank."""
    store, rank, size = options.store, options.group_rank, options.group_size
    # A store may outlive a group, or a whole attempt of torchrun's, so each meeting has keys of its own.
    prefix = f"ringd/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
    prefix += f"/{(store.add(prefix, 1) - 1) // size}"
    node = f"{_machine()}/{os.environ.get('RINGD_NODE_NAME', '')}"
    store.set(f"{prefix}/from/{rank}", json.dumps([node, launched]))
    if rank == 0:
        nodes, votes = zip(*(json.loads(_get(store, f"{prefix}/from/{peer}", peer)) for peer in range(size)), strict=True)
        job, sizes, placed = None if all(votes) else unique_id(), collections.Counter(nodes), collections.Counter[str]()
        for peer, peer_node in enumerate(nodes):
            store.set(f"{prefix}/to/{peer}", json.dumps([job, placed[peer_node], sizes[peer_node]]))
            placed[peer_node] += 1
    job, local_rank, local_size = json.loads(_get(store, f"{prefix}/to/{rank}", 0))
    if job is None:
        return None
    config.unique_id = job.encode().ljust(_library.UNIQUE_ID_BYTES, b"\0")
    config.rank, config.size, config.local_size = rank, size, local_size
    return int(local_rank)


def _get(store: dist.Store, key: str, writer: int) -> bytes:
    try:
        return store.get(key)
    except RuntimeError as error:
        raise Error(f"heard nothing from rank {writer} through torch's store; did every rank ask for the ringd backend?") from error
