"""Fingerprints of a rank's DDP models, which the daemons compare. No collective is needed, so ranks may step unequally often."""

import functools
import weakref
import zlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ringd._torch import lookup, private

_MOST_PARAMETERS, _MOST_ELEMENTS = 128, 1024
# Replicas on different processors may differ in their last bits.
_TOLERANCES = {torch.float16: 1e-3, torch.bfloat16: 4e-3}
_TOLERANCE = 1e-5
# Any other hook may let replicas drift on purpose, as that of local SGD does.
_AVERAGING_HOOKS = (*private.AVERAGING_HOOKS, "ringd._torch.carry.hook")

# Each model with its number.
_models: "weakref.WeakKeyDictionary[DistributedDataParallel, int]" = weakref.WeakKeyDictionary()


def follow() -> None:
    stock, made = DistributedDataParallel.__init__, 0

    @functools.wraps(stock)
    def construct(self: DistributedDataParallel, *arguments: Any, **named: Any) -> None:
        nonlocal made
        stock(self, *arguments, **named)
        _models[self] = made = made + 1

    DistributedDataParallel.__init__ = construct  # type: ignore[method-assign]


def _fingerprint(tensor: Tensor | None) -> Tensor:
    """It moves by about the share that some of the elements do."""
    if tensor is None or tensor.layout is not torch.strided:
        return torch.zeros((), device="cpu")
    flat = tensor.detach().flatten()
    sample = flat[:: len(flat) // _MOST_ELEMENTS | 1].float()
    norm = sample.norm().clamp_min(1e-30)
    signs = torch.arange(len(sample), dtype=torch.float32, device=sample.device).mul(2.4).sin().sign()
    fingerprint: Tensor = (sample * signs).sum() / norm + norm.log()
    return fingerprint


def _replicated(model: DistributedDataParallel, stepped: set[int]) -> list[tuple[str, Tensor]]:
    """Takes the first parameters, and others at even distances."""
    named = [
        (name, parameter)
        for name, parameter in model.module.named_parameters()
        if id(parameter) in stepped and name not in model.parameters_to_ignore and type(parameter) is torch.nn.Parameter
    ]
    named = [(name, parameter) for name, parameter in named if parameter.is_floating_point() and parameter.numel()]
    half = _MOST_PARAMETERS // 2
    return [*named[:half], *named[half :: len(named) // half + 1]]


def _has_averaged(model: DistributedDataParallel) -> bool:
    """A step after no_sync() is one of local SGD too."""
    is_synced = model.require_backward_grad_sync and model.require_forward_param_sync
    return is_synced and all(module in _AVERAGING_HOOKS for module in private.modules_of_hooks(model))


def describe(optimizer: torch.optim.Optimizer, step: int) -> Iterator[dict[str, Any]]:
    """Yields a note for each model that an optimizer has just stepped."""
    stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    for model, number in list(_models.items()):
        named, group = _replicated(model, stepped), model.process_group
        if not named or group.size() < 2 or not _has_averaged(model):
            continue
        names, parameters = zip(*named, strict=True)
        weights, gradients = ([float(_fingerprint(tensor)) for tensor in kind] for kind in (parameters, [p.grad for p in parameters]))
        # Ranks that have made different numbers of calls are not at the same point, as after uneven inputs.
        backend = lookup.backend_of(group)
        calls = private.sequence_number(group if backend is None else backend)
        key = repr((number, step, calls, type(optimizer).__name__, names, dist.get_process_group_ranks(group)))
        yield {
            "key": zlib.crc32(key.encode(errors="replace")),
            "size": group.size(),
            "step": step,
            "weights": weights,
            "gradients": gradients,
            "tolerance": max(_TOLERANCES.get(parameter.dtype, _TOLERANCE) for parameter in parameters),
            "rate": float(optimizer.param_groups[0].get("lr") or 0),
            "names": [name[-256:] for name in names] if group.rank() == 0 else None,
        }
