"""Tells the sums of gradients, which --compress rounds, from all others. Only the code that makes a call knows what it sums."""

import os
import sys
from types import FrameType

import torch

from ringd import _log
from ringd._compress import Compression
from ringd._handle import Handle
from ringd._torch import private
from ringd._torch.carry.buffers import Buffer

_ROUNDED_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.complex64)
# Modules that only pass a call on.
_RELAYS = ("ringd._torch.carry.", *private.RELAYS, "deepspeed.comm.", "deepspeed.utils.nvtx")
_HOOKS = (*private.DDP_CALLERS, ("ringd._torch.carry.hook", "shared_memory_hook"))
_DEEPSPEED_CALLERS = ("allreduce_bucket", "gradient_reduction_w_predivide", "__avg_scatter_contiguous_grads", "_torch_reduce_scatter_fn")


class _Found:
    """Whether this process has met a sum of gradients."""

    any = False


def _caller() -> tuple[str, str] | None:
    """The module and the function that have made the present call. A thread of torch's own has none."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        caller = str(frame.f_globals.get("__name__")), frame.f_code.co_name
        if caller in _HOOKS or not caller[0].startswith(_RELAYS):
            return caller
        frame = frame.f_back
    return None


def compression(handle: Handle, form: str, op: str, data: Buffer) -> Compression | None:
    """Returns how the present call's input is to be rounded, if it is a gradient."""
    if op not in ("sum", "avg") or data.tensor.dtype not in _ROUNDED_TYPES:
        return None
    caller = _caller()
    module, function = caller or private.BACKWARD_CALLER
    if caller in _HOOKS or ((module, function) == private.BACKWARD_CALLER and private.is_in_reducer()):
        owner = data.tensor.untyped_storage()
    elif module == private.FSDP2_COLLECTIVES or (module.startswith("deepspeed.runtime.") and function in _DEEPSPEED_CALLERS):
        owner = None  # their buffers are new each time, or hold other gradients from call to call
    else:
        return None
    _Found.any = True
    return handle.buffers.compression(form, owner, data.address)


def warn_if_none(pid: int) -> None:
    if not _Found.any and os.getpid() == pid:
        _log.write("warn", "--compress has rounded nothing, since this job has summed no gradients through DDP, FSDP2 or DeepSpeed")
