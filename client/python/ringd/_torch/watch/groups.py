"""Gives each backend of a torch group an order, from the making of the group to its end.

Each order is a group of ringd's. Those form on a thread of their own, since NCCL lets a rank make a group without waiting
for the others.
"""

import atexit
import contextlib
import functools
import multiprocessing.util
import os
import queue
import sys
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from ringd import _library, _log, _stacks
from ringd._errors import Error
from ringd._handle import Handle
from ringd._torch import lookup, patch, private
from ringd._torch.carry.collectives import timeout_ms
from ringd._torch.start.labels import label_of
from ringd._torch.start.meeting import Meeting
from ringd._torch.start.rendezvous import LEAST_START, Member, plan_job
from ringd._torch.watch import hook, progress
from ringd._torch.watch.monitor import Monitor
from ringd._torch.watch.order import COLLECTIVE, Order

# These have no store to meet in, or no other ranks.
_UNWATCHABLE = ("mpi", "fake")
# A rank on which ringd cannot start has gone on, and waits for this one in its first call.
_FORMING_SECONDS = 5


class _Abandoned(Error):
    """The job has ended before its group had formed."""


class Watched:
    """A torch group. ``dispatcher`` is the group that passes its calls to the watched backends, and usually the same."""

    def __init__(self, group: Any, dispatcher: Any, orders: dict[str, Order], job: "_Job") -> None:
        self.group, self.dispatcher, self.orders, self._job = group, dispatcher, list(dict.fromkeys(orders.values())), job
        lookup.watched[id(group)], hook.orders[id(dispatcher)] = self, orders

    def formed(self) -> Handle | None:
        """Waits for all groups so far, since the ranks must make ringd's subgroups in one order."""
        self._job.newest.formed.wait()
        return self.orders[0].handle


class _Job:
    """Lasts as long as the default group."""

    current: "_Job | None" = None

    def __init__(self, carried: Handle | None) -> None:
        # The parent of all subgroups.
        self.root = carried
        self.newest: Order
        self.has_ended = False
        self.monitor = Monitor(self.retire_destroyed)
        self._lock = threading.Lock()
        self._forming: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        # Held while that thread may be inside torch.
        self.meeting = threading.Lock()
        threading.Thread(target=self._form_all, name="ringd-form", daemon=True).start()

    def form(self, order: Order, make: Callable[[], Handle | None]) -> None:
        self.newest = order
        self.monitor.add(order)
        self._forming.put(functools.partial(_form, order, make))

    def _form_all(self) -> None:
        for form in iter(self._forming.get, None):
            form()

    def retire_destroyed(self) -> None:
        with self._lock:
            for watched in [watched for watched in list(lookup.watched.values()) if watched.group not in private.open_groups()]:
                del lookup.watched[id(watched.group)], hook.orders[id(watched.dispatcher)]
                self.monitor.retire(watched.orders)

    def end(self) -> None:
        _Job.current = None
        self.monitor.finish()
        _forget()
        self.has_ended = True
        self._forming.put(None)
        with self.meeting:
            pass  # the forming thread has left torch, which would abort the process if Python exited


def _form(order: Order, make: Callable[[], Handle | None]) -> None:
    handle = None
    try:
        handle = make()
    except _Abandoned:
        pass
    except Exception as error:
        if _Job.current is not None:
            _log.write("warn", f"a group of {order.backend} runs unwatched: {error}")
    order.begin(handle)


def announce(store: dist.Store, rank: int, backend: str) -> None:
    """Comes before the default group is made. Gloo then waits for all ranks, after which each can tell whether all have ringd."""
    if "gloo" in lookup.backends_in(c10d.BackendConfig(dist.Backend(backend))).values():
        store.set(f"ringd/watching/{rank}", "")


def watch(group: Any, ranks: list[int], store: dist.Store | None, timeout: timedelta) -> None:
    """Takes a group that torch has just made. ``ranks`` is empty for the default one."""
    if not ranks:
        _end_job()
    if not isinstance(group, dist.ProcessGroup) or id(group) in lookup.watched:
        return
    carried = getattr(lookup.backend_of(group), "_handle", None)
    dispatcher = getattr(getattr(group, "_others", None), "group", group)
    orders = _new_orders(group, dispatcher, is_default=not ranks)
    has_met = any(order.backend == "gloo" for order in orders.values()) and os.environ.get("TORCH_GLOO_LAZY_INIT", "0") == "0"
    if not ranks and (carried is not None or (orders and _all_take_part(store, group, has_met))):
        _begin_job(carried, orders, group.rank())
    if (job := _Job.current) is None or not orders:
        return
    hook.install()
    watched, call_timeout_ms = Watched(group, dispatcher, orders, job), timeout_ms(max(timeout, LEAST_START))
    for order in watched.orders:
        if not ranks and carried is None and order is watched.orders[0]:
            assert store is not None
            meeting_store = store if has_met else _own_connection(store)
            job.form(order, functools.partial(_connect, job, meeting_store, Member(group.rank(), group.size(), True), timeout))
        else:
            job.form(order, functools.partial(_subgroup, job, ranks or range(group.size()), call_timeout_ms, label_of(group)))
    if has_met:
        # It takes milliseconds now that all ranks are here, and Gloo may end a rank in its first call.
        job.newest.formed.wait(min(_FORMING_SECONDS, timeout.total_seconds() / 2))


