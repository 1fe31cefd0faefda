"""How ranks that share only torch's store agree on a job.

torchrun keeps its store from one attempt to the next, and its agents count attempts differently. So no key can be trusted
for its name. Rank 0 calls a roll with a fresh word, each rank answers under that word with one of its own, and gets
its reply under the latter.
"""

import collections
import json
import secrets
import time
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from ringd._errors import Error
from ringd._launcher import unique_id

_ROLL = "ringd/roll"
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.001, 0.2


class Place(NamedTuple):
    """The job has no unique id if the launcher knows all its ranks."""

    unique_id: str | None
    local_rank: int
    local_size: int


def meet(store: dist.Store, rank: int, size: int, node: str, *, launched: bool, timeout: timedelta) -> Place:
    if rank == 0:
        return _call_roll(store, size, node, launched)
    word, answered = secrets.token_hex(16), b""
    reply = f"ringd/reply/{word}"
    deadline, pause = time.monotonic() + (timeout.total_seconds() or float("inf")), _FIRST_PAUSE_SECONDS
    while not store.check([reply]):
        if (roll := _get(store, _ROLL, 0)) != answered:
            store.set(f"ringd/answer/{roll.decode()}/{rank}", json.dumps([word, node, launched]))
            answered, pause = roll, _FIRST_PAUSE_SECONDS
        if time.monotonic() > deadline:
            raise Error(f"rank 0 has not heard from all ranks within {timeout}; did every rank ask for the ringd backend?")
        time.sleep(pause)
        pause = min(1.5 * pause, _LONGEST_PAUSE_SECONDS)
    place = Place(*json.loads(store.get(reply)))
    store.set(reply, "")  # it holds the job's secret
    return place


def _call_roll(store: dist.Store, size: int, node: str, launched: bool) -> Place:
    store.set(_ROLL, roll := secrets.token_hex(16))
    answers = [("", node, launched), *(json.loads(_get(store, f"ringd/answer/{roll}/{peer}", peer)) for peer in range(1, size))]
    words, nodes, votes = zip(*answers, strict=True)
    job, sizes, placed = None if all(votes) else unique_id(), collections.Counter[str](nodes), collections.Counter([node])
    for word, peer_node in zip(words[1:], nodes[1:], strict=True):
        store.set(f"ringd/reply/{word}", json.dumps(Place(job, placed[peer_node], sizes[peer_node])))
        placed[peer_node] += 1
    return Place(job, 0, sizes[node])


def _get(store: dist.Store, key: str, writer: int) -> bytes:
    try:
        return store.get(key)
    except RuntimeError as error:
        raise Error(f"heard nothing from rank {writer} through torch's store; did every rank ask for the ringd backend?") from error
