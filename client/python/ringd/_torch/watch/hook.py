"""Sees the calls of watched groups as they pass torch's dispatcher, also those that C++ makes.

A group's own hooks, which only the newest torch has, are shown neither a call's reduction nor its splits.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from ringd._torch import patch, private
from ringd._torch.watch.order import Call, Order
from ringd._torch.watch.signatures import OPERATORS, Signature, first, summed_memory

# The order for each type of device, by the id of the group that dispatches the calls.
orders: dict[int, dict[str, Order]] = {}


class _Thread(threading.local):
    is_estimating = False


_this_thread = _Thread()


@contextlib.contextmanager
def _estimate(stock: Callable[..., Any], given: dict[str, Any]) -> Iterator[Any]:
    """Calls whose time is only estimated are never launched, so one rank may make them alone."""
    with stock(**given) as estimator:
        _this_thread.is_estimating = True
        try:
            yield estimator
        finally:
            _this_thread.is_estimating = False


@functools.cache
def install() -> torch.library.Library:
    """The hooks last as long as the library that the cache holds."""
    patch.wrap(private.ESTIMATE_TIME, _estimate)
    library = torch.library.Library("c10d", "IMPL")
    for name, (group_at, describe) in OPERATORS.items():
        kernel = _kernel(getattr(torch.ops.c10d, name).default, group_at, 0 if name == "scatter_" else group_at - 1, describe)
        library.impl(name, kernel, "BackendSelect", with_keyset=True)
    return library


def _kernel(operator: Any, group_at: int, tensor_at: int, describe: Callable[[int, Any], Signature]) -> Callable[..., Any]:
    names = private.argument_names(operator)
    async_at, timeout_at = (names.index(name) if name in names else len(names) for name in ("async_op", "timeout"))

    def kernel(keys: Any, *arguments: Any) -> Any:
        launch = functools.partial(operator.redispatch, keys & private.BELOW_BACKEND_SELECT, *arguments)
        group = dist.ProcessGroup.unbox(arguments[group_at])
        if (by_device := orders.get(id(group))) is None or keys.has(private.META) or _this_thread.is_estimating:
            return launch()
        try:
            with private.without_torch_function():
                tensor = first(arguments[tensor_at])
                device = tensor.device
                order = by_device[device.type]
                signature = describe(order.size, arguments)
                summed = summed_memory(signature, tensor)
        except (LookupError, TypeError):
            order = None  # it is not a watched backend's, or it lacks a tensor, which torch refuses
        if order is None:
            return launch()
        # The dispatcher leaves out the last arguments if they have their defaults.
        is_async = async_at >= len(arguments) or arguments[async_at]
        timeout_ms = arguments[timeout_at] if timeout_at < len(arguments) else -1
        return order.make(launch, Call(signature, group, device, is_async, timeout_ms, summed))

    private.hide_from_dynamo(kernel)
    return kernel
