"""Puts a wrapper in the place of one of torch.distributed's functions."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist


def intercept(name: str, adjust: Callable[[dict[str, Any]], bool | None]) -> None:
    """Lets ``adjust`` see and change the given arguments of each call, by name. It returns True if it has served the call."""
    stock = getattr(dist.distributed_c10d, name)

    @functools.wraps(stock)
    def wrapper(*arguments: Any, **named: Any) -> Any:
        given = dict(inspect.signature(stock).bind(*arguments, **named).arguments)
        return None if adjust(given) else stock(**given)

    # Some modules have imported it by name already, torch's own among them.
    for module in list(sys.modules.values()):
        if issubclass(type(module), type(sys)) and object.__getattribute__(module, "__dict__").get(name) is stock:
            setattr(module, name, wrapper)
