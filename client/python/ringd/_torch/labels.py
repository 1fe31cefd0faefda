"""Gives ringd torch's names for its groups, such as those of a device mesh's dimensions."""

import functools
from typing import Any

import torch.distributed as dist

from ringd._torch.lookup import backend_of


@functools.cache
def follow() -> None:
    """torch describes a group only after it has made the backends, and tells none that is written in Python."""
    stock = dist.distributed_c10d._register_process_group

    def register(group_name: Any, process_group: Any) -> None:
        stock(group_name, process_group)
        label = process_group.group_desc
        if (backend := backend_of(process_group)) is not None and label not in ("", "undefined", "default_pg"):
            backend._handle.set_label(label.removeprefix("mesh_"))

    dist.distributed_c10d._register_process_group = register
