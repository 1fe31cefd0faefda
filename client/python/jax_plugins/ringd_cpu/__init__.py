"""Has ringd carry the CPU collectives of a JAX program that runs under ``ringd run --replace-backend``.

JAX calls ``initialize`` in every program, before it makes its backends. This package needs nothing of the package ``ringd``, since
``ringd run`` also brings it to a Python that lacks that one. client/jax has the library behind it.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
import sys
from collections.abc import Callable
from typing import Any

_ON = ("1", "t", "T", "true", "True", "TRUE")
# JAX itself waits two minutes for a process that is slow to make its backend.
_MEETING_MS = 100_000
_meetings = itertools.count()


def initialize() -> None:
    if os.environ.get("RINGD_REPLACE_BACKEND") in _ON or os.environ.get("RINGD_WATCH") in _ON:
        from jax._src import xla_bridge

        cpu = xla_bridge._backend_factories["cpu"]
        xla_bridge._backend_factories["cpu"] = dataclasses.replace(cpu, factory=functools.partial(_make_client, cpu.factory))


def _make_client(stock: Callable[..., Any]) -> Any:
    from jax._src import distributed

    state = distributed.global_state
    if state.client is None or state.num_processes == 1:
        return stock()
    # All processes see these alike.
    try:
        platform = _accelerator()
        from .carrier import Carrier
    except Exception as error:
        why = f"this job's JAX is left alone, since ringd needs JAX 0.10 or later: {error!r:.300}"
    else:
        if platform:
            why = f"this job's JAX is left alone, since JAX runs it on {platform}"
        elif os.environ.get("RINGD_REPLACE_BACKEND") not in _ON:
            why = "this job's JAX is left alone, since ringd cannot watch JAX's own Gloo: give --replace-backend"
        else:
            chosen = Carrier(state.num_processes)
            if not (objection := _agree(state, chosen.try_out) or _agree(state, chosen.connect)):
                return chosen.serve(stock)
            chosen.withdraw()
            why = f"this job keeps JAX's own collectives, since {objection}"
    if state.process_id == 0 and sys.stderr is not None:
        print(f"ringd: {why}", file=sys.stderr, flush=True)
    return stock()


def _accelerator() -> str | None:
    """A plugin for GPUs is often installed where there is none."""
    from jax._src import config, hardware_utils, xla_bridge

    is_absent = {
        "cuda": lambda: not hardware_utils.has_visible_nvidia_gpu(),
        "rocm": lambda: not os.path.exists("/dev/kfd"),
        "tpu": lambda: not hardware_utils.num_available_tpu_chips_and_device_id()[0],
    }
    if listed := config.jax_platforms.value:
        return next((name for name in listed.split(",")[:1] if name != "cpu"), None)
    others = [name for name, backend in xla_bridge._backend_factories.items() if backend.priority > 0]
    return next((name for name in others if not is_absent.get(name, bool)()), None)


def _agree(state: Any, step: Callable[[], str | None]) -> str | None:
    """Takes a step on all processes, and gives all of them the first objection that any has."""
    name = f"ringd/{next(_meetings)}"
    try:
        objection = step()
    except Exception as error:
        objection = f"ringd cannot work with this JAX: {error!r:.300}"
    if objection:
        state.client.key_value_set(f"{name}/objections/{state.process_id}", objection)
    try:
        state.client.wait_at_barrier(name, _MEETING_MS)
    except Exception:  # JAX fails a barrier for all, also for those that come later
        return "one of its processes runs without ringd, or is over 100 s late"
    return min((text for _, text in state.client.key_value_dir_get(f"{name}/objections")), default=None)
