"""All that the backend knows of where a tensor lives."""

import ctypes

import torch

from ringd._errors import Refusal

CPU = torch.device("cpu")


def stream_for(device: torch.device) -> int | None:
    """The CUDA stream that a call is ordered on, or None for host memory."""
    if device.type == "cpu":
        return None
    if device.type == "cuda":
        return int(torch.cuda.current_stream(device).cuda_stream)
    raise Refusal(f"ringd takes CPU and CUDA tensors, not one on {device}")


def is_dense(tensor: torch.Tensor) -> bool:
    """Says whether the library can use a tensor's memory as it is."""
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def is_ordinary(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_neg())


def copy(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copies a dense tensor of the same type and size, on any thread, unseen by autograd."""
    if target.is_cpu and is_dense(target):
        ctypes.memmove(target.data_ptr(), source.data_ptr(), target.nbytes)
        return
    with torch.inference_mode():
        target.data.copy_(source.view(target.shape))