def _new_orders(group: Any, dispatcher: Any, *, is_default: bool) -> dict[str, Order]:
    """Devices share an order if they share a backend. The CPU comes last, so that the job's own group is that of the GPUs."""
    names, by_backend, orders = lookup.backends_in(private.backend_config(group)), dict[Any, Order](), {}
    for device, backend in sorted(private.backends_of(dispatcher), key=lambda pair: (pair[0] == "cpu", pair[0])):
        if device not in names or hasattr(backend, "_handle"):
            continue
        if names[device] in _UNWATCHABLE or type(dispatcher) is not dist.ProcessGroup:
            if is_default and group.rank() == 0:
                _log.write("warn", f"this job runs unwatched: ringd cannot watch the backend {names[device]!r}")
            return {}
        orders[device] = by_backend.setdefault(backend, Order(names[device], group.size()))
    return orders


def _all_take_part(store: Any, group: Any, has_met: bool) -> bool:
    if has_met and not store.check([f"ringd/watching/{rank}" for rank in range(group.size())]):
        _log.write("info", "this group runs unwatched, since one of its ranks does not take ringd", shown_by_default=True)
        return False
    return True


def _begin_job(carried: Handle | None, orders: dict[str, Order], rank: int) -> None:
    _follow_endings()
    _stacks.share()
    _Job.current = _Job(carried)
    if rank == 0 and orders:
        _say_watched(" and ".join(dict.fromkeys(order.backend for order in orders.values())))


@functools.cache
def _say_watched(backends: str) -> None:
    _log.write("info", f"ringd watches this job's {backends}")


def _own_connection(store: dist.Store) -> dist.Store:
    """NCCL's first call waits for rank 0 inside the store, which holds up all else on that connection."""
    try:
        return store.clone()
    except RuntimeError:  # a store of the program's own
        return store


def _connect(job: _Job, store: dist.Store, member: Member, timeout: timedelta) -> Handle:
    def stop_with_job(_: int = 0) -> None:
        if job.has_ended:
            raise _Abandoned

    config = _library.Config(timeout_ms=timeout_ms(max(timeout, LEAST_START)))
    with job.meeting:
        stop_with_job()
        plan_job(config, member, Meeting(dist.PrefixStore("watch/", store), max(timeout, LEAST_START), stop_with_job), is_guest=True)
    job.root = Handle.connect(config, for_this_thread=False)
    return job.root


def _subgroup(job: _Job, ranks: Sequence[int], call_timeout_ms: int, label: str) -> Handle | None:
    if job.root is None or job.root.closed:
        return None
    handle = job.root.subgroup(ranks, call_timeout_ms)
    if label:
        handle.set_label(label)
    return handle


@functools.cache
def _follow_endings() -> None:
    patch.wrap("destroy_process_group", _destroy)
    if hasattr(c10d, "shrink_group"):
        patch.wrap("shrink_group", _shrink)
    atexit.register(_exit)
    os.register_at_fork(after_in_child=_forget)
    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, _exit_worker, exitpriority=0)


def _destroy(stock: Callable[..., Any], given: dict[str, Any]) -> None:
    is_whole = given.get("group") in (None, lookup.default_group())
    if is_whole:
        _end_job(sys.exc_info()[1])
    stock(**given)
    if _Job.current is not None:
        _Job.current.retire_destroyed()
    # The program may follow this with os._exit, which nothing could turn into a failure.
    if is_whole and sys.exc_info()[1] is None:
        _library.check(_library.quick()["private_check_watch"]())


def _shrink(stock: Callable[..., Any], given: dict[str, Any]) -> Any:
    """A program that goes on without some ranks must not be ended for their loss."""
    if _Job.current is not None:
        _log.write("info", "ringd no longer watches this job, which shrinks its group by itself", shown_by_default=True)
    _end_job()
    return stock(**given)


def _all_orders() -> list[Order]:
    return [order for watched in list(lookup.watched.values()) for order in watched.orders]


def _end_job(error: BaseException | None = None) -> None:
    """``error`` is what is ending the program. Gloo tells only the program of a send or receive that has failed."""
    if (job := _Job.current) is None:
        return
    for order in _all_orders():
        order.ends_by_error = isinstance(error, Exception)
        if type(error) in progress.BACKEND_ERRORS and order.messengers:
            order.failure = order.failure or str(error)
    job.end()


def _exit(error: BaseException | None = None) -> None:
    error = error or getattr(sys, "last_value", None)
    if _Job.current is not None and isinstance(error, Exception):
        # The other ranks would take a plain goodbye to mean that this rank has done its part of the running call.
        for order in _all_orders():
            if order.handle is not None and order.backend != "gloo" and order.running() == COLLECTIVE and order.report(COLLECTIVE) is None:
                with contextlib.suppress(Error):
                    order.handle.abort(f"it ended with {type(error).__name__} while its backend ran a call")
    _end_job(error)


def _exit_worker() -> None:
    """multiprocessing ends a forked process without running what the C library does at exit."""
    _exit(sys.exc_info()[1])
    _log.flush_stdout()
    _library.quick()["private_exit_if_mismatched"]()


def _forget() -> None:
    _Job.current = None
    lookup.watched.clear()
    hook.orders.clear()
