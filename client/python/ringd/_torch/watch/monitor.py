"""One thread that tells the library what the watched backends are doing, and closes the orders of groups that are gone."""

import random
import sys
import threading
import time
from collections.abc import Callable, Sequence

from ringd import _log
from ringd._torch.watch import progress
from ringd._torch.watch.order import COLLECTIVE, MESSAGE, URGENT, Order, is_send_or_recv

_TICK_SECONDS = 0.1
# How long an order that closes waits: for the other ranks to make its last collectives, for the partners of its sends
# and receives, which may never come, and for the cause of a failure.
_COLLECTIVE_SECONDS, _MESSAGE_SECONDS, _FAILURE_SECONDS = 10, 0.5, 1


class Monitor:
    """``before_tick`` may retire orders."""

    def __init__(self, before_tick: Callable[[], None]) -> None:
        self._before_tick = before_tick
        # Guards the orders, and is held for a whole tick.
        self._lock = threading.RLock()
        self._open: list[Order] = []
        self._retired: dict[Order, float] = {}
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="ringd-watch", daemon=True)
        self._thread.start()

    def add(self, order: Order) -> None:
        with self._lock:
            self._open.append(order)

    def retire(self, orders: Sequence[Order]) -> None:
        """Closes them once their calls have been compared."""
        with self._lock:
            for order in orders:
                self._open.remove(order)
                self._retired[order] = time.monotonic()

    def finish(self) -> None:
        """Closes all orders. A thread that is inside torch when Python exits would abort the process."""
        self._stopped.set()
        self._thread.join()
        self.retire(self._open[::-1])
        while self._close_retired():
            time.sleep(0.002)

    def _run(self) -> None:
        # A fixed period could fall in step with the job's, and so give unfair samples of the time that it spends in calls.
        pauses = random.Random()
        while not self._stopped.wait(_TICK_SECONDS * pauses.uniform(0.75, 1.25)):
            self._before_tick()
            with self._lock:
                self._report()
            self._close_retired()

    def _report(self) -> None:
        running = [order.running() for order in self._open]
        for order, kind in zip(self._open, running, strict=True):
            if order.report(kind or (0 if any(running) else _awaits_message(order))) is not None:
                _log.flush_stdout()

    def _close_retired(self) -> bool:
        """Returns whether any is left."""
        with self._lock:
            done = [order for order, since in self._retired.items() if _may_close(order, time.monotonic() - since)]
            # The first order is the parent of the others, and must outlast their forming.
            if any(not order.formed.is_set() and order not in done for order in self._retired):
                return True
            for order in done:
                del self._retired[order]
        for order in done:
            order.close()
        return bool(self._retired)


def _awaits_message(order: Order) -> int:
    if order.has_device_messages:
        return order.uncompared & MESSAGE
    if not (order.uncompared & MESSAGE or Order.messaging is order):
        return 0
    frames = sys._current_frames()
    order.messengers &= frames.keys()
    waits = [frame for thread in order.messengers.copy() if (frame := frames.get(thread)) and progress.is_in_wait(frame)]
    # Any object may have a method of that name. With no message unmatched and no fault, only torch's own send and recv count.
    return MESSAGE if any(order.uncompared & MESSAGE or order.has_fault or is_send_or_recv(frame) for frame in waits) else 0


def _may_close(order: Order, waited: float) -> bool:
    if waited > _COLLECTIVE_SECONDS:
        return True
    if not order.formed.is_set():
        return not order.has_early_calls()
    if order.handle is None or order.report(order.running() | URGENT) is not None:
        return True
    awaits_cause = order.failure is not None and waited < _FAILURE_SECONDS
    return not (order.uncompared & COLLECTIVE or (order.uncompared & MESSAGE and waited < _MESSAGE_SECONDS) or awaits_cause)
