"""Puts a wrapper in the place of one of torch.distributed's functions."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist


def wrap(name: str, serve: Callable[[Callable[..., Any], dict[str, Any]], Any]) -> None:
    """Has ``serve`` make each call, from torch's function and the given arguments by name."""
    stock = getattr(dist.distributed_c10d, name)

    @functools.wraps(stock)
    def wrapper(*arguments: Any, **named: Any) -> Any:
        return serve(stock, dict(inspect.signature(stock).bind(*arguments, **named).arguments))

    # Some modules have imported it by name already, torch's own among them.
    for module in list(sys.modules.values()):
        if issubclass(type(module), type(sys)) and object.__getattribute__(module, "__dict__").get(name) is stock:
            setattr(module, name, wrapper)
