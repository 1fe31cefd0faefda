"""Tells torch of the backend, and steps in where a program makes its groups. The rest is imported only when it is needed."""

import atexit
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from ringd import _log, _notes, _settings
from ringd._torch import patch, private
from ringd._torch.lookup import NAME, backend_of, backends_in
from ringd._torch.start import alone, children, replace, supplied

# Before this release, a hook is not told which calls block.
_OLDEST_WATCHED = "2.8"


class _Job:
    """What was decided as the default group was made."""

    pid = 0
    replaces = watches = False
    # The backend that init_process_group was asked for, while it runs.
    asked: str | None = None


def register() -> None:
    if private.is_registered(NAME):
        return
    dist.Backend.register_backend(NAME, _create_group, extended_api=True, devices=["cpu", "cuda"])
    dist.register_rendezvous_handler(NAME, _by_launcher)
    # torch would demand MASTER_ADDR before it asks any backend, and tells a rendezvous handler of no backend.
    patch.wrap("init_process_group", _init)
    supplied.inherit()
    _notes.follow_optimizers()
    if replace.is_wanted() and not children.is_child():
        replace.export_early()


def _init(stock: Callable[..., Any], given: dict[str, Any]) -> Any:
    if dist.is_initialized():
        return stock(**given)  # which refuses
    is_rank, asked = not children.is_child(), str(given.get("backend") or "undefined").lower()
    if is_rank and given.get("enable_reconfigure") and (replace.is_wanted() or _settings.is_on("RINGD_WATCH")):
        _log.write("info", "ringd leaves this job alone, since it changes its group's members by itself", shown_by_default=True)
        is_rank = False
    _Job.pid, _Job.replaces, _Job.watches = os.getpid(), is_rank and replace.is_wanted(), is_rank and _wants_watching()
    is_named, is_replaced = NAME in backends_in(asked).values(), _Job.replaces and replace.stand_in_for(asked) is not None
    alone.note_group()
    _notes.arrived()
    if (
        os.environ.get("RINGD_HANG_AFTER")
        and is_rank
        and not (_Job.watches or is_replaced or is_named)
        and supplied.peek("RANK") in ("", "0")
    ):
        _log.write("warn", "--hang-after does nothing, since ringd sees none of this job's calls: add --watch")
    if _settings.compression() and is_rank and supplied.peek("RANK") in ("", "0"):
        _check_compression(is_carried=is_replaced or is_named)
    if children.is_worker() and given.get("world_size", -1) not in (-1, int(supplied.peek("WORLD_SIZE") or -1)):
        supplied.withdraw(*supplied.RANKS)  # they are those of the process that has spawned the ranks
    if is_replaced and asked == "mpi":
        # torch ignores these for MPI, whose launcher knows better. It would also want to be built with MPI.
        given = {name: value for name, value in given.items() if name not in ("rank", "world_size", "init_method", "store")}
        given["backend"] = "gloo"
    if given.get("store") is None and (is_named or is_replaced):
        from ringd._torch.start.rendezvous import choose_method

        choose_method(given, is_replaced=is_replaced and asked != "mpi")
    if _Job.replaces or _Job.watches:
        _step_in()
    _Job.asked = asked
    try:
        stock(**given)
    finally:
        _Job.asked = None
    if _Job.replaces or _Job.watches or is_named or any(map(supplied.is_ours, supplied.RANKS)):
        children.become_member()
    if _Job.replaces:
        from ringd._torch.start.rendezvous import end_meeting

        end_meeting()
    if _Job.replaces or _Job.watches or is_named:
        from ringd._torch import steps

        steps.follow()


@functools.cache
def _check_compression(*, is_carried: bool) -> None:
    if not is_carried:
        _log.write("warn", "--compress does nothing, since ringd carries none of this job's calls: it needs --replace-backend, and CPUs")
        return
    from ringd._torch.carry import gradients

    atexit.register(gradients.warn_if_none, os.getpid())


def _wants_watching() -> bool:
    if not _settings.is_on("RINGD_WATCH"):
        return False
    if _settings.is_elastic():
        raise ValueError("RINGD_WATCH cannot go with RINGD_MIN_RANKS")
    if torch.__version__ < _OLDEST_WATCHED and supplied.peek("RANK") in ("", "0"):
        _log.write(
            "warn", f"this job runs unwatched: ringd needs torch {_OLDEST_WATCHED} or later for that, and this is {torch.__version__}"
        )
    return bool(torch.__version__ >= _OLDEST_WATCHED)


@functools.cache
def _step_in() -> None:
    patch.wrap(private.MAKE_GROUP, _make_group)
    patch.wrap("split_group", _split_group)


def _is_the_jobs(given: dict[str, Any]) -> bool:
    """Some libraries make a group with outsiders, such as a server, past init_process_group and on a store of their own."""
    if os.getpid() != _Job.pid:
        return False
    if not given["global_ranks_in_group"]:
        return _Job.asked is not None
    return dist.is_initialized() and given["store"] is private.default_store()


def _make_group(stock: Callable[..., Any], given: dict[str, Any]) -> Any:
    if not _is_the_jobs(given):
        return stock(**given)
    ranks = list(given["global_ranks_in_group"])
    if _Job.watches:
        from ringd._torch.watch import groups

        if not ranks:
            groups.announce(given["store"], given["group_rank"], given["backend"])
    asked = "mpi" if _Job.asked == "mpi" else given["backend"]
    group, store = replace.make_group(stock, given, asked) if _Job.replaces else stock(**given)
    if not ranks and backend_of(group) is None and replace.stand_in_for(asked):
        _Job.replaces = False  # what has kept ringd from the default group holds for its subgroups
    if _Job.watches:
        groups.watch(group, ranks, given["store"], given["timeout"])
    return group, store


def _split_group(stock: Callable[..., Any], given: dict[str, Any]) -> Any:
    group = stock(**given)
    if _Job.watches and os.getpid() == _Job.pid and isinstance(group, dist.ProcessGroup):
        from ringd._torch.watch import groups

        groups.watch(group, dist.get_process_group_ranks(group), None, given.get("timeout") or dist.default_pg_timeout)
    return group


def _by_launcher(url: str, **options: Any) -> Iterator[Any]:
    from ringd._torch.start.rendezvous import meet_by_launcher

    yield meet_by_launcher(url, options.get("timeout", dist.default_pg_timeout))


def _create_group(options: Any, backend_options: object) -> Any:
    from ringd._torch.start.rendezvous import create_group

    return create_group(options, backend_options)
