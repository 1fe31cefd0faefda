"""Tells torch of the backend. The rest is imported only when a program asks for it."""

from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from ringd._torch import patch, replace, variables, watch
from ringd._torch.lookup import NAME


def register() -> None:
    if NAME.upper() in dist.Backend._plugins:
        return
    dist.Backend.register_backend(NAME, _create_group, extended_api=True, devices=["cpu", "cuda"])
    dist.register_rendezvous_handler(NAME, _by_launcher)
    # torch would demand MASTER_ADDR before it asks any backend, and tells a rendezvous handler of no backend.
    patch.intercept("init_process_group", _choose_rendezvous)
    if replace.is_wanted():
        replace.install()


def _choose_rendezvous(given: dict[str, Any]) -> None:
    watch.prepare(given.get("backend"))
    is_ours = NAME in replace.backends_in(given.get("backend")).values()
    if given.get("store") is None and (is_ours or variables.has_provisional_master()):
        from ringd._torch.rendezvous import choose_method

        choose_method(given, is_ours=is_ours)


def _by_launcher(url: str, **options: Any) -> Iterator[Any]:
    from ringd._torch.rendezvous import meet_by_launcher

    yield meet_by_launcher(url, options.get("timeout", dist.default_pg_timeout))


def _create_group(options: Any, backend_options: object) -> Any:
    from ringd._torch.rendezvous import create_group

    return create_group(options, backend_options)
