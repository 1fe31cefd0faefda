"""Follows the optimizers' steps and the scaling of the loss, so that ringd can name what raises no error."""

import contextlib
import functools
import sys
import weakref
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ringd._handle import Handle
from ringd._torch import private, replicas

# A scaler that starts far too high needs about 30 tries. One that skips more steps in a row will not recover.
_MOST_SKIPPED = 50
_MOST_OPTIMIZERS, _COMPARE_EVERY = 4, 1024
# These scale the loss with classes of their own.
_SCALING_PACKAGES = ("deepspeed", "megatron", "apex")


class _Training:
    # Each optimizer's steps, and the job's steps at its last.
    optimizers: ClassVar["weakref.WeakKeyDictionary[torch.optim.Optimizer, tuple[int, int]]"] = weakref.WeakKeyDictionary()
    steps = skipped = calls = compared = 0
    # The group that has been told of the scaling.
    scaled: Handle | None = None


def _handle() -> Handle | None:
    """The job's group, unless the caller is being traced or captured."""
    if torch.compiler.is_compiling() or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        return None
    return next((root for root in Handle.roots if root.is_ours()), None)


def _are_finite(optimizer: torch.optim.Optimizer) -> bool:
    """A sharded parameter would make a collective."""
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return all(bool(private.local_part(parameter).isfinite().all()) for parameter in parameters)


def _count_step(handle: Handle, optimizer: torch.optim.Optimizer) -> None:
    _Training.steps += 1
    if handle.stepped():
        if getattr(optimizer, "found_inf", False):
            return  # a fused optimizer is called also for the steps that it skips
        handle.note(has_harmed=not _are_finite(optimizer))
    _Training.skipped = 0


def _is_time_to_compare(count: int) -> bool:
    """Reading a GPU's weights waits for it. So that gets ever rarer, even in a program that keeps making optimizers."""
    _Training.calls += 1
    if count & (count - 1) == 0 and _Training.compared < _MOST_OPTIMIZERS * _Training.calls.bit_length():
        _Training.compared += 1
        return True
    return count % _COMPARE_EVERY == 0 and not torch.cuda.is_initialized()


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if (handle := _handle()) is None:
        return
    # Nothing here may fail the program. A NaN has no place in a note either.
    with contextlib.suppress(Exception):
        count, last = _Training.optimizers.get(optimizer, (0, _Training.steps if not _Training.optimizers else -1))
        # With several optimizers, a step of the job has ended when one of them steps a second time.
        if last == _Training.steps:
            _count_step(handle, optimizer)
        _Training.optimizers[optimizer] = count + 1, _Training.steps
        if _is_time_to_compare(count + 1):
            for replica in replicas.describe(optimizer, count + 1):
                handle.note(replica=replica)


def _expect_overflows(handle: Handle | None) -> None:
    if handle is not None and handle is not _Training.scaled:
        _Training.scaled = handle
        handle.note(is_scaled=True)


def _follow_scaler(method: str) -> None:
    stock = getattr(torch.GradScaler, method)

    @functools.wraps(stock)
    def tell_and_call(self: torch.GradScaler, *arguments: Any, **named: Any) -> Any:
        if (handle := _handle()) is not None:
            _expect_overflows(handle)
            _Training.skipped += arguments == ("update",)
            # Only the last try counts, since the first may have been a usual overflow of all ranks.
            if arguments == ("update",) and _Training.skipped in (_MOST_SKIPPED - 1, _MOST_SKIPPED):
                handle.note(has_harmed=_Training.skipped == _MOST_SKIPPED)
        return stock(self, *arguments, **named)

    setattr(torch.GradScaler, method, tell_and_call)


@functools.cache
def _install() -> None:
    if torch.__version__ >= "2.8":
        private.hide_from_dynamo(_after_step)
    register_optimizer_step_post_hook(_after_step)
    replicas.follow()
    for method in private.SCALER_STARTS, private.SCALER_CHECKS:
        _follow_scaler(method)


def follow() -> None:
    """Is called once the default group has been made."""
    _install()
    if _Training.scaled is not None or any(name in sys.modules for name in _SCALING_PACKAGES):
        _expect_overflows(_handle())
