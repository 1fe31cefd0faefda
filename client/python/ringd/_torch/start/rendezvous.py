"""How the ranks of a process group find each other: through their launcher, or else through torch's store."""

import contextlib
import os
from datetime import timedelta
from typing import Any, NamedTuple
from urllib.parse import parse_qs, urlparse

import torch
import torch.distributed as dist

from ringd import _library, _settings
from ringd._errors import Error
from ringd._handle import Handle
from ringd._launcher import identity
from ringd._torch.carry.collectives import timeout_ms
from ringd._torch.lookup import NAME, default_group, handle_of
from ringd._torch.start import alone, children, labels, replace, supplied, variables
from ringd._torch.start.meeting import Absence, Meeting
from ringd._torch.start.store import Machines, SpareStore, locate, machine

if torch.__version__ >= "2.14":
    from ringd._torch.carry.backend import adapter_for
else:
    from ringd._torch.carry.legacy_mixed import adapter_for

# A program may give Gloo a timeout that is too short for a daemon to start in.
LEAST_START = timedelta(seconds=60)
# Marks the URL of a store that takes the place of Gloo's.
_SERVES_MASTER = "master"


class _Met:
    """What the ranks have made through their launcher, until create_group takes it."""

    handle: Handle | None = None
    machines: Machines | None = None
    store: SpareStore | None = None


class Member(NamedTuple):
    """``is_default`` says that the group is the whole job's."""

    rank: int
    size: int
    is_default: bool


def _stated(url: str, rank: int = -1, size: int = -1) -> tuple[int | None, int | None]:
    query = parse_qs(urlparse(url).query)
    rank, size = int(query.get("rank", [rank])[0]), int(query.get("world_size", [size])[0])
    return (rank if rank >= 0 else None), (size if size >= 0 else None)


def _agrees(found: _library.Identity, rank: int | None, size: int | None) -> bool:
    return rank in (None, found.rank) and (size in (None, found.size) or found.size == 0)


def choose_method(given: dict[str, Any], *, is_replaced: bool) -> None:
    """Changes the arguments of init_process_group, where env:// can or must do without torch's store."""
    url = urlparse(given.get("init_method") or "env://")
    if url.scheme != "env":
        return
    rank, size = _stated(url.geturl(), given.get("rank", -1), given.get("world_size", -1))
    # A stated rank may equal the launcher's by chance, as under mp.spawn. Only a store can show that all do. And a
    # program that has a store for Gloo keeps it.
    prefers_store = (is_replaced or rank is not None) and variables.has_users_master()
    if prefers_store and not _settings.is_elastic():
        return
    found = identity()
    if _agrees(found, rank, size) and (_settings.is_elastic() or found.launcher not in (b"torchrun", b"plain")):
        given["init_method"] = f"{NAME}://{_SERVES_MASTER * is_replaced}?{url.query}"


def _config(timeout: timedelta, start_timeout: timedelta) -> _library.Config:
    return _library.Config(timeout_ms=timeout_ms(timeout), start_timeout_ms=timeout_ms(start_timeout, "RINGD_START_TIMEOUT"))


def meet_early(timeout: timedelta = dist.default_pg_timeout) -> Handle:
    """Joins the job through the launcher. A rank that only reads MASTER_ADDR calls it too, and may meet ranks that make their group."""
    supplied.supply_when_asked(None)
    found, handle = identity(), Handle.connect(_config(timeout, timeout))
    _Met.handle = handle
    _Met.machines = machines = None if handle.elastic else locate(handle)
    local_rank, local_size = (found.local_rank if found.local_rank >= 0 else None), found.local_size or None
    if machines is not None:
        local_rank, local_size = machines.local_rank if local_rank is None else local_rank, local_size or machines.local_size
    variables.export_ranks(handle.rank, handle.size, local_rank, local_size)
    if machines is not None and handle.size > 1:
        supplied.supply(MASTER_ADDR=machines.first_host, MASTER_PORT=machines.free_port)
    return handle


def end_meeting() -> None:
    """Closes what no group has taken."""
    supplied.supply_when_asked(None)
    handle, _Met.handle, _Met.store = _Met.handle, None, None
    if handle is not None:
        handle.close()


def meet_by_launcher(url: str, timeout: timedelta) -> tuple[dist.Store, int, int]:
    (rank, size), found, is_replaced = _stated(url), identity(), urlparse(url).netloc == _SERVES_MASTER
    if not _agrees(found, rank, size):
        raise ValueError(
            f"the program states rank {rank} of {size}, but its launcher ({found.launcher.decode()}) made it rank "
            f"{found.rank} of {found.size}; leave rank and world_size out, or use a tcp:// or file:// init_method"
        )
    if _Met.store is not None:
        end_meeting()  # torch has failed to make another backend of the last group, before it came to this one
    try:
        handle = _Met.handle or meet_early(max(timeout, LEAST_START) if is_replaced else timeout)
        if size not in (None, handle.size):
            raise ValueError(f"the program states a world size of {size}, but its launcher started {handle.size} ranks")
        _Met.store = SpareStore(handle, timeout, _Met.machines, serves_master=is_replaced)
    except BaseException:
        end_meeting()
        raise
    return _Met.store, handle.rank, handle.size


