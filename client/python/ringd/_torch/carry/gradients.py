"""Tells the sums of gradients, which --compress rounds, from all others. Only the code that makes a call knows what it sums."""

import os
import sys
import traceback
from types import FrameType

import torch

from ringd import _log
from ringd._compress import Compression
from ringd._handle import Handle
from ringd._torch import private
from ringd._torch.carry.buffers import Buffer

_ROUNDED_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.complex64)
# Modules that only pass a call on. The first are those of the Python functions for collectives.
_FUNCTIONS = (*private.COLLECTIVE_MODULES, "deepspeed.comm.")
_RELAYS = (*_FUNCTIONS, *private.MODE_MODULES, "ringd._torch.carry.", "deepspeed.utils.nvtx")
_HOOKS = (*private.DDP_CALLERS, ("ringd._torch.carry.hook", "shared_memory_hook"))
_DEEPSPEED_CALLERS = ("allreduce_bucket", "gradient_reduction_w_predivide", "__avg_scatter_contiguous_grads", "_torch_reduce_scatter_fn")


class _Found:
    """Whether this process has met a sum of gradients."""

    any = False


def _has_intercepted(frame: FrameType) -> bool:
    """A mode such as FlopCounterMode gets each call, and makes it again. It may be active on some ranks alone."""
    code = frame.f_code
    if code.co_name not in ("__torch_dispatch__", "__torch_function__") or code.co_argcount < 2:
        return False
    function = frame.f_locals.get(code.co_varnames[1])
    return getattr(function, "namespace", None) == "c10d" or getattr(function, "__module__", None) in private.COLLECTIVE_MODULES


def _caller() -> tuple[str, str] | None:
    """The module and the function that have made the present call, or None if C++ has made it during a backward pass."""
    frames: list[FrameType] = []
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        frames.append(frame)
        if _has_intercepted(frame):
            frames.clear()
    is_from_python = False
    for frame in frames:
        caller = str(frame.f_globals.get("__name__")), frame.f_code.co_name
        if caller == private.BACKWARD_CALLER:
            break
        if caller in _HOOKS or not caller[0].startswith(_RELAYS):
            return caller
        is_from_python |= caller[0].startswith(_FUNCTIONS)
    return ("", "") if is_from_python else None


def compression(handle: Handle, form: str, op: str, data: Buffer) -> Compression | None:
    """Returns how the present call's input is to be rounded, if it is a gradient."""
    if op not in ("sum", "avg") or data.tensor.dtype not in _ROUNDED_TYPES:
        return None
    caller = _caller()
    module, function = caller or ("", "")
    if caller in _HOOKS or (caller is None and private.is_in_reducer()):
        owner = data.tensor.untyped_storage()
    elif module == private.FSDP2_COLLECTIVES or (module.startswith("deepspeed.runtime.") and function in _DEEPSPEED_CALLERS):
        owner = None  # their buffers are new each time, or hold other gradients from call to call
    else:
        return None
    _Found.any = True
    return handle.buffers.compression(form, owner, data.address, data.count)


def warn_if_none(pid: int) -> None:
    if not _Found.any and os.getpid() == pid:
        _log.write("warn", "--compress has rounded nothing, since this job has summed no gradients through DDP, FSDP2 or DeepSpeed")
