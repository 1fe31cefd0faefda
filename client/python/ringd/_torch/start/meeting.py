"""How ranks that share only torch's store agree on a job.

torchrun keeps its store from one attempt to the next, and its agents count attempts differently. So no key can be trusted
for its name. Rank 0 calls a roll with a fresh word, each rank answers under that word with one of its own, and gets
its reply under the latter. Nobody blocks in the store, which would hold up every other thread that uses it.
"""

import collections
import json
import math
import secrets
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from ringd._errors import Error
from ringd._launcher import unique_id

_ROLL = "ringd/roll"
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.001, 0.2


class Absence(Error):
    """A rank has not come in time."""


class Place(NamedTuple):
    """The job has no unique id if the launcher knows all its ranks."""

    unique_id: str | None
    local_rank: int
    local_size: int


class Meeting:
    """``while_awaiting`` is called again and again with a rank that has yet to answer, and may end the meeting by raising."""

    def __init__(self, store: dist.Store, timeout: timedelta, while_awaiting: Callable[[int], None] = lambda _: None) -> None:
        self._store, self._timeout, self._while_awaiting = store, timeout, while_awaiting
        self._deadline = time.monotonic() + (timeout.total_seconds() or math.inf)
        self.is_over = False

    def attend(self, rank: int, size: int, node: str, *, launched: bool) -> Place:
        place = self._call_roll(size, node, launched) if rank == 0 else self._answer(rank, node, launched)
        self.is_over = True
        return place

    def _answer(self, rank: int, node: str, launched: bool) -> Place:
        store, word, answered = self._store, secrets.token_hex(16), b""
        reply = f"ringd/reply/{word}"
        for _ in self._until(reply, 0):
            if store.check([_ROLL]) and (roll := store.get(_ROLL)) != answered:
                store.set(f"ringd/answer/{roll.decode()}/{rank}", json.dumps([word, node, launched]))
                answered = roll
        place = Place(*json.loads(store.get(reply)))
        store.set(reply, "")  # it holds the job's secret
        return place

    def _call_roll(self, size: int, node: str, launched: bool) -> Place:
        store, roll, answers = self._store, secrets.token_hex(16), [["", node, launched]]
        store.set(_ROLL, roll)
        for peer in range(1, size):
            answer = f"ringd/answer/{roll}/{peer}"
            for _ in self._until(answer, peer):
                pass
            answers.append(json.loads(store.get(answer)))
        words, nodes, votes = zip(*answers, strict=True)
        job, sizes, placed = None if all(votes) else unique_id(), collections.Counter[str](nodes), collections.Counter([node])
        for word, peer_node in zip(words[1:], nodes[1:], strict=True):
            store.set(f"ringd/reply/{word}", json.dumps(Place(job, placed[peer_node], sizes[peer_node])))
            placed[peer_node] += 1
        return Place(job, 0, sizes[node])

    def _until(self, key: str, writer: int) -> Iterator[None]:
        pause = _FIRST_PAUSE_SECONDS
        while not self._store.check([key]):
            yield
            self._while_awaiting(writer)
            if time.monotonic() > self._deadline:
                missing = f"rank {writer} has not come" if writer else "rank 0 has not heard from all ranks"
                raise Absence(f"{missing} through torch's store within {self._timeout}; did every rank ask for the ringd backend?")
            time.sleep(pause)
            pause = min(1.2 * pause, _LONGEST_PAUSE_SECONDS)