def create_group(options: Any, backend_options: object, replaced: str | None = None) -> Any:
    labels.follow()
    ranks = list(options.global_ranks_in_group)
    if not ranks and options.group_size > 1:
        variables.export_device()
        alone.check_accelerate(options.group_size)
    try:
        adapt = adapter_for(options, backend_options, replaced)
    except BaseException:
        end_meeting()
        raise
    start_timeout, store, local_rank = max(options.timeout, LEAST_START) if replaced else options.timeout, None, None
    if ranks and (world := handle_of(default_group())) is not None:
        handle = world.subgroup(ranks, timeout_ms(start_timeout))
    elif not ranks and _Met.store is not None:
        handle, store, _Met.handle, _Met.store = _Met.handle, _Met.store, None, None
    else:
        end_meeting()
        handle, local_rank = (
            _connect_beside_gloo(options) if replaced == "gloo" else _connect(options, Meeting(options.store, start_timeout))
        )
    if milliseconds := timeout_ms(options.timeout):
        handle.set_timeout(milliseconds)
    group = adapt(handle)
    # torch holds only the C++ half of a Python store.
    group.spare_store, group.stated_local_rank = store, local_rank
    return group


def _connect_beside_gloo(options: Any) -> tuple[Handle, int | None]:
    """A member without ringd puts its address for Gloo in the store. A rank that sees one takes Gloo, which the next sees in turn."""

    def look_for_gloo(rank: int) -> None:
        if options.store.check([f"0/{rank}"]):
            raise replace.Outsider(f"its rank {rank} does not take ringd")

    meeting = Meeting(options.store, max(options.timeout, LEAST_START), look_for_gloo)
    try:
        return _connect(options, meeting, is_guest=True)
    except (Absence, replace.Outsider):
        raise
    except Error as error:
        if _settings.is_elastic():
            raise
        if meeting.is_over:
            # The other ranks may take longer to give up than Gloo would wait for them.
            again = Meeting(dist.PrefixStore("unavailable/", options.store), 2 * LEAST_START)
            with contextlib.suppress(Absence):
                again.attend(options.group_rank, options.group_size, "", launched=True)
        raise replace.Unavailable(f"ringd could not start: {error}") from error


def _connect(options: Any, meeting: Meeting, *, is_guest: bool = False) -> tuple[Handle, int | None]:
    """It also returns the local rank, where the launcher does not know that."""
    member = Member(options.group_rank, options.group_size, not options.global_ranks_in_group)
    found, config = identity(), _config(options.timeout, options.timeout)
    launched, local_rank = _is_launched(found, member), None
    if not (launched and _settings.is_elastic()):
        local_rank = plan_job(config, member, meeting, is_guest=is_guest)
    if member.is_default and found.rank == 0 and not children.is_child():
        alone.check_size(member.size, found.size)
    handle = Handle.connect(config)
    if launched and not is_guest:
        known = found.local_rank if found.local_rank >= 0 else local_rank
        variables.export_ranks(member.rank, member.size, known, found.local_size or config.local_size or None)
    return handle, local_rank if not launched or found.local_rank < 0 else None


def _is_launched(found: _library.Identity, member: Member) -> bool:
    return member.is_default and found.launcher != b"none" and _agrees(found, member.rank, member.size) and not children.is_child()


def _launcher_names_job(found: _library.Identity, is_guest: bool) -> bool:
    """MASTER_ADDR may be spelled differently on each node, and brings no secret. A user's own name for the job still counts."""
    # An MPI's launcher names the job over PMI, which can keep the program's own MPI_Init from working.
    if found.launcher == b"torchrun" or (is_guest and found.launcher not in (b"ringd", b"slurm", b"plain")):
        return bool(os.environ.get("RINGD_JOB") or os.environ.get("RINGD_JOIN"))
    return bool(found.launcher != b"plain")


def plan_job(config: _library.Config, member: Member, meeting: Meeting, *, is_guest: bool) -> int | None:
    """Puts a unique id in the config, unless the launcher knows all ranks. With one, it returns the local rank."""
    found, node = identity(), f"{machine()}/{os.environ.get('RINGD_NODE_NAME', '')}"
    place = meeting.attend(member.rank, member.size, node, launched=_is_launched(found, member) and _launcher_names_job(found, is_guest))
    if is_guest:
        config.start_timeout_ms = 0  # all ranks are here now, and the program can do without ringd
    if place.unique_id is None:
        return None
    config.unique_id = place.unique_id.encode().ljust(_library.UNIQUE_ID_BYTES, b"\0")
    config.rank, config.size, config.local_size = member.rank, member.size, place.local_size
    return place.local_rank
